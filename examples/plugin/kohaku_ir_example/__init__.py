"""An example plugin. kohaku_ir imports it through its entry point, which registers what it defines."""

from kohaku_ir_example import critical_path, double_buffer, factor, softsign

__all__ = ["critical_path", "double_buffer", "factor", "softsign"]
