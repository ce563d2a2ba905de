"""Gives tensors their addresses."""

import bisect

from kohaku_ir.dialects import choreo
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.module import Module
from kohaku_ir.ir.op import Op
from kohaku_ir.layouts.base import up
from kohaku_ir.machine import WORD_BYTES, Machine
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass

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
    Tensors that have an address already keep it.
    """
    tensors = [op for op in module.body if isinstance(op, choreo.Tensor) and not op.is_index]
    heap = _Heap(max((t.address + t.words for t in tensors if t.address is not None), default=0))
    unplaced = dict.fromkeys(tensor for tensor in tensors if tensor.address is None)
    uses = [(op, [used for used in op.operands if used in unplaced]) for op in module.body]
    last_user = {tensor: op for op, used in uses for tensor in used}
    outputs = {op.tensor for op in module.body if isinstance(op, choreo.Output)}

    def place(tensor: choreo.Tensor) -> None:
        if tensor.address is None:
            ctx.rewriter.update(tensor, address=heap.take(up(tensor.words, ALIGNMENT)))
            require_room(tensor, heap.top * WORD_BYTES, ctx.machine)

    for tensor in unplaced:
        if tensor.role != "activation" or tensor not in last_user:
            place(tensor)
    for op, used in uses:
        own = [tensor for tensor in dict.fromkeys(used) if isinstance(tensor, choreo.Tensor)]
        for tensor in own:
            place(tensor)
        for tensor in own:
            if last_user[tensor] is op and tensor.role == "activation" and tensor not in outputs:
                heap.give(tensor.address or 0, up(tensor.words, ALIGNMENT))


class _Heap:
    """First fit, from `top` upwards."""

    def __init__(self, top: int) -> None:
        self.top = up(top, ALIGNMENT)
        self._free: list[tuple[int, int]] = []

    def take(self, words: int) -> int:
        for at, (start, end) in enumerate(self._free):
            if end - start >= words or end == self.top:
                self._free[at : at + 1] = [(start + words, end)] * (start + words < end)
                self.top = max(self.top, start + words)
                return start
        self.top += words
        return self.top - words

    def give(self, start: int, words: int) -> None:
        at, end = bisect.bisect(self._free, (start, start)), start + words
        if at < len(self._free) and self._free[at][0] == end:
            end = self._free.pop(at)[1]
        if at and self._free[at - 1][1] == start:
            at -= 1
            start = self._free.pop(at)[0]
        self._free.insert(at, (start, end))
