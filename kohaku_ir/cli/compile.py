"""`kohaku-ir compile`"""

from pathlib import Path
from typing import Annotated

import typer

import kohaku_ir as kir
from kohaku_ir.cli.console import print_json
from kohaku_ir.cli.options import Json, Lowering, Model
from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.sections import invocations
from kohaku_ir.runtime import summary
from kohaku_ir.runtime.kexe import SUFFIX, kexe_path
from kohaku_ir.support.files import reserve_outputs
from kohaku_ir.support.tables import printable


def compile(
    model: Model,
    lowering: Lowering,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.kexe", help="[default: MODEL.kexe]")
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say why layers that look alike are not in one loop.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Compile a model to one file that `run` takes, and print its loops and estimated cycles.

    \b
    Examples:
      kohaku-ir compile model.onnx --explain
      kohaku-ir compile model.onnx --grad x --machine 2+2 -o backward.kexe
    """
    output = kexe_path(output or model.path.stem + SUFFIX)
    source = model.read()
    reserve_outputs(output)
    executable = lowering.compile(source)
    estimate = executable.estimate() if executable.counts_cycles else None
    executable.save(output)

    module = executable.module
    repeats = list(module.walk(choreo.Repeat))
    reasons = list(map(str, kir.near_repeats(module))) if explain else []
    if as_json:
        loops = [{"origin": op.origin, "count": op.count, "calls": _calls(op)} for op in repeats]
        found = {"file": str(output), "loops": loops} | ({"near_repeats": reasons} if explain else {})
        print_json(found | (summary.as_dict(estimate) if estimate else {}))
        return
    if calls := sum(1 for _ in invocations(module)):
        sections = sum(isinstance(op, choreo.Section) for op in module.body)
        print(f"calls: {calls:,}, distinct sections: {sections:,}, loops: {len(repeats):,}")
    for op in repeats:
        inside = ", within another" if op.parent is not None else ""
        print(f"  {op.count} x {_calls(op)} calls" + (f" from {op.origin!r}" if op.origin else "") + inside)
    for reason in reasons:
        print("not rolled:", printable(reason))
    if estimate:
        print(summary.headline(estimate))
    print(f"wrote {output}")


def _calls(repeat: choreo.Repeat) -> int:
    """In one iteration."""
    loops = (op.parent for op in repeat.nested() if isinstance(op, choreo.Call))
    return sum(loop.iterations for loop in loops if isinstance(loop, choreo.Repeat)) // repeat.iterations
