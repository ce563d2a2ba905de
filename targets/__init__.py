"""The built-in targets."""

from kohaku_ir.targets import cpu, interp, reference  # noqa: F401
from kohaku_ir.targets.tpu import target  # noqa: F401
