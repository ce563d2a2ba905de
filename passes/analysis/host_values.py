"""What the host may compute before a run, and what it packs.

It may turn integer inputs into addresses, counts, masks and tables of positions. Other arithmetic on floats
is the model's own work and runs on the machine, even if it starts from integers, as for an image of bytes.
"""

import numpy as np

from kohaku_ir.dialects import host, plan, tensor
from kohaku_ir.dialects.tensor import dtype_of
from kohaku_ir.dialects.tensor.contraction import Contraction
from kohaku_ir.dialects.tensor.indexing import ArgSort
from kohaku_ir.dialects.tensor.known import scalar_of
from kohaku_ir.dialects.tensor.state import is_kept_by_machine, is_written_by_machine
from kohaku_ir.ir.op import Op
from kohaku_ir.module import Module
from kohaku_ir.runtime.packing import is_masked

_MASK_ARITHMETIC = ("arg", "const", "add", "sub", "mul", "neg", "max", "min", "lt", "eq", "select")


def is_view(op: Op) -> bool:
    return isinstance(op, tensor.TensorOp) and op.is_view


def is_host_packed(value: Op) -> bool:
    """Whether the host can pack it for each reader in any layout. One that has a layout is packed so."""
    while value.tensor_type.layout is None and is_view(value):
        value = value.operands[0]
    return value.tensor_type.layout is None and is_host_source(value)


def is_host_source(value: Op) -> bool:
    """An input, a constant or a result of the prologue."""
    source = value.of if isinstance(value, plan.Result) else value
    return isinstance(source, tensor.Input | tensor.Constant | host.Prologue) and not is_written_by_machine(
        source
    )


def is_read_by_host(op: Op) -> bool:
    """Whether only outputs use it."""
    return all(
        isinstance(user, tensor.Output | host.Unscale) and not is_kept_by_machine(user) for user in op.users
    )


def host_values(module: Module) -> dict[Op, None]:
    """The integer and bool inputs, and in order all that the host computes from them."""
    derived = derived_from_integers(module)
    simple: set[Op] = set()
    masks: set[Op] = set()
    angles: set[Op] = set()
    needed: set[Op] = set()
    for op in derived:
        variables = _variables(op)
        is_float = op.type is None or op.type.dtype == "float32"
        if op.type is None or is_host_source(op):
            simple.add(op)
            needed.add(op)
        elif simple.issuperset(variables) and (not is_float or _is_mask_arithmetic(op)):
            simple.add(op)
            if dtype_of(op) == "bool" or (is_float and (masks.issuperset(variables) or _holds_a_mask(op))):
                masks.add(op)
            # Casting and reordering are part of packing.
            is_packing = isinstance(op, tensor.Cast) or is_view(op)
            if not is_float or op in masks or (is_packing and needed.issuperset(variables)):
                needed.add(op)
        elif (simple.issuperset(variables) and _applies_frequencies(op)) or (
            variables and angles.issuperset(variables) and _is_mask_arithmetic(op)
        ):
            angles.add(op)
        elif variables and angles.issuperset(variables) and _is_a_wave(op):
            needed.add(op)
        if any(isinstance(user, tensor.Gather) and user.indices is op for user in op.users):
            needed.add(op)
    for op in reversed(derived):
        if op in needed:
            needed.update(op.operands)
    return {op: None for op in derived if op in needed}


def derived_from_integers(module: Module) -> dict[Op, None]:
    """The ops that follow from integer and bool inputs and constants alone, without any weights."""
    found: dict[Op, None] = {}
    for op in module.body:
        if isinstance(op, host.Prologue) or (isinstance(op, tensor.Input) and dtype_of(op) != "float32"):
            found[op] = None
        elif isinstance(op, tensor.TensorOp) and not op.has_body and not isinstance(op, Contraction):
            variables = _variables(op)
            is_embedding = (
                isinstance(op, tensor.Gather) and dtype_of(op) == "float32" and op.table not in found
            )
            # What is too large to fold counts too if it reads integers, which FP16 would round.
            starts_here = not variables and any(dtype_of(v) in ("int32", "int64") for v in op.operands)
            ranks_floats = isinstance(op, ArgSort) and dtype_of(op.value) == "float32"
            if (
                (variables or starts_here)
                and not (is_embedding or ranks_floats)
                and all(value in found for value in variables)
            ):
                found[op] = None
    return found


def _variables(op: Op) -> list[Op]:
    return [value for value in op.operands if not isinstance(value, tensor.Constant)]


def _is_mask_arithmetic(op: Op) -> bool:
    """Moving elements, or shifting, scaling and choosing among them with nothing but numbers and masks."""
    constants = [v for v in op.operands if isinstance(v, tensor.Constant) and dtype_of(v) == "float32"]
    if not all(scalar_of(value) is not None or _is_mask(value.data.array) for value in constants):
        return False
    if isinstance(op, tensor.Elementwise):
        return all(step.kind in _MASK_ARITHMETIC for step in op.formula.steps)
    return isinstance(op, tensor.Movement)


def _applies_frequencies(op: Op) -> bool:
    """Each position times each of some constants. FP16 would round away whole turns of such angles."""
    if not isinstance(op, tensor.Mul | tensor.Div) or len(_variables(op)) != 1:
        return False
    return op.tensor_type.size > _variables(op)[0].tensor_type.size


def _is_a_wave(op: Op) -> bool:
    """Of such angles, a sine or a cosine is a table of positions."""
    steps = op.formula.steps if isinstance(op, tensor.Elementwise) else ()
    return [step.kind for step in steps] in (["arg", "sin"], ["arg", "cos"])


def _is_mask(array: np.ndarray) -> bool:
    return bool(((array == 0) | (array == 1) | is_masked(array)).all())


def _holds_a_mask(op: Op) -> bool:
    """Whether it brings in a number that can only be meant as minus infinity."""
    return any(isinstance(v, tensor.Constant) and is_masked(v.data.array).any() for v in op.operands)
