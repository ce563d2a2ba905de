"""Fusions, their schedules, and the groups in which they run at the same time."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from kohaku_ir.dialects.plan.regions import Argument, Region, Result
from kohaku_ir.dialects.tensor import Shape, TensorOp
from kohaku_ir.ir.op import Op, op, operand
from kohaku_ir.ir.types import TensorType
from kohaku_ir.machine import Machine
from kohaku_ir.support.errors import KohakuError

Kind = Literal["gemm", "vector", "copy", "window", "attention"]


class Schedule:
    """How a fusion runs. Each kind of fusion has a record of its own; `kir.candidates` lists some."""

    __slots__ = ()

    kind: ClassVar[Kind]

    def check(self, fusion: "Fusion") -> None:
        """Raise `KohakuError` unless it suits the fusion, and its layouts if it has them."""

    def check_limits(self, fusion: "Fusion", machine: Machine) -> None:
        """Raise `KohakuError` unless the machine has room for it."""


@op("plan.fusion")
class Fusion(Region):
    """Tensor ops that run as one, with nothing stored between them.

    A "gemm" runs on the clusters and a "vector" on the cores. A "copy" only moves elements, or drops some.
    A "window" reads or replaces part of an array, and an "attention" reads the filled part of a cache.
    """

    wraps_lines = True

    kind: Kind
    schedule: Schedule | None = None
    """What a pass sets before `assign-layouts` is kept; that pass chooses the others."""

    @property
    def root(self) -> Op:
        """The op in its body that gives its value, or its first."""
        return self.yielded[0]

    @property
    def tensor_type(self) -> TensorType:
        """With several results, that of the first. They all have its shape."""
        return self.type or self.results[0].tensor_type

    @property
    def is_planned(self) -> bool:
        """Whether it has its schedule and all its layouts. Indices stay on the host, and have none."""
        if self.schedule is None:
            return False
        floats = [value for value in self.arguments if value.type and value.type.dtype == "float32"]
        return all(value.tensor_type.layout for value in (*self.results, *floats))

    @property
    def stream(self) -> "Stream | None":
        """Where its result goes, if not to memory."""
        return next((user for user in self.users if isinstance(user, Stream)), None)

    def check(self) -> None:
        super().check()
        if not self.ops or any(inner.has_body for inner in self.ops):
            raise KohakuError("a fusion holds one or more plain tensor ops")
        if self.schedule is not None:
            if self.schedule.kind != self.kind:
                raise KohakuError(f"a {self.kind} fusion cannot take the schedule of a {self.schedule.kind}")
            self.schedule.check(self)


@op("plan.stream")
class Stream(TensorOp):
    """A value that one fusion of a group hands to another tile by tile, and that is never in memory."""

    since = 2

    value: Fusion = operand()
    tile: Shape
    """The elements that are handed over at a time."""
    route: tuple[tuple[int, int], ...] = ()
    """Each cluster that sends tiles, with the core that takes them. By default the ports take turns."""
    depth: int = 1
    """The tiles that a core has room for, besides earlier ones that a pool still reads."""

    def infer(self) -> TensorType:
        return self.value.tensor_type.with_layout(None)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0]

    def is_linear(self, scaled: Sequence[bool]) -> bool:
        return True

    def check(self) -> None:
        if not isinstance(self.parent, Group) or self.value.user_count != 1 or self.user_count != 1:
            raise KohakuError("a stream joins two fusions of a group, and is the only user of the first")
        if len(self.tile) != len(self.shape) or min(*self.tile, self.depth) < 1:
            raise KohakuError(f"tile must be {len(self.shape)} positive sizes, and depth 1 or more")
        if any(len(set(units)) < len(units) for units in zip(*self.route, strict=True)):
            raise KohakuError("route must name each cluster and each core once")

    def check_limits(self, machine: Machine) -> None:
        for _, core in self.route:
            if not 0 <= core < len(machine.cores):
                raise KohakuError(f"route names core {core}, and the machine has {len(machine.cores)}")


@op("plan.group")
class Group(Region):
    """Fusions that run at the same time, joined by streams. It becomes one section."""

    @property
    def fusions(self) -> list[Fusion]:
        return [inner for inner in self.body if isinstance(inner, Fusion)]

    def check(self) -> None:
        super().check()
        if self.parent is not None or not all(
            isinstance(inner, Fusion | Stream | Result) for inner in self.ops
        ):
            raise KohakuError("a group stands at the top level, and holds fusions, their results and streams")
        for fusion in self.fusions:
            if not fusion.is_planned:
                raise KohakuError(f"{fusion!r} must have its schedule and layouts to be in a group")
            if not all(isinstance(value, Argument | Stream) for value in fusion.inputs):
                raise KohakuError("the fusions of a group pass values to each other on streams")
            # A schedule must also suit the streams at its ends, which may have changed without it.
            fusion.check()
        if [result.type for result in self.results] != [value.type for value in self.yielded]:
            raise KohakuError("a group's layout is that of the fusion that gives its value")
