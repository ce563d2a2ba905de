"""Turns runs of calls into loops, and back."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.sections import Invocation, invocations
from kohaku_ir.ir.affine import Index
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import Pass, register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.choreo.canonicalize_sections import merge_sections
from kohaku_ir.repetition.loops import CallLoop, Calls
from kohaku_ir.support.errors import KohakuError

T = TypeVar("T")
Column = tuple[choreo.Tensor, ...]


@register_pass("roll-loops")
class RollLoops(Pass):
    """Replace each run of equal units of calls by a `choreo.repeat`. `kir.near_repeats` tells why not."""

    least: int = 2
    """The fewest iterations that make a loop."""

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.least < 2:
            raise KohakuError(f"in the options of pass {self.name!r}, least must be 2 or more")

    def run(self, module: Module, ctx: Context) -> None:
        unroll_loops(module, ctx)
        merge_sections(module, ctx.rewriter)
        calls = list(invocations(module))
        for loop in Calls(calls, [call.section for call in calls]).loops(self.least):
            ctx.rewriter.insert(_repeat(calls, loop, []), after=calls[loop.stop - 1].call)
            for call in calls[loop.start : loop.stop]:
                ctx.rewriter.erase(call.call)
        if list(map(_meaning, invocations(module))) != list(map(_meaning, calls)):
            raise KohakuError("the loops do not unroll to the calls that they replace")


@register_pass("unroll-loops")
def unroll_loops(module: Module, ctx: Context) -> None:
    """Replace each `choreo.repeat` by its calls, each as soon as its tensors are declared."""
    ops = list(module.body)
    repeats = [op for op in ops if isinstance(op, choreo.Repeat)]
    positions = {op: at for at, op in enumerate(ops)}
    ready = 0
    for each in list(invocations(module)) if repeats else ():
        tensors, bases = [tensor for tensor, _ in each.bindings], [base for _, base in each.bindings]
        ready = max(ready, positions.get(each.call, 0), *(positions[op] for op in (each.section, *tensors)))
        if each.iteration:
            call = each.call.copy(
                tensors=tensors,
                bases=bases if any(bases) else (),
                origin=each.origin,
                origins=(),
                fusions=[each.fusions] if each.fusions else (),
            )
            ctx.rewriter.insert(call, before=ops[ready + 1])
            ctx.rewriter.update(call, origin=each.origin)  # an unnamed op takes its neighbour's name
    for repeat in repeats:
        ctx.rewriter.erase(repeat)


def _meaning(call: Invocation) -> object:
    return call.section, call.bindings, call.origin, call.call.macs, call.fusions


class _Level(NamedTuple):
    repeat: choreo.Repeat
    period: int


def _repeat(calls: Sequence[Invocation], loop: CallLoop, around: list[_Level]) -> choreo.Repeat:
    first = calls[loop.start]
    repeat = choreo.Repeat(loop.count, origin=first.origin, location=first.call.location)
    levels = [*around, _Level(repeat, loop.period)]
    shifts = [0]
    for outer, period in levels:
        shifts = [shift + counter * period for shift in shifts for counter in range(outer.count)]
    parts = list(_parts(loop))
    columns = {
        at: list(
            zip(*([tensor for tensor, _ in calls[at + shift].bindings] for shift in shifts), strict=True)
        )
        for at in parts
        if isinstance(at, int)
    }
    slots = _slots([column for each in columns.values() for column in each], repeat)
    for part in parts:
        if isinstance(part, CallLoop):
            repeat.body.append(_repeat(calls, part, levels))
            continue
        origins = _cycle([calls[part + shift].origin for shift in shifts], loop.count)
        fusions = _cycle([calls[part + shift].fusions for shift in shifts], 1)
        bases = _bases(calls, part, levels)
        repeat.body.append(
            calls[part].call.copy(
                tensors=[slots[column] for column in columns[part]],
                bases=bases if any(bases) else (),
                origins=origins if len(set(origins)) > 1 else (),
                fusions=fusions if any(fusions) else (),
            )
        )
    return repeat


def _parts(loop: CallLoop) -> Iterator[int | CallLoop]:
    """The first unit's inner loops, and the positions of the calls between them."""
    at = loop.start
    for inner in loop.inner:
        yield from range(at, inner.start)
        yield inner
        at = inner.stop
    yield from range(at, loop.start + loop.period)


def _slots(columns: list[Column], repeat: choreo.Repeat) -> dict[Column, Op]:
    """What stands for each column of tensors: the one tensor, a carry or a table. Adds them to the body."""
    count = repeat.count
    slots: dict[Column, Op] = {column: column[0] for column in columns if len(set(column)) == 1}
    leaders: dict[Column, choreo.Table] = {}
    # What is carried into an iteration is used before the table that it comes from.
    for column in reversed(columns):
        if column not in slots:
            table = leaders.get(tuple(t for at, t in enumerate(column) if at % count))
            if table is None:
                slots[column] = table = choreo.Table(_cycle(column, count))
                leaders.setdefault(tuple(t for at, t in enumerate(column, 1) if at % count), table)
            else:
                slots[column] = choreo.Carry(table, _cycle(column[::count], 1))
    for kind in (choreo.Table, choreo.Carry):
        for slot in dict.fromkeys(slots[column] for column in columns):
            if isinstance(slot, kind):
                repeat.body.append(slot)
    return slots


def _cycle(items: Sequence[T], unit: int) -> tuple[T, ...]:
    """The fewest whole units that give the items when repeated."""
    lengths = (length for length in range(unit, len(items) + 1, unit) if len(items) % length == 0)
    return next(tuple(items[:length]) for length in lengths if items[length:] == items[: len(items) - length])


def _bases(calls: Sequence[Invocation], at: int, levels: list[_Level]) -> list[Index]:
    return [
        sum((repeat.counter * (calls[at + period].bindings[k][1] - base) for repeat, period in levels), base)
        for k, (_, base) in enumerate(calls[at].bindings)
    ]
