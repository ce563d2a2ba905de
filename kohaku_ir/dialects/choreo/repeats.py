"""A loop over calls, and the tensors that change from one of its iterations to the next."""

from kohaku_ir.dialects.choreo.memory import Tensor
from kohaku_ir.ir.affine import Affine
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.op import Op, op, op_family, operand
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.limits import limits


@op("choreo.repeat")
class Repeat(Op):
    """Run the calls and repeats in its body `count` times. In a call's bases it stands for its counter.

    Tables number its iterations on through those of the repeats around it, and start again at their end.
    """

    has_body = True

    count: int

    @property
    def counter(self) -> Affine:
        return Affine(0, ((self, 1),))

    @property
    def iterations(self) -> int:
        """How often its body runs in all."""
        total, outer = self.count, self.parent
        while isinstance(outer, Repeat):
            total, outer = total * outer.count, outer.parent
        return total

    def fits(self, entries: int, each: int) -> bool:
        """Whether a list of that length, `each` for one pass through the loop, comes out even."""
        return entries > 0 and entries % each == 0 and self.iterations // self.count * each % entries == 0

    def check(self) -> None:
        if not isinstance(self.parent, Repeat | None):
            raise KohakuError("a repeat stands at the top level or in another; a program has choreo.loop")
        if self.count < 1:
            raise KohakuError(f"it cannot run {self.count} times")
        limits.require("repeat_iterations", self.iterations, "the number of its iterations")
        for inner in self.body:
            if not isinstance(inner, Slot | Repeat) and inner.name != "choreo.call":
                raise KohakuError(f"a repeat holds tables, carries, calls and repeats, not {inner.name}")
            # A new count, or an edit to a table, bears on ops that no edit has touched.
            inner.check()


@op_family
class Slot(Op):
    """Stands for another tensor in each iteration of the repeat that it is in."""

    @property
    def repeat(self) -> Repeat:
        if not isinstance(self.parent, Repeat):
            raise refuse(self, "repeat", "it must stand directly in a choreo.repeat")
        return self.parent

    def at(self, iteration: int) -> Tensor:
        raise NotImplementedError

    def _require(self, tensors: tuple[Tensor, ...], each: int) -> None:
        repeat = self.repeat
        if not repeat.fits(len(tensors), each):
            message = f"{len(tensors)} tensors do not fit {repeat.iterations} iterations"
            hint = f"give it {each}, or {each} for each iteration of the repeats around its own"
            raise refuse(self, "repeat", message, hint)
        first = self.at(repeat.count - 1)
        for number, tensor in enumerate(tensors):
            if tensor.type != first.type:
                message = f"its tensor {number} differs from the others in shape, dtype or layout"
                raise refuse(self, "repeat", message)


@op("choreo.table")
class Table(Slot):
    """One tensor for each iteration, all of one type."""

    tensors: tuple[Tensor, ...] = operand(converter=tuple)

    def at(self, iteration: int) -> Tensor:
        return self.tensors[iteration % len(self.tensors)]

    def check(self) -> None:
        self._require(self.tensors, self.repeat.count)


@op("choreo.carry")
class Carry(Slot):
    """What `table` was in the iteration before. In the first it is `initial`, one for each pass."""

    table: Table = operand()
    initial: tuple[Tensor, ...] = operand(converter=tuple)

    def at(self, iteration: int) -> Tensor:
        passes, counter = divmod(iteration, self.repeat.count)
        return self.table.at(iteration - 1) if counter else self.initial[passes % len(self.initial)]

    def check(self) -> None:
        if self.table.parent is not self.repeat:
            raise refuse(self, "repeat", "it carries a table of another repeat")
        self._require(self.initial, 1)


def first_tensor(bound: Tensor | Slot) -> Tensor:
    """What a call's operand is when the call first runs."""
    return bound.at(0) if isinstance(bound, Slot) else bound
