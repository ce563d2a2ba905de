"""Reverse-mode differentiation of tensor ops."""

from kohaku_ir.autodiff import convolutions as _convolutions  # noqa: F401  (it registers its rules)
from kohaku_ir.autodiff.backward import grad
from kohaku_ir.autodiff.rules import gradient

__all__ = ["grad", "gradient"]
