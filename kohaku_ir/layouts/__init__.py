"""Byte orders. A layout is part of a value's type, since the machine cannot tell one from another."""

from kohaku_ir.layouts.base import Layout, LayoutError
from kohaku_ir.layouts.conv_entry import ConvEntry
from kohaku_ir.layouts.matrices import ChannelBias, Entry, Flat, Lanes, Tile
from kohaku_ir.layouts.views import Permuted, Quantised, Reshaped, Stacked

__all__ = [
    "ChannelBias",
    "ConvEntry",
    "Entry",
    "Flat",
    "Lanes",
    "Layout",
    "LayoutError",
    "Permuted",
    "Quantised",
    "Reshaped",
    "Stacked",
    "Tile",
]
