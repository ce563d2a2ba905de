"""Byte orders. A layout is part of a value's type, since the machine cannot tell one from another."""

from kohaku_ir.layouts.base import Layout, LayoutError
from kohaku_ir.layouts.conv_entry import ConvEntry
from kohaku_ir.layouts.convolution import Bands, Filters, Patches, PhaseFilters, Planes, Strips, Sweep, Swept
from kohaku_ir.layouts.matrices import ChannelBias, Entry, Flat, Lanes, Tile
from kohaku_ir.layouts.views import Inline, Permuted, Quantised, Reshaped, Stacked

__all__ = [
    "Bands",
    "ChannelBias",
    "ConvEntry",
    "Entry",
    "Filters",
    "Flat",
    "Inline",
    "Lanes",
    "Layout",
    "LayoutError",
    "Patches",
    "Permuted",
    "PhaseFilters",
    "Planes",
    "Quantised",
    "Reshaped",
    "Stacked",
    "Strips",
    "Sweep",
    "Swept",
    "Tile",
]
