"""The built-in targets."""

from kohaku_ir.targets import reference  # noqa: F401
