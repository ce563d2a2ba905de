"""Checks that a module is well formed. Ops that no edit has touched are not checked twice."""

from collections.abc import Iterator

from kohaku_ir.ir.diagnostics import VerifyError, refuse
from kohaku_ir.ir.module import BaseModule
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.records import mistyped_field
from kohaku_ir.ir.signature import Boundary, ModuleInput
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.limits import limits


def check_form(module: BaseModule) -> None:
    """Raise `VerifyError` for the first op that is malformed, or does not fit where it stands."""
    if not isinstance(module, BaseModule):
        raise KohakuError(f"expected a Module, not {module!r:.80}; kir.load reads one from a file")
    if module._verified_version == module.version:
        return
    visible: set[Op] = set()
    stack: list[tuple[Op | None, Iterator[Op]]] = [(None, iter(module.body))]
    while stack:
        owner, remaining = stack[-1]
        for op in remaining:
            _check_operands(op, visible)
            visible.add(op)
            if op._place.checked:
                continue
            _check_fields(op)
            if op.has_body:
                stack.append((op, iter(op.body)))
                break
            _check_meaning(op)
        else:
            stack.pop()
            if owner is not None:
                _check_meaning(owner)
                visible.difference_update(owner.body)
    _check_signature(module)
    module._verified_version = module.version


def _check_operands(op: Op, visible: set[Op]) -> None:
    # A body that is checked is not entered, but what it uses outside itself may have moved.
    if not op.has_body and visible.issuperset(op.operands):
        return
    inside = op.nested() if op._place.checked else [op]
    own = set(inside) if len(inside) > 1 else ()
    for user in inside:
        for used in user.operands:
            if used not in visible and used not in own:
                raise refuse(user, "undefined-operand", f"it uses {used!r}, which is not defined before it")


def _check_fields(op: Op) -> None:
    fault = mistyped_field(op)
    if fault is not None:
        raise refuse(op, "invalid-field", fault)


def _check_meaning(op: Op) -> None:
    try:
        inferred = None if op._place.inferred else op.infer()
        if inferred is not None and (inferred.shape, inferred.dtype) != (op.shape, op.tensor_type.dtype):
            raise KohakuError(f"its type is {op.type}, but its operands give {inferred}")
        if op.type is not None and op.type.layout is not None:
            limits.require("tensor_elements", op.type.layout.nbytes(op.shape) // 2, "its padded layout")
        op.check()
    except VerifyError:
        raise
    except KohakuError as error:
        raise refuse(op, "invalid-op", str(error)) from error
    op._place.checked, op._place.digest = True, None


def _check_signature(module: BaseModule) -> None:
    seen: set[tuple[str, str]] = set()
    for op in module.body:
        if isinstance(op, Boundary):
            side = "input" if isinstance(op, ModuleInput) else "assignment" if op.is_state else "output"
            if (side, op.key) in seen:
                raise refuse(op, "duplicate-name", f"there are two {side}s named {op.key!r}")
            seen.add((side, op.key))
