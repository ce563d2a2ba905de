"""The built-in targets."""

from kohaku_ir.targets import cpu, reference  # noqa: F401
