"""What can join a matmul's sum as more blocks of K without losing anything."""

import numpy as np

from kohaku_ir.dialects import plan, tensor
from kohaku_ir.dialects.tensor.editing import is_absorbable, is_pinned
from kohaku_ir.dialects.tensor.known import scalar_of
from kohaku_ir.formula import Formula, Term, argument
from kohaku_ir.ir.op import Op
from kohaku_ir.machine.mxfp7 import BLOCK
from kohaku_ir.passes.analysis.epilogues import epilogue_of
from kohaku_ir.passes.analysis.host_values import is_read_by_host
from kohaku_ir.passes.lowering.gemm.bodies import is_per_column
from kohaku_ir.passes.plan.sums import sum_fusion
from kohaku_ir.runtime.packing import is_masked

_MOST_OPERANDS = 4
_WEIGHT = 63 / 2048
"""MXFP7 holds it exactly, and a block of them adds up to about 1."""
_SPREAD = (1 + (np.arange(BLOCK) - (BLOCK - 1) / 2) / 1920) / (BLOCK * _WEIGHT)
"""A number times these covers one step of MXFP7 evenly, so that the roundings nearly cancel in their sum."""


def extended_matmul(op: tensor.Elementwise) -> Op | None:
    """The op as a gemm, or as another op of one, if it starts by adding such terms to a matmul."""
    for product in op.operands:
        if isinstance(product, tensor.Matmul) and is_absorbable(product) and product.shape == op.shape:
            return _final_sum(op, product) or _first_sum(op, product)
    return None


def _final_sum(op: tensor.Elementwise, product: tensor.Matmul) -> plan.Fusion | None:
    """Only the host reads it, so that no core need touch it."""
    epilogue = epilogue_of(op)
    if epilogue is None or epilogue.has_activation or not is_read_by_host(op) or is_pinned(op):
        return None
    others = [term for term in epilogue.terms if term is not product]
    biases = [t for t in others if isinstance(t, tensor.Constant) and _is_a_bias(t, product)]
    rows = [term for term in others if term.shape == (*op.shape[:-1], 1) and term not in biases]
    if not others or len(biases) + len(rows) < len(others):
        return None
    weights = tensor.constant(np.full((BLOCK, op.shape[-1]), _WEIGHT, np.float32))
    addends = [tensor.Matmul(tensor.Mul(row, tensor.constant(_SPREAD)), weights) for row in rows]
    return sum_fusion(product, addends, biases)


def _is_a_bias(term: Op, product: tensor.Matmul) -> bool:
    return is_per_column(term.shape, product.shape) and not is_pinned(term)


def _first_sum(op: tensor.Elementwise, product: tensor.Matmul) -> Op | None:
    """What is added to the product first, if the cores are better off without it.

    They would read a mask again for every head, and they have too few descriptors for many operands.
    """
    steps = op.formula.steps
    operands = {
        number: op.operands[int(step.numbers[0])] for number, step in enumerate(steps) if step.kind == "arg"
    }

    def users(value: Op) -> list[int]:
        return [number for number, step in enumerate(steps) if value in map(operands.get, step.args)]

    (number, *more) = users(product) or [0]
    term = next((operands.get(use) for use in steps[number].args if operands.get(use) is not product), None)
    if more or steps[number].kind != "add" or term is None or users(term) != [number]:
        return None
    is_crowded = (
        len(op.operands) > _MOST_OPERANDS and isinstance(term, tensor.Constant) and _is_a_bias(term, product)
    )
    if not (is_crowded or _is_a_mask(term)):
        return None
    if _is_a_bias(term, product):
        total = sum_fusion(product, [], [term])
    elif term.shape[-2:] == product.shape[-2:]:
        total = sum_fusion(product, [term], [])
    else:
        return None
    if op.formula.results == (number,):
        return total
    inputs = [total if value is product else value for value in op.operands if value is not term]
    terms: list[Term] = []
    for at, (kind, uses, numbers) in enumerate(steps):
        if at == number or (at in operands and operands[at] in (product, term)):
            terms.append(argument(inputs.index(total)))
        elif at in operands:
            terms.append(argument(inputs.index(operands[at])))
        else:
            terms.append(Term(kind, *(terms[use] for use in uses), numbers=numbers))
    return tensor.Fused(
        tuple(inputs), Formula.of(terms[op.formula.results[0]]), type=op.type, origin=op.origin
    )


def _is_a_mask(value: Op) -> bool:
    """A constant, or what the host makes of integer inputs, that is 0 wherever it is not hugely negative.

    MXFP7 keeps both.
    """
    while isinstance(value, tensor.Movement) and len(value.operands) == 1 and not is_pinned(value):
        value = value.operands[0]
    if is_pinned(value):
        return False
    if isinstance(value, tensor.Constant):
        return bool(((value.data.array == 0) | is_masked(value.data.array)).all())
    if isinstance(value, tensor.Where):
        return all(isinstance(each, tensor.Constant) and _is_a_mask(each) for each in (value.a, value.b))
    return isinstance(value, tensor.Mul) and any(
        is_masked(np.array(scalar_of(v) or 0)) for v in value.operands
    )
