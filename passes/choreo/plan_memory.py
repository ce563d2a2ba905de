"""Gives tensors their addresses."""

import bisect
import heapq

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.access import span
from kohaku_ir.dialects.choreo.control import extremes
from kohaku_ir.dialects.choreo.sections import invocations
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.op import Op, flatten
from kohaku_ir.machine import WORD_BYTES, Machine
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module
from kohaku_ir.support.integers import round_up

ALIGNMENT = 8
"""Words. An entry or a burst that starts at a multiple of this never crosses a 4 KB boundary."""


def require_room(op: Op, nbytes: int, machine: Machine) -> None:
    if nbytes > machine.dram_bytes:
        raise refuse(
            op,
            "out-of-memory",
            f"the model needs at least {nbytes / 2**30:.1f} GB by the time of this {op.type}, "
            f"and the machine has {machine.dram_bytes / 2**30:.3g} GB",
            "use a smaller batch or smaller inputs, or split the model",
        )


@register_pass("plan-memory")
def plan_memory(module: Module, ctx: Context) -> None:
    """Place inputs and constants for good, and each activation from its first use to its last.

    An activation takes over the words of dead ones, so whoever writes it also zeroes its padding.
    Those of one table take turns at as few addresses as can be. Tensors that have an address keep it.
    """
    tensors = [op for op in module.body if isinstance(op, choreo.Tensor) and not op.is_index]
    ends = (t.address + t.words for t in tensors if t.address is not None)
    floor = round_up(max(lead(module), *ends, 0), ALIGNMENT)
    lives = _lives(module)

    def place(tenants: list[choreo.Tensor], start: int) -> int:
        end = start + round_up(tenants[0].words, ALIGNMENT)
        require_room(tenants[0], end * WORD_BYTES, ctx.machine)
        for tensor in tenants:
            ctx.rewriter.update(tensor, address=start)
        return end

    for tensor in tensors:
        if tensor.address is None and tensor not in lives:
            floor = place([tensor], floor)
    placed: list[tuple[int, int, _Room]] = []
    for room in _rooms(module, lives):
        placed = [entry for entry in placed if entry[2].last >= room.first]
        start, words = floor, round_up(room.tenants[0].words, ALIGNMENT)
        for other_start, other_end, other in placed:
            if other_start >= start + words:
                break
            if other_end > start and (other.busy >> room.first - other.first) & room.busy:
                start = other_end
        bisect.insort(placed, (start, place(room.tenants, start), room), key=lambda entry: entry[0])


def lead(module: Module) -> int:
    """A walk within bounds may start before its tensor, but no address may be negative."""
    sections = (op for op in module.body if isinstance(op, choreo.Section))
    steps = flatten(e for section in sections for e in section.engines if e.site == choreo.MOVER)
    patterns = (op.pattern for op in steps if isinstance(op, choreo.ReadTiles | choreo.WriteTiles))
    return max((-extremes(each.base)[0] - span(each.dims)[0] for each in patterns), default=0)


def _lives(module: Module) -> dict[choreo.Tensor, tuple[int, int]]:
    """The first and the last call that each unplaced activation must last through."""
    lives: dict[choreo.Tensor, tuple[int, int]] = {}
    uses = [[tensor for tensor, _ in call.bindings] for call in invocations(module)]
    uses.append([op.tensor for op in module.body if isinstance(op, choreo.Output)])
    for at, tensors in enumerate(uses):
        for tensor in tensors:
            if tensor.role == "activation" and tensor.address is None:
                lives[tensor] = lives.get(tensor, (at,))[0], at
    return lives


class _Room:
    """Tensors of one size that take turns at one address."""

    def __init__(self, first: int) -> None:
        self.tenants: list[choreo.Tensor] = []
        self.first = self.last = first
        self.busy = 0
        """A bit for each call from `first` on, set if a tenant is alive."""

    def add(self, tensor: choreo.Tensor, first: int, last: int) -> None:
        self.tenants.append(tensor)
        self.busy |= ((2 << last - first) - 1) << first - self.first
        self.last = last


def _rooms(module: Module, lives: dict[choreo.Tensor, tuple[int, int]]) -> list[_Room]:
    """In the order of first use. A table's temporaries get one room, and what it carries on gets two."""
    repeats = flatten(op for op in module.body if isinstance(op, choreo.Repeat))
    tables = {tensor: op for op in repeats if isinstance(op, choreo.Table) for tensor in op.tensors}
    rooms: list[_Room] = []
    vacated: dict[Op, list[tuple[int, int]]] = {}
    """For each table, a heap of when each of its rooms is last used, and the room's number."""
    for tensor, (first, last) in lives.items():
        own = vacated.setdefault(tables.get(tensor, tensor), [])
        if own and own[0][0] < first:
            number = heapq.heappop(own)[1]
        else:
            number = len(rooms)
            rooms.append(_Room(first))
        rooms[number].add(tensor, first, last)
        heapq.heappush(own, (last, number))
    return rooms
