"""Write the reference pages from the declarations of ops, records, passes and limits: `make docs`."""

import ast
import inspect
import itertools
from collections.abc import Iterable
from pathlib import Path

import attrs

import kohaku_ir as kir
from kohaku_ir.cli import catalogue
from kohaku_ir.frontends import onnx, torch
from kohaku_ir.support.plugins import BUILT_IN

FOLDER = Path(__file__).with_name("reference")
NOTICE = "Generated from the declarations by `make docs`."


def table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    headings = list(headings)
    lines = [headings, ["---"] * len(headings), *rows]
    cells = [[" ".join(cell.replace("|", r"\|").split()) for cell in line] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def entry_table(entries: Iterable[catalogue.Entry], kind: str, fields: str) -> str:
    rows = [
        (
            f"`{entry.name}`",
            "<br>".join(f"`{field}`" for field in entry.fields),
            " ".join([entry.description, *(f"Needs {need}." for need in entry.needs)]),
        )
        for entry in entries
        if entry.module.startswith(BUILT_IN)
    ]
    return table((kind, fields, "meaning"), rows)


def ops_page() -> list[str]:
    parts = ["# Ops", f"{NOTICE} Every op also has a `type`, an `origin` and a `location`."]
    built_in = [entry for entry in catalogue.op_entries() if entry.module.startswith(BUILT_IN)]
    for dialect, entries in itertools.groupby(built_in, lambda entry: entry.name.partition(".")[0]):
        parts += [f"## {dialect}", entry_table(entries, "op", "fields")]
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
