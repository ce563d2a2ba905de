"""`kohaku-ir diff`"""

from pathlib import Path
from typing import Annotated, Any

import attrs
import typer

from kohaku_ir.cli.console import print_json, print_table
from kohaku_ir.cli.options import Json, Lowering, Model
from kohaku_ir.module import Module
from kohaku_ir.reporting.comparison import changes_table, closing_lines, compare
from kohaku_ir.runtime import summary
from kohaku_ir.runtime.compiler import load_executable


def diff(
    model: Model,
    other: Annotated[Path, typer.Argument(metavar="OTHER", help="What to compare it with.")],
    lowering: Lowering,
    as_json: Json = False,
) -> None:
    """Set the estimated cycles of two compilations side by side, the largest change first.

    Each is a model or a .kexe file. The options apply to a model, and a .kexe keeps its own.

    \b
    Examples:
      kohaku-ir diff before.kexe after.kexe
      kohaku-ir diff before.kexe model.onnx --precision fast
      kohaku-ir diff small.onnx large.onnx --machine 2+2
    """
    both = model, attrs.evolve(model, path=other, load=None)
    if all(each.is_compiled for each in both):
        model.refuse_options(lowering)
    # Both are read before either is compiled, so that a bad file is refused at once.
    opened = [load_executable(each.path) if each.is_compiled else each.read() for each in both]
    before, after = (
        (lowering.compile(each) if isinstance(each, Module) else each).estimate() for each in opened
    )
    comparison = compare(before, after)
    if as_json:
        changes = [_figures(row) | {"layer": row.layer} for row in comparison.rows]
        reports = {"reports": [summary.as_dict(before), summary.as_dict(after)]}
        print_json(_figures(comparison) | {"layers": changes} | reports)
        return
    table = changes_table(comparison)
    if table.rows:
        print_table(*table)
        print()
    print(*closing_lines(comparison), sep="\n")


def _figures(compared: Any) -> dict[str, Any]:
    return {name: getattr(compared, name) for name in ("before", "after", "change")}
