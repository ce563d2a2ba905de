"""What repeats in a choreography, and what nearly does."""

from kohaku_ir.repetition.near import NearRepeat, near_repeats
from kohaku_ir.repetition.shapes import section_repeat_groups, section_shapes

__all__ = ["NearRepeat", "near_repeats", "section_repeat_groups", "section_shapes"]
