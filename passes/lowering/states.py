"""Which values lie in a state's own memory, and so must not be read once a later write has changed it."""

from kohaku_ir.dialects import plan
from kohaku_ir.dialects.tensor.state import Assign, State, is_written_by_machine
from kohaku_ir.dialects.windows import UpdateSlice
from kohaku_ir.ir.op import Op
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import is_view


def is_update(op: Op) -> bool:
    return isinstance(op, plan.Fusion) and isinstance(op.root, UpdateSlice)


def updates_in_place(module: Module) -> set[Op]:
    """The updates of a window that are the last to need their value, and so may write into its memory."""
    order = {op: at for at, op in enumerate(module.body)}

    def is_done_with(user: Op, value: Op, update: Op) -> bool:
        if isinstance(user, Assign):
            return user.value is not value
        return isinstance(user, plan.Fusion | plan.Group) and order[user] < order[update]

    found = set()
    for update in filter(is_update, order):
        value, *others = update.operands
        owns_memory = isinstance(value, plan.Fusion | plan.Group) or is_written_by_machine(value)
        users = [user for user in value.users if user is not update]
        if owns_memory and value not in others and all(is_done_with(user, value, update) for user in users):
            found.add(update)
    return found


def home_of(value: Op, in_place: set[Op]) -> State | None:
    """The state in whose memory the value lies, if there is one."""
    while is_view(value) or value in in_place:
        value = value.operands[0]
    return value if isinstance(value, State) and is_written_by_machine(value) else None


def is_assigned_in_place(op: Assign, in_place: set[Op]) -> bool:
    """Whether the state holds the value already, once all fusions have run."""
    value = op.value
    while value in in_place:
        value = value.operands[0]
    return value is op.state
