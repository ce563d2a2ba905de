"""Moves what is added to a convolution into its sum, and leaves its activation to the clusters."""

import functools
import math
import operator
from typing import TypeGuard

from kohaku_ir.dialects import phase, tensor
from kohaku_ir.dialects.gating import SATURATION, Gate
from kohaku_ir.dialects.tensor.contraction import Contraction
from kohaku_ir.dialects.tensor.editing import is_absorbable, is_pinned, replace_value, unplanned
from kohaku_ir.formula import Formula, argument
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.epilogues import Epilogue, epilogue_of, feeds_a_convolution
from kohaku_ir.passes.analysis.host_values import is_host_packed, is_read_by_host
from kohaku_ir.passes.lowering.gemm.bodies import is_per_channel
from kohaku_ir.passes.lowering.gemm.mappings import host_may_pack_bands
from kohaku_ir.passes.lowering.gemm.problems import convolution_of, identity
from kohaku_ir.passes.lowering.selector.schedule import is_selector_factor
from kohaku_ir.passes.plan.matmul_sums import extended_matmul
from kohaku_ir.passes.plan.sums import sum_fusion

_FEWEST_ELEMENTS = 8192
"""The cores finish fewer in less time than the clusters take to start a second pass."""
_FEWEST_CHANNELS = 16
"""A convolution of fewer is better unfolded by the host, which rules out addends."""


@register_pass("extend-sums")
def extend_sums(module: Module, ctx: Context) -> None:
    """Add pointwise shortcuts to a convolution as more K blocks, which loses nothing, and a final bias too.

    A matmul takes in a softmax's mask, and its final terms for each column and each row.

    With `precision="fast"` residuals join as well, and a ReLU, a ReLU6 or a ReLU's gradient becomes a
    `tensor.gate`, which clusters can run. Each of these rounds to MXFP7 once more.
    """
    for op in unplanned(module, tensor.Elementwise):
        epilogue = epilogue_of(op)
        convs = [term for term in epilogue.terms if _is_private_convolution(term, op)] if epilogue else []
        if not convs and (total := extended_matmul(op)):
            replace_value(ctx.rewriter, op, total)
        if epilogue is None or not convs:
            continue
        # A pointwise convolution can join a wider one, and not the other way round.
        main = max(convs, key=lambda conv: math.prod(convolution_of(conv).kernel))
        is_fast = ctx.precision == "fast" and op.tensor_type.size >= _FEWEST_ELEMENTS
        if result := _extended(op, epilogue, main, is_fast):
            replace_value(ctx.rewriter, op, result)


def _is_private_convolution(term: Op, user: Op) -> TypeGuard[Contraction]:
    jobs = term.jobs if isinstance(term, phase.Interleave) else ()
    is_convolution = isinstance(term, tensor.Conv2d) or (bool(jobs) and all(map(is_absorbable, jobs)))
    return is_convolution and is_absorbable(term) and term.shape == user.shape


def _extended(op: tensor.Elementwise, epilogue: Epilogue, main: Contraction, is_fast: bool) -> Op | None:
    conv, others = convolution_of(main), [term for term in epilogue.terms if term is not main]
    addends = [term for term in others if _can_join(term, main, op, is_fast)]
    biases = [
        t
        for t in others
        if isinstance(t, tensor.Constant) and not is_pinned(t) and is_per_channel(t.shape, op.shape)
    ]
    is_whole = len({*addends, *biases}) == len(others) and (conv.has_every_phase or not biases)
    if is_whole and is_fast and conv.can_shuffle and feeds_a_convolution(op):
        gate = _gated(op, epilogue, main, addends, biases)
        if gate is not None:
            return gate
    if is_whole and others and not epilogue.has_activation and is_read_by_host(op):
        return sum_fusion(main, addends, biases)
    if not addends:
        return None
    terms = [sum_fusion(main, addends, []), *(term for term in others if term not in addends)]
    inputs = [*terms, *([epilogue.sign] if epilogue.sign else [])]
    total = functools.reduce(operator.add, map(argument, range(len(terms))))
    return tensor.Fused(
        tuple(inputs), Formula.of(epilogue.activate(total, argument(len(terms)))), origin=op.origin
    )


def _can_join(term: Op, main: Contraction, user: Op, is_fast: bool) -> bool:
    conv = convolution_of(main)
    if _is_private_convolution(term, user):
        addend, value = convolution_of(term), term.factors[0]
    elif is_fast and term.shape == user.shape and not is_per_channel(term.shape, user.shape):
        addend, value = identity(term.shape), term
    else:
        return False
    if isinstance(value, Contraction) and value is term:
        return False  # no selector has made entries of it
    is_packable = all(
        host_may_pack_bands(each)
        for each, v in ((conv, main.factors[0]), (addend, value))
        if is_host_packed(v)
    )
    return conv.can_add(addend) and is_packable and conv.depth >= _FEWEST_CHANNELS


def _gated(
    op: Op, epilogue: Epilogue, main: Contraction, addends: list[Op], biases: list[tensor.Constant]
) -> Gate | None:
    if epilogue.limit is None:
        total = sum_fusion(main, addends, biases)
        sign = total if epilogue.is_relu else epilogue.sign and _sign_of(epilogue.sign)
        return Gate(total, sign, origin=op.origin)
    # The sum saturates at the limit if it is scaled up. The weights take what a power of two leaves of that.
    shift = math.floor(math.log2(SATURATION / epilogue.limit))
    factor, weights = epilogue.limit / SATURATION, main.factors[1]
    if (
        addends
        or not isinstance(weights, tensor.Constant)
        or is_pinned(weights)
        or not is_selector_factor(factor)
    ):
        return None
    gain = 1 / factor / 2.0**shift
    scaled = tensor.constant(weights.data.array * gain)
    jobs = [job.copy({weights: scaled}) for job in main.operands if isinstance(job, phase.Job)]
    main = main.copy(jobs=jobs) if jobs else main.copy({weights: scaled})
    total = sum_fusion(main, [], [tensor.constant(bias.data.array * gain) for bias in biases], shift)
    return Gate(total, total, factor, origin=op.origin)


def _sign_of(value: Op) -> Op:
    """A ReLU's result is positive where its sum is, and the sum can have its signs beside it."""
    return value.value if isinstance(value, Gate) and value.sign is value.value else value
