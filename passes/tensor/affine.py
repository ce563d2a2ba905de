"""Finds and changes the constant rows and matrices that multiply a value or are added to it."""

from typing import TypeGuard

import numpy as np

from kohaku_ir.dialects import tensor as t
from kohaku_ir.dialects.tensor.editing import is_absorbable, is_pinned
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.rewriter import Rewriter


def is_row(value: Op, width: int) -> TypeGuard[t.Constant]:
    return isinstance(value, t.Constant) and value.shape[-1:] == (width,) and value.tensor_type.size == width


def weights_of(op: Op) -> np.ndarray | None:
    """If it is a product with one constant matrix, which a pass may change."""
    if isinstance(op, t.Matmul) and isinstance(op.b, t.Constant) and len(op.b.shape) == 2:
        return None if is_pinned(op.b) else op.b.data.array
    return None


def followed_by(value: Op, kind: type[t.Add | t.Mul], neutral: float) -> tuple[Op, np.ndarray]:
    """The value's only user and its constant row, if it is of that kind; or else the value itself."""
    width = value.shape[-1]
    if is_absorbable(value) and isinstance(user := value.users[0], kind) and user.shape == value.shape:
        row = user.b if user.a is value else user.a
        if is_row(row, width):
            return user, row.data.array.ravel()
    return value, np.full(width, neutral, np.float32)


def peeled(value: Op, kind: type[t.Add | t.Mul], neutral: float) -> tuple[Op, np.ndarray]:
    """The value without a last step of that kind by a constant row, and the row."""
    width = value.shape[-1]
    if isinstance(value, kind):
        for rest, row in ((value.a, value.b), (value.b, value.a)):
            if is_row(row, width) and rest.shape == value.shape:
                return rest, row.data.array.ravel()
    return value, np.full(width, neutral, np.float32)


def terms_beside(op: Op) -> list[tuple[Op, Op]]:
    """The terms of the whole sum that the op is part of, each with the addition that it is an operand of."""
    while is_absorbable(op) and isinstance(op.users[0], t.Add):
        op = op.users[0]
    sums = [op] if isinstance(op, t.Add) else []
    for total in sums:
        sums += [term for term in total.operands if isinstance(term, t.Add) and is_absorbable(term)]
    return [(total, term) for total in sums for term in total.operands]


def add_to_row_beside(op: Op, row: np.ndarray, rewriter: Rewriter, but: Op | None = None) -> bool:
    """Add the row to a constant row of the op's whole sum, and say whether there was one."""
    for total, term in terms_beside(op):
        if total is not but and is_row(term, len(row)) and not is_pinned(term):
            rewriter.replace_operand(
                total, term, t.constant(term.data.array + row / total.operands.count(term))
            )
            return True
    return False
