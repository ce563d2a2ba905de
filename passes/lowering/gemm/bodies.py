"""The bodies that clusters can run: a contraction, and what else joins its sum."""

from typing import NamedTuple

from kohaku_ir.dialects import phase, plan, tensor
from kohaku_ir.dialects.gating import Saturate
from kohaku_ir.dialects.tensor.contraction import Contraction, Conv2dWeightGrad
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.layout import Shape
from kohaku_ir.ir.op import Op


class Sum(NamedTuple):
    """The arguments are the factors of `main`, then those of each addend, then the bias."""

    main: Contraction
    addends: tuple[Op, ...] = ()
    """Each is a matmul, a pointwise convolution, or an argument that is added as it is."""
    bias: plan.Argument | None = None
    shift: int | None = None
    """That of a closing `Saturate`."""


def is_per_channel(shape: Shape, result: Shape) -> bool:
    return len(result) == 4 and shape in ((result[1], 1, 1), (1, result[1], 1, 1))


def is_per_column(shape: Shape, result: Shape) -> bool:
    """Whether it is one row, for all of a batch of matrices or for each."""
    return shape[-1:] == result[-1:] and shape[-2:-1] in ((), (1,))


def is_bias(shape: Shape, main: Op) -> bool:
    return (is_per_column if isinstance(main, tensor.Matmul) else is_per_channel)(shape, main.shape)


def sum_of(fusion: plan.Fusion) -> Sum:
    op, shift = fusion.root, None
    if isinstance(op, Saturate):
        shift, op = op.shift, op.value
    terms: list[Op] = []
    while isinstance(op, tensor.Add):
        terms.insert(0, op.b)
        op = op.a
    has_bias = bool(terms) and isinstance(terms[-1], plan.Argument) and is_bias(terms[-1].shape, op)
    bias = terms.pop() if has_bias else None
    parts = [op, *terms]
    if not _is_known(op) or not all(isinstance(term, plan.Argument) or _is_known(term) for term in terms):
        hint = "run conv-grad-to-phases first" if isinstance(op, tensor.Conv2dInputGrad) else ""
        message = "a gemm holds a matmul, a convolution or its gradient's phases, with what is added to it"
        raise refuse(fusion, "unsupported", message, hint)
    read = [value for part in parts for value in (part.factors if isinstance(part, Contraction) else [part])]
    # The matrices of a batch may share an addend.
    rank = 2 if isinstance(op, tensor.Matmul) else len(op.shape)
    are_alike = fusion.shape == op.shape and all(term.shape[-rank:] == op.shape[-rank:] for term in terms)
    if read + ([bias] if bias else []) != fusion.arguments or not are_alike:
        message = (
            "a gemm's arguments must be its factors, then addends of its shape, then its bias, each used once"
        )
        raise refuse(fusion, "unsupported", message)
    assert isinstance(op, Contraction) and (bias is None or isinstance(bias, plan.Argument))
    return Sum(op, tuple(terms), bias, shift)


def _is_known(op: Op) -> bool:
    return isinstance(op, tensor.Matmul | tensor.Conv2d | Conv2dWeightGrad | phase.Job) or (
        isinstance(op, phase.Interleave) and bool(op.jobs)
    )
