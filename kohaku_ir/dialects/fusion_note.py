"""What a call keeps of the fusions that it was lowered from, so that reports and diagrams can name them."""

from collections.abc import Sequence

from kohaku_ir.dialects import plan
from kohaku_ir.formula.formula import Formula, Step
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.records import fields_of, record

_OPS_SHOWN = 6
_ZERO = Step("const", numbers=(0,))


@record
class FusionNote:
    """A fusion in words. It has no bearing on what a program does."""

    kind: str
    ops: tuple[str, ...] = ()
    schedule: str = ""


def note_of(fusion: plan.Fusion) -> FusionNote:
    working = [op for op in fusion.ops if not getattr(op, "is_view", False)] or fusion.ops
    ops = dict.fromkeys(name for op in working for name in op_names(op))
    return FusionNote(fusion.kind, tuple(ops), " ".join(schedule_fields(fusion.schedule)))


def op_names(op: Op) -> list[str]:
    """Its name, or the functions of its formula."""
    formula = getattr(op, "formula", None) if "formula" in op.fields else None
    steps = formula.steps if isinstance(formula, Formula) else ()
    names = [
        "relu" if step.kind == "max" and _ZERO in (steps[at] for at in step.args) else step.kind
        for step in steps
        if step.args
    ]
    return names or [op.name.removeprefix("tensor.")]


def ops_text(ops: Sequence[str]) -> str:
    """The first few, which are enough to know a fusion by."""
    return " ".join(ops if len(ops) <= _OPS_SHOWN else [*ops[: _OPS_SHOWN - 1], "..."])


def schedule_fields(schedule: plan.Schedule | None) -> list[str]:
    """`field=value` for each number, name or tuple in a schedule that is not at its default."""
    fields = fields_of(type(schedule)).values() if schedule is not None else ()
    values = {each.name: getattr(schedule, each.name) for each in fields}
    return [
        f"{each.name}={values[each.name]}".replace(" ", "")
        for each in fields
        if isinstance(values[each.name], int | str | tuple) and values[each.name] != each.default
    ]
