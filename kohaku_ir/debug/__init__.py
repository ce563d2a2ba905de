"""Seeing what passes do, and testing them: instruments for a pipeline, and files with expectations."""

from kohaku_ir.debug.accuracy import LayerError, compare_layers
from kohaku_ir.debug.expectations import ExpectationError, check_file
from kohaku_ir.debug.numbers import CheckNumbers, NumbersChanged
from kohaku_ir.debug.reproducer import Reproducer
from kohaku_ir.debug.watching import PrintIR, Snapshots, Statistics

__all__ = [
    "CheckNumbers",
    "ExpectationError",
    "LayerError",
    "NumbersChanged",
    "PrintIR",
    "Reproducer",
    "Snapshots",
    "Statistics",
    "check_file",
    "compare_layers",
]
