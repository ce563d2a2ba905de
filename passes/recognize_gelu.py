"""Finds GELU where a model spells it out, in whatever order its factors are multiplied."""

import numpy as np

from kohaku_ir.dialects.tensor import Add, Div, Erf, Gelu, Mul, Tanh, dtype_of
from kohaku_ir.dialects.tensor.editing import replace_value
from kohaku_ir.dialects.tensor.known import scalar_of
from kohaku_ir.ir.module import Module
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass

# Only smooth ops are followed, and few, so that agreement at these points is agreement everywhere.
_PROBES = np.concatenate([np.linspace(-6, 6, 49), [-1e4, -100, 100, 1e4]])
_MOST_OPS = 16


@register_pass("recognize-gelu")
def recognize_gelu(module: Module, ctx: Context) -> None:
    """Replace a spelled-out GELU by `tensor.gelu`, which is shorter and more accurate."""
    for op in module.walk(Mul):
        factors = [
            op.a,
            op.b,
            *(inner for value in op.operands if isinstance(value, Mul) for inner in value.operands),
        ]
        for x in factors:
            values = _probe(op, x) if x.type == op.type and dtype_of(x) == "float32" else None
            if values is None:
                continue
            forms = [Gelu(x, "none"), Gelu(x, "tanh")]
            equal = [
                form for form in forms if np.allclose(values, form.formula.evaluate(_PROBES)[0], 1e-6, 1e-6)
            ]
            if equal:
                replace_value(ctx.rewriter, op, equal[0])
                break


def _probe(root: Op, x: Op) -> np.ndarray | None:
    """The root's values at the probes, if it is a small smooth function of x alone, with erf or tanh."""
    values: dict[Op, np.ndarray] = {x: _PROBES}
    stack, visits = [root], 0
    while stack and visits < 2 * _MOST_OPS:
        op, visits = stack[-1], visits + 1
        number = scalar_of(op)
        if number is not None:
            values[stack.pop()] = np.array(number)
        elif not isinstance(op, Add | Mul | Div | Erf | Tanh):
            return None
        elif missing := [value for value in op.operands if value not in values]:
            stack.append(missing[0])
            visits -= scalar_of(missing[0]) is not None
        else:
            values[stack.pop()] = op.formula.evaluate(*(values[value] for value in op.operands))[0]
    return values.get(root) if any(isinstance(op, Erf | Tanh) for op in values) else None
