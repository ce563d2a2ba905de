"""Places the constants and states of several programs that take turns in one memory."""

from collections.abc import Hashable, Sequence

from kohaku_ir.dialects import choreo
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.machine import WORD_BYTES, Machine
from kohaku_ir.module import Module
from kohaku_ir.passes.choreo.plan_memory import ALIGNMENT, lead, require_room
from kohaku_ir.support.integers import round_up


def place_together(modules: Sequence[Module], machine: Machine) -> None:
    """Equal constants get one address, and so does a state. At least one tensor must be in all modules."""
    holders: dict[Hashable, dict[Module, choreo.Tensor]] = {}
    for module in modules:
        for tensor in module.walk(choreo.Tensor):
            if tensor.role in ("constant", "state") and tensor.words:
                key: Hashable = tensor.key, tensor.part, tensor.data, tensor.type, tensor.masks
                while module in holders.get(key, ()):
                    key = key, "again"
                holders.setdefault(key, {})[module] = tensor
    end = round_up(max(map(lead, modules)), ALIGNMENT)
    # What all share comes last, since plan-memory goes on from a module's own highest tensor.
    for tensors in sorted(holders.values(), key=len):
        for module, tensor in tensors.items():
            Rewriter(module).update(tensor, address=end)
        end += round_up(tensor.words, ALIGNMENT)
        require_room(tensor, end * WORD_BYTES, machine)
