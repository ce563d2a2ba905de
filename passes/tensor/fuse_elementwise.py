"""Joins elementwise ops into single formulas, so that what lies between them is never stored."""

from collections.abc import Container

import attrs

from kohaku_ir.dialects.tensor import Cast, Compare, Elementwise, Fused, dtype_of
from kohaku_ir.dialects.tensor.editing import is_pinned, replace_value, unplanned
from kohaku_ir.dialects.tensor.known import scalar_of
from kohaku_ir.formula import Formula, Term, argument, as_term
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import Pass, register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import host_values

_LEAST_NORMAL_FP16 = 2.0**-14


@attrs.define
class _Group:
    members: list[Elementwise]
    """The op whose result is kept, then its producers, latest first."""
    tensors: set[Op]
    primitives: int


@register_pass("fuse-elementwise")
class FuseElementwise(Pass):
    """Fuse elementwise ops and their scalar constants into formulas. Only an epsilon is applied twice."""

    max_primitives: int = 24
    max_operands: int = 4

    def run(self, module: Module, ctx: Context) -> None:
        # Masks and addresses stay as they are written: a host works them out, op by op.
        on_host = host_values(module)
        _inline_epsilons(module, on_host, ctx)
        for group in reversed(self._groups(module, on_host)):
            root = group.members[0]
            has_scalars = any(scalar_of(value) is not None for value in root.operands)
            if group.tensors and (len(group.members) > 1 or has_scalars):
                replace_value(ctx.rewriter, root, _fused(group.members[::-1]))

    def _groups(self, module: Module, on_host: Container[Op]) -> list[_Group]:
        groups: list[_Group] = []
        group_of: dict[Op, _Group] = {}
        costs: dict[Formula, int] = {}
        for op in reversed(list(unplanned(module, Elementwise))):
            if op in on_host or _has_integer_arithmetic(op):
                continue
            formula = op.formula
            if formula not in costs:
                costs[formula] = sum(bool(step.args) for step in formula.expanded().steps)
            tensors = {value for value in op.operands if scalar_of(value) is None}
            homes = [group_of.get(user) for user in op.users]
            group = homes[0] if homes and all(home is homes[0] for home in homes) else None
            if group is not None and self._admits(group, op, tensors, costs[formula]):
                group.members.append(op)
                group.tensors = (group.tensors | tensors) - {op}
                group.primitives += costs[formula]
            else:
                group = _Group([op], tensors, costs[formula])
                groups.append(group)
            group_of[op] = group
        return groups

    def _admits(self, group: _Group, op: Op, tensors: set[Op], primitives: int) -> bool:
        return (
            not is_pinned(op)
            and op.tensor_type.size == group.members[0].tensor_type.size
            and group.primitives + primitives <= self.max_primitives
            and len(group.tensors | tensors) - 1 <= self.max_operands
        )


def _has_integer_arithmetic(op: Elementwise) -> bool:
    """It would not stay exact in a formula with floats."""
    values = (op, *op.operands) if isinstance(op, Compare) else (op,)
    return any(dtype_of(value) in ("int32", "int64") for value in values)


def _inline_epsilons(module: Module, on_host: Container[Op], ctx: Context) -> None:
    """Repeat `norm + 1e-12` or `max(norm, 1e-12)` in each user. Stored in FP16, it could be zero."""
    for op in unplanned(module, Elementwise):
        if op not in on_host and not is_pinned(op) and _applies_epsilon(op):
            for user in op.users:
                if isinstance(user, Elementwise) and not (
                    _has_integer_arithmetic(user) or _seeks_equals(user)
                ):
                    replace_value(ctx.rewriter, user, _fused([op, user]))


def _seeks_equals(op: Elementwise) -> bool:
    """A stored maximum is rounded, so it equals one of the elements only if they were stored too."""
    return any(step.kind == "eq" for step in op.formula.steps)


def _applies_epsilon(op: Elementwise) -> bool:
    numbers = [scalar_of(value) for value in op.operands]
    has_epsilon = any(number and abs(number) < _LEAST_NORMAL_FP16 for number in numbers)
    return has_epsilon and all(step.kind in ("arg", "add", "max") for step in op.formula.steps)


def _fused(members: list[Elementwise]) -> Fused:
    inputs: list[Op] = []
    terms: dict[Op, Term] = {}
    for op in members:
        for value in op.operands:
            if value not in terms:
                number = scalar_of(value)
                terms[value] = argument(len(inputs)) if number is None else as_term(number)
                if number is None:
                    inputs.append(value)
        terms[op] = _traced(op, [terms[value] for value in op.operands])
    return Fused(tuple(inputs), Formula.of(terms[members[-1]]), type=members[-1].type)


def _traced(op: Elementwise, args: list[Term]) -> Term:
    (term,) = op.formula.apply(*args)
    # Storing a truth value would have made it 1 or 0.
    return term.select(1, 0) if dtype_of(op) == "bool" and not isinstance(op, Compare | Cast) else term
