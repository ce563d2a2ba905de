"""The plan: which ops run together, how each such fusion is scheduled, and in what layouts."""

from kohaku_ir.dialects.plan.editing import fuse
from kohaku_ir.dialects.plan.fusions import Fusion, Group, Schedule, Stream
from kohaku_ir.dialects.plan.regions import Argument, Result, Yield

__all__ = ["Argument", "Fusion", "Group", "Result", "Schedule", "Stream", "Yield", "fuse"]
