"""`kohaku-ir dot`"""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import kohaku_ir as kir
from kohaku_ir.cli.options import Lowering, Model
from kohaku_ir.debug import Snapshots
from kohaku_ir.dialects.choreo import Section
from kohaku_ir.draw.rendering import format_of, save_diagram
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.files import reserve_outputs


def dot(
    model: Model,
    lowering: Lowering,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="A .dot, .svg, .png or .pdf file; else print DOT."
        ),
    ] = None,
    lowered: Annotated[bool, typer.Option("--lowered", help="Draw it after the whole pipeline.")] = False,
    each_pass: Annotated[
        bool, typer.Option("--each-pass", help="Write a numbered file after every pass that edits it.")
    ] = False,
    section: Annotated[
        str | None, typer.Option(metavar="NAME", help="One section's engines: its number, name or layer.")
    ] = None,
    around: Annotated[
        str | None, typer.Option(metavar="NAME", help="One layer, or one op with its neighbours.")
    ] = None,
    faults: Annotated[
        bool, typer.Option("--faults", help="Draw what the verifier refuses, with the ops at fault marked.")
    ] = False,
    radius: Annotated[
        int | None, typer.Option(min=0, help="How many edges --around follows: 1 from a layer, 2 from an op.")
    ] = None,
    depth: Annotated[
        int | None, typer.Option(min=1, help="Open the modules this far. [default: what fits a screen]")
    ] = None,
    max_nodes: Annotated[
        int | None, typer.Option(min=0, help="Draw every op or call, up to this many; 0 for no limit.")
    ] = None,
) -> None:
    """Draw a module, as it is or after passes. A .kexe file, or --lowered, adds cycles.

    \b
    Examples:
      kohaku-ir dot model.onnx -o model.svg
      kohaku-ir dot model.onnx --lowered --depth 2 -o cycles.svg
      kohaku-ir dot model.kexe --around layer1.0 -o layer.svg
      kohaku-ir dot model.onnx --lowered --section 3 -o engines.png
      kohaku-ir dot model.onnx --stop-after assign-layouts --around conv2d4 -o conv.svg
      kohaku-ir dot model.onnx --each-pass -o steps.svg
    """
    if each_pass and (output is None or section or around):
        raise typer.BadParameter("--each-pass needs --output, and goes with neither --section nor --around")
    if output is not None:
        format_of(output)
    room: int | Literal["auto"] | None = "auto" if max_nodes is None else max_nodes or None
    if each_pass and output is not None:
        _draw_each_pass(model.read(), lowering, output, max_nodes=room, depth=depth)
        return
    executable = model.executable(lowering)
    module = executable.module if executable else model.read()
    reserve_outputs(output)
    report = None
    if executable is not None:
        report = executable.estimate() if executable.counts_cycles and section is None else None
    elif lowered or lowering.edits_pipeline:
        module = lowering.lower(module)
        report = lowering.estimate(module) if section is None else None
    marked = _ops_at_fault(module) if faults else []
    at_fault = marked[0].enclosing(Section) if marked else None
    picked = int(section) if section and section.isdecimal() else section or at_fault
    source = kir.to_dot(
        module,
        section=picked,
        around=around,
        radius=radius,
        mark=marked,
        max_nodes=room,
        depth=depth,
        report=report,
    ).source
    if output is None:
        sys.stdout.write(source)
    else:
        save_diagram(source, output)


def _ops_at_fault(module: kir.Module) -> list[kir.Op]:
    try:
        kir.verify(module)
    except kir.VerifyError as error:
        print(error, file=sys.stderr)
        return error.ops
    return []


def _draw_each_pass(module: kir.Module, lowering: Lowering, output: Path, **options: Any) -> None:
    snapshots, failure = Snapshots(), None
    try:
        lowering.lower(module, snapshots)
    except KohakuError as error:
        failure = error  # the passes before it are the ones worth seeing
    edited = {
        output.with_stem(f"{output.stem}.{number:02}.{name}"): snapshot
        for number, (name, snapshot) in enumerate(snapshots.modules)
        if number == 0 or snapshot is not snapshots.modules[number - 1][1]
    }
    reserve_outputs(*edited)
    for path, snapshot in edited.items():
        save_diagram(kir.to_dot(snapshot, **options).source, path)
        print(path)
    if failure is not None:
        raise failure
