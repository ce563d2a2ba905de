"""Write the reference pages from the declarations of ops, records, passes and limits: `make docs`."""

import ast
import inspect
import itertools
from collections.abc import Iterable
from pathlib import Path

import attrs

import kohaku_ir as kir
from kohaku_ir.autodiff import gradient
from kohaku_ir.cli import catalogue
from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.tensor.discrete import Bitwise
from kohaku_ir.dialects.tensor.gradient_marks import UnknownGradient
from kohaku_ir.dialects.tensor.indexing import ArgSort
from kohaku_ir.frontends import onnx, torch
from kohaku_ir.ir.op import OPS
from kohaku_ir.ir.signature import Boundary
from kohaku_ir.layouts.numerals import BASE
from kohaku_ir.passes.tensor.integers.numerals import MOST_DIVIDED
from kohaku_ir.passes.tensor.integers.ranking import MOST_RANKS
from kohaku_ir.support.plugins import BUILT_IN

FOLDER = Path(__file__).with_name("reference")
NOTICE = "Generated from the declarations by `make docs`."
_BOUNDED = "indices must follow from integer inputs or have known bounds"
_SMALL = f"integers that the machine computes must be within {MOST_DIVIDED:,}"
LIMITS = {
    "tensor.argsort": f"`count` is at most {MOST_RANKS}, unless the value follows from integer inputs",
    "tensor.bitwise": "the operands must follow from integer inputs",
    "tensor.div": _SMALL,
    "tensor.floor_divide": _SMALL,
    "tensor.gather": _BOUNDED,
    "tensor.gather_along": _BOUNDED,
    "tensor.pow": "integers must follow from integer inputs",
    "tensor.reduce_sum": f"a sum of integers that the machine computes must be within {BASE:,}",
    "tensor.remainder": _SMALL,
    "tensor.scatter": _BOUNDED,
}
"""What the machine asks of the ops that it cannot run in every form."""


def table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    headings = list(headings)
    lines = [headings, ["---"] * len(headings), *rows]
    cells = [[" ".join(cell.replace("|", r"\|").split()) for cell in line] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def entry_row(entry: catalogue.Entry) -> tuple[str, str, str]:
    meaning = " ".join([entry.description, *(f"Needs {need}." for need in entry.needs)])
    return f"`{entry.name}`", "<br>".join(f"`{field}`" for field in entry.fields), meaning


def entry_table(entries: Iterable[catalogue.Entry], kind: str, fields: str) -> str:
    rows = [entry_row(entry) for entry in entries if entry.module.startswith(BUILT_IN)]
    return table((kind, fields, "meaning"), rows)


def targets_of(name: str) -> str:
    """Every built-in op that `reference` runs also has a lowering."""
    is_tensor_op = issubclass(OPS[name], tensor.TensorOp | tensor.Input | tensor.Output)
    if not (is_tensor_op or name.startswith("plan.")):
        return "tpu, interp"
    return "reference, cpu, tpu, interp" + (f". On the last two, {LIMITS[name]}" if name in LIMITS else "")


def gradient_of(name: str) -> str:
    kind = OPS[name]
    if kind in (ArgSort, Bitwise, tensor.Compare) or issubclass(kind, Boundary | tensor.Constant):
        return "needs none"
    has_rule = gradient.dispatch(kind) is not gradient.dispatch(object)
    return "yes" if has_rule and kind is not UnknownGradient else "no"


def op_table(entries: Iterable[catalogue.Entry]) -> str:
    rows = [(*entry_row(entry), targets_of(entry.name), gradient_of(entry.name)) for entry in entries]
    return table(("op", "fields", "meaning", "targets", "gradient"), rows)


def ops_page() -> list[str]:
    parts = [
        "# Ops",
        f"{NOTICE} Every op also has a `type`, an `origin` and a `location`. Passes bring in ops that "
        "have no gradient, so call `kir.grad` first. "
        "[Integers and indices](../indices.md) explains the limits.",
    ]
    built_in = [entry for entry in catalogue.op_entries() if entry.module.startswith(BUILT_IN)]
    for dialect, entries in itertools.groupby(built_in, lambda entry: entry.name.partition(".")[0]):
        parts += [f"## {dialect}", op_table(entries)]
    records = entry_table(catalogue.record_entries(), "record", "fields")
    return [*parts, "## Records", "Values that fields and types hold, layouts among them.", records]


def passes_page() -> list[str]:
    pipeline = "\n".join(f"{number}. `{step}`" for number, step in enumerate(kir.default_pipeline("tpu"), 1))
    listing = entry_table(catalogue.pass_entries(), "pass", "options")
    return [
        "# Passes",
        f"{NOTICE} `kohaku-ir passes` also lists those of plugins.",
        listing,
        "## The tpu pipeline",
        pipeline,
    ]


def limits_page() -> list[str]:
    cls = type(kir.limits)
    body = ast.parse(inspect.getsource(cls)).body[0].body
    meanings = {
        a.target.id: b.value.value for a, b in itertools.pairwise(body) if isinstance(a, ast.AnnAssign)
    }
    rows = [(f"`{field.name}`", f"{field.default:,}", meanings[field.name]) for field in attrs.fields(cls)]
    how = (
        "Input beyond a limit is refused with an error that names the limit. Raise one with "
        "`kir.limits.ops = 10**7` in Python, or `--limit ops=10000000` on the command line."
    )
    return ["# Limits", f"{NOTICE} {how}", table(("limit", "default", "bounds"), rows)]


def supported_ops_page() -> list[str]:
    methods = [name for name in dir(kir.Builder) if not name.startswith("_")]
    rows = [
        ("`kir.Builder`", methods),
        ("ONNX", onnx.supported_ops()),
        (
            "PyTorch's `aten`, and all that decomposes to these",
            [n.removeprefix("aten.") for n in torch.supported_ops()],
        ),
    ]
    listing = table(
        ("front end", "ops"), [(source, ", ".join(f"`{n}`" for n in names)) for source, names in rows]
    )
    return ["# Supported ops", f"{NOTICE} [Bring a model](../models.md) gives the exceptions.", listing]


def pages() -> dict[Path, str]:
    made = {
        "ops.md": ops_page(),
        "passes.md": passes_page(),
        "limits.md": limits_page(),
        "supported-ops.md": supported_ops_page(),
    }
    return {FOLDER / name: "\n\n".join(parts) + "\n" for name, parts in made.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
