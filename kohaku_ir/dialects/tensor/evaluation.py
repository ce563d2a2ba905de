"""A module's values, op by op, by each op's own numpy meaning."""

from collections.abc import Iterator, Mapping

import numpy as np

from kohaku_ir.dialects.encodings import encoded
from kohaku_ir.dialects.tensor.base import Constant, Input, Output, TensorOp
from kohaku_ir.dialects.tensor.state import State
from kohaku_ir.ir.diagnostics import describe
from kohaku_ir.ir.module import BaseModule
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError


def require_tensor_ops(module: BaseModule, target: str) -> None:
    for op in module.body:
        if not isinstance(op, Input | Output | TensorOp):
            raise KohakuError(
                f"the {target} target runs tensor and phase ops, not {describe(op)}; "
                "an op of your own must subclass TensorOp and define evaluate"
            )


def exact_values(
    module: BaseModule, inputs: Mapping[str, np.ndarray], stand_ins: Mapping[Op, np.ndarray] | None = None
) -> Iterator[tuple[Op, np.ndarray]]:
    """Every op in order, with its value. The users of an op in `stand_ins` see that array in its place.

    States have their first values.
    """
    last_users = {used: op for op in module.body for used in op.operands}
    live: dict[Op, np.ndarray] = {}
    for op in module.body:
        value = _evaluate(op, [live[used] for used in op.operands], inputs)
        yield op, value
        live[op] = stand_ins.get(op, value) if stand_ins else value
        for used in (op, *op.operands):
            if last_users.get(used, op) is op:
                live.pop(used, None)


def _evaluate(op: Op, operands: list[np.ndarray], inputs: Mapping[str, np.ndarray]) -> np.ndarray:
    if isinstance(op, State):
        return encoded(op.data.array, op.encoding, op.part)
    if isinstance(op, Input):
        return inputs[op.key]
    if isinstance(op, Constant):
        return op.data.array
    if not isinstance(op, TensorOp):
        return op.evaluate(operands[0]) if isinstance(op, Output) else operands[0]
    try:
        return op.compute(*operands)
    except KohakuError as error:
        raise KohakuError(f"{describe(op)}: {error}") from error
    except MemoryError:
        raise KohakuError(f"{describe(op)}: there is not enough memory for {op.type} in float64") from None
