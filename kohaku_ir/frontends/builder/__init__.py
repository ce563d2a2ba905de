"""Builds a module of tensor ops from Python, with PyTorch's names and arguments."""

from kohaku_ir.frontends.builder.indexing import IndexBuilder
from kohaku_ir.frontends.builder.layers import LayerBuilder
from kohaku_ir.frontends.builder.stateful import StatefulBuilder


class Builder(LayerBuilder, IndexBuilder, StatefulBuilder):
    """Each method adds ops and returns the one that holds the result. `finish` gives the module.

    Wherever a value is expected, an array or a number becomes a constant.
    """
