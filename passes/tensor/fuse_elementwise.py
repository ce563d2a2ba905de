"""Joins elementwise ops into single formulas, so that what lies between them is never stored."""

import math

import attrs

from kohaku_ir.dialects.tensor import Cast, Compare, Div, Elementwise, Fused, dtype_of
from kohaku_ir.dialects.tensor.editing import replace_value
from kohaku_ir.dialects.tensor.known import scalar_of
from kohaku_ir.formula import Formula, Term, argument, as_term
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import Pass, register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import host_values


@attrs.define
class _Group:
    members: list[Elementwise]
    """The op whose result is kept, then its producers, latest first."""
    tensors: set[Op]
    primitives: int


@register_pass("fuse-elementwise")
class FuseElementwise(Pass):
    """Fuse elementwise ops and their scalar constants into formulas. No element is computed twice."""

    max_primitives: int = 24
    max_operands: int = 4

    def run(self, module: Module, ctx: Context) -> None:
        for group in reversed(self._groups(module)):
            root = group.members[0]
            has_scalars = any(scalar_of(value) is not None for value in root.operands)
            if group.tensors and (len(group.members) > 1 or has_scalars):
                replace_value(ctx.rewriter, root, _fused(group.members[::-1]))

    def _groups(self, module: Module) -> list[_Group]:
        # Masks and addresses stay as they are written: a host works them out, op by op.
        on_host = host_values(module)
        groups: list[_Group] = []
        group_of: dict[Op, _Group] = {}
        costs: dict[Formula, int] = {}
        for op in reversed(list(module.walk(Elementwise))):
            if op in on_host or dtype_of(op) not in ("float32", "bool"):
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
            op.tensor_type.size == group.members[0].tensor_type.size
            and group.primitives + primitives <= self.max_primitives
            and len(group.tensors | tensors) - 1 <= self.max_operands
        )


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
    divisor = scalar_of(op.b) if isinstance(op, Div) else None
    if divisor and 2**-100 < math.fabs(divisor) < 2**100:
        return args[0] * (1 / divisor)
    (term,) = op.formula.apply(*args)
    # Storing a truth value would have made it 1 or 0.
    return term.select(1, 0) if dtype_of(op) == "bool" and not isinstance(op, Compare | Cast) else term
