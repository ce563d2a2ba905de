"""The decisions that make a contraction into programs, as they are kept in the IR."""

from typing import Any, Literal

from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.records import record
from kohaku_ir.layouts.views import Alias
from kohaku_ir.passes.lowering.gemm.problems import CONTRACTIONS, operands_of
from kohaku_ir.support.errors import KohakuError

Resident = Literal["none", "a", "b"]


@record
class Worker:
    """A cluster, its part of the batch, rows and columns, and the clusters that fetch its operands."""

    cluster: int
    part: tuple[int, ...]
    a_from: int
    b_from: int


@record
class Schedule:
    form: str
    gm: int
    gn: int
    nk: int
    reach: int
    """Taps within this many entries of each other share a page of A, as offsets in L1."""
    resident: Resident
    """The operand that stays in L1, all of K, while the other own_pages past."""
    workers: tuple[Worker, ...]
    direct: bool = False
    """Tiles go straight to vector cores, and the contraction itself is never in memory."""

    @property
    def parts(self) -> tuple[int, ...]:
        return tuple(1 + max(worker.part[axis] for worker in self.workers) for axis in range(3))


@record
class Scheduled(Alias):
    """The order of a contraction, with the schedule that gives it and the orders that its operands need."""

    schedule: Schedule
    a: Layout
    b: Layout

    def check_producer(self, op: Any) -> None:
        if not isinstance(op, CONTRACTIONS):
            raise KohakuError("only a contraction has a schedule")
        for value, needed in zip(operands_of(op), (self.a, self.b), strict=True):
            given = value.tensor_type.layout
            if given != needed:
                raise KohakuError(f"it needs {value!r} in the order {needed.key}, not {given and given.key}")
