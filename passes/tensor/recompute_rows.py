"""Takes the passes over memory out of softmax and norms that arithmetic can replace.

A vector core spends its time on reading and writing words. What lies between the reductions of a row
is cheaper to work out again in each of them than to store, and is then not rounded to FP16 either.
"""

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.tensor.editing import is_pinned, unplanned
from kohaku_ir.formula import Formula, argument
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import Pass, register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import host_values


@register_pass("recompute-rows")
class RecomputeRows(Pass):
    """Copy an elementwise op of one large operand into the reductions and elementwise ops that use it."""

    max_primitives: int = 24
    max_operands: int = 5

    def run(self, module: Module, ctx: Context) -> None:
        on_host, rewriter = host_values(module), ctx.rewriter
        pending = [
            op for op in unplanned(module, tensor.Elementwise) if op not in on_host and not is_pinned(op)
        ]
        replaced: dict[Op, tensor.Elementwise] = {}
        for op in pending:
            while op in replaced:
                op = replaced[op]
            if not self._pays(op):
                continue
            for user in dict.fromkeys(op.users):
                if isinstance(user, tensor.Elementwise):
                    replaced[user] = rewriter.replace(user, _merged(op, user))
                else:
                    rewriter.replace_operand(user, op, rewriter.insert(op.copy(), before=user))
            rewriter.erase(op)

    def _pays(self, op: tensor.Elementwise) -> bool:
        users, size = list(dict.fromkeys(op.users)), op.tensor_type.size
        maps = [user for user in users if isinstance(user, tensor.Elementwise) and user.shape == op.shape]
        reductions = [user for user in users if isinstance(user, tensor.Reduction)]
        is_reduced = reductions or any(isinstance(later, tensor.Reduction) for m in maps for later in m.users)
        if not is_reduced or not 1 < len(users) == len(maps) + len(reductions):
            return False
        # A stored maximum is rounded, so it equals one of the elements only if they were stored too.
        compares = any(step.kind in ("eq", "lt") for user in maps for step in user.formula.steps)
        if compares or tensor.dtype_of(op) != "float32":
            return False
        # Reading one operand costs what reading the result would, and broadcast ones cost little.
        whole = [value for value in dict.fromkeys(op.operands) if value.tensor_type.size == size]
        return len(whole) <= 1 and all(self._fits(_merged(op, user)) for user in maps)

    def _fits(self, op: tensor.Fused) -> bool:
        primitives = sum(bool(step.args) for step in op.formula.expanded().steps)
        return primitives <= self.max_primitives and len(op.inputs) <= self.max_operands


def _merged(producer: tensor.Elementwise, user: tensor.Elementwise) -> tensor.Fused:
    inputs = dict.fromkeys(value for value in (*producer.operands, *user.operands) if value is not producer)
    terms = {value: argument(number) for number, value in enumerate(inputs)}
    (terms[producer],) = producer.formula.apply(*(terms[value] for value in producer.operands))
    formula = Formula.of(*user.formula.apply(*(terms[value] for value in user.operands)))
    return tensor.Fused(tuple(inputs), formula, type=user.type, origin=user.origin)
