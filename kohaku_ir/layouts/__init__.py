"""Byte orders. A layout is part of a value's type, since the machine cannot tell one from another."""

from kohaku_ir.ir.layout import Layout, LayoutError
from kohaku_ir.layouts import bands, bits, convolution, digits, slots, stacks, views  # noqa: F401  (the parser must know their records)
from kohaku_ir.layouts.conv_entry import ConvEntry
from kohaku_ir.layouts.matrices import ChannelBias, Entry, Flat, Tile

__all__ = ["ChannelBias", "ConvEntry", "Entry", "Flat", "Layout", "LayoutError", "Tile"]
