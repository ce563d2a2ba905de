"""Recognises an elementwise op that is a sum with at most a simple activation, however it is spelt."""

from typing import NamedTuple

from kohaku_ir.dialects import phase, plan, tensor
from kohaku_ir.formula import Term
from kohaku_ir.ir.op import Op


class Epilogue(NamedTuple):
    terms: list[Op]
    is_relu: bool = False
    limit: float | None = None
    """Where a ReLU stops rising."""
    sign: Op | None = None
    """The sum is kept only where this is positive, as in a ReLU's gradient."""

    @property
    def has_activation(self) -> bool:
        return self.is_relu or self.sign is not None

    def activate(self, total: Term, sign: Term) -> Term:
        if self.sign is not None:
            return (sign > 0).select(total, 0)
        rising = total.max(0) if self.is_relu else total
        return rising if self.limit is None else rising.min(self.limit)


def epilogue_of(op: tensor.Elementwise) -> Epilogue | None:
    if any(tensor.dtype_of(value) != "float32" for value in (op, *op.operands)):
        return None
    steps, (top,) = op.formula.steps, op.formula.results

    def constant(number: int) -> float | None:
        return steps[number].numbers[0] if steps[number].kind == "const" else None

    def operand(number: int) -> Op | None:
        return op.operands[int(steps[number].numbers[0])] if steps[number].kind == "arg" else None

    bounds: dict[str, float | None] = {}
    while steps[top].kind in ("max", "min") and steps[top].kind not in bounds:
        bound, inner = sorted(steps[top].args, key=lambda number: constant(number) is None)
        bounds[steps[top].kind], top = constant(bound), inner
    if bounds and (bounds.get("max") != 0 or (bounds.get("min", 1) or 0) <= 0):
        return None
    sign = None
    if not bounds and steps[top].kind == "select":
        test, top, otherwise = steps[top].args
        is_positive = steps[test].kind == "lt" and constant(steps[test].args[0]) == 0
        sign = operand(steps[test].args[1]) if is_positive and constant(otherwise) == 0 else None
        if sign is None or sign.shape != op.shape:
            return None
    terms: list[Op] = []
    pending = [top]
    while pending:
        number = pending.pop()
        if steps[number].kind == "add":
            pending += reversed(steps[number].args)
        elif (term := operand(number)) is None or term in (*terms, sign):
            return None
        else:
            terms.append(term)
    return Epilogue(terms, bool(bounds), bounds.get("min"), sign)


def feeds_a_convolution(op: Op) -> bool:
    """Whether it is the activation of one, alone or as a term of a sum that is a fusion already."""
    return any(
        (isinstance(user, tensor.Conv2d | phase.Job) and user.factors[0] is op)
        or (isinstance(user, plan.Fusion) and user.kind == "gemm" and len(op.shape) == 4)
        for user in op.users
    )
