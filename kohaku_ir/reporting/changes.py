"""Which ops a pass made or edited, found from copies of the module before and after it."""

from collections import Counter

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.canonical import form_digest
from kohaku_ir.ir.op import Op, flatten
from kohaku_ir.module import Module
from kohaku_ir.text.printer import Printer


def described(module: Module) -> dict[Op, str]:
    """Each op as text that is free of the numbers in names, which shift when any op comes or goes."""
    ops = [each for op in module.body for each in ([op] if isinstance(op, choreo.Section) else op.nested())]
    plain = Printer({})
    names = {
        op: form_digest(op) if isinstance(op, choreo.Section) else f"{op.name} {op.origin}" for op in ops
    }
    printer = Printer(names | {op: plain.line(op) for op in ops if not op.operands and not op.has_body})
    return {op: f"{op.parent and op.parent.name} {printer.line(op)}" for op in ops}


def changed_ops(before: dict[Op, str], after: dict[Op, str]) -> list[Op]:
    """Those of `after` that have no equal in `before`. A region stands for all that is in it."""
    left = Counter(before.values())
    changed: list[Op] = []
    for op, text in after.items():
        left[text] -= 1
        if left[text] < 0:
            changed += [op] if isinstance(op, choreo.Section) else flatten([op])
    return list(dict.fromkeys(changed))
