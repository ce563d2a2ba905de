"""The gradient of a batch norm in training mode, in three passes over the batch where its ops take seven."""

from kohaku_ir.dialects import tensor as t
from kohaku_ir.dialects.tensor.patterns import match_normalization
from kohaku_ir.formula import Formula, argument
from kohaku_ir.ir.op import Op


def batch_norm_gradients(op: Op, d: Op) -> list[tuple[Op, Op]] | None:
    """Of the input and the gain, if the op multiplies a standardised value by one gain for each mean."""
    norm = match_normalization(op.a) if isinstance(op, t.Mul) else None
    if norm is None or not isinstance(norm.value, t.Sub) or not isinstance(norm.root, t.Rsqrt):
        return None
    (standardised, gain), (x, mean) = op.operands, norm.value.operands
    is_centred = isinstance(mean, t.ReduceMean) and (mean.value, mean.axes, mean.keepdims) == (
        x,
        norm.axes,
        True,
    )
    if not is_centred or gain.shape != mean.shape:
        return None
    # These two sums are also the gradients of the bias and of the gain.
    total, along = (t.ReduceSum(each, norm.axes, True) for each in (d, t.Mul(d, standardised)))
    count = total.count
    given, unit, scale, first, second = map(argument, range(5))
    formula = Formula.of((given - (first + unit * second) * (1 / count)) * scale)
    return [(gain, along), (x, t.Fused((d, standardised, t.Mul(gain, norm.root), total, along), formula))]
