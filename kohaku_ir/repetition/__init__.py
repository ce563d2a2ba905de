"""What repeats in a choreography, and what nearly does."""

from kohaku_ir.repetition.shapes import section_repeat_groups, section_shapes

__all__ = ["section_repeat_groups", "section_shapes"]
