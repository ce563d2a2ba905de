"""Reverse-mode differentiation of tensor ops."""

from kohaku_ir.autodiff.backward import grad
from kohaku_ir.autodiff.rules import gradient

__all__ = ["grad", "gradient"]
