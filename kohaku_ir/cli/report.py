"""`kohaku-ir report`"""

from pathlib import Path
from typing import Annotated

import typer

from kohaku_ir.cli.console import progress_bar
from kohaku_ir.cli.options import Lowering, Model
from kohaku_ir.debug import Snapshots, Statistics
from kohaku_ir.dialects.choreo.sections import invocations
from kohaku_ir.ir.origins import part_of
from kohaku_ir.module import Module
from kohaku_ir.reporting.page import report_page
from kohaku_ir.reporting.timeline import chrome_trace
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.files import reserve_outputs, write_files


def report(
    model: Model,
    lowering: Lowering,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.html", help="[default: MODEL.html]")
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="Also write the timeline for ui.perfetto.dev.")
    ] = None,
) -> None:
    """Write a web page of the cycles by fusion, the passes, timeline and memory.

    The page is one file that needs no network. Cycles come from the cycle model, so no input is needed.
    With part of a pipeline, or a target that counts no cycles, it shows the passes.

    \b
    Examples:
      kohaku-ir report model.onnx
      kohaku-ir report model.onnx --grad x --machine 2+2 -o backward.html --trace backward.json
    """
    output = output or Path(f"{model.path.stem}.html")
    reserve_outputs(output, trace)
    snapshots, statistics = Snapshots(), Statistics()
    module = lowering.lower(model.read(), snapshots, statistics)
    estimate = lowering.estimate(module, trace=True)
    if trace is not None and estimate is None:
        raise KohakuError("--trace needs a whole pipeline and a target that counts cycles, such as tpu")
    title = _title(model, lowering, module, timed=estimate is not None)
    with progress_bar("drawing") as progress:
        page = report_page(title, snapshots.modules, statistics.passes, estimate, progress)
    files = {output: page} | ({trace: chrome_trace(estimate)} if trace else {})
    write_files({path: text.encode(errors="replace") for path, text in files.items()})
    print(*(f"wrote {path}" for path in files), sep="\n")


def _title(model: Model, lowering: Lowering, module: Module, *, timed: bool) -> str:
    """All that tells this report from another of the same file."""
    origins = {op.origin for op in module.walk()} | {call.origin for call in invocations(module)}
    parts = set(map(part_of, origins))
    words = [model.path.name]
    if model.grad:
        words.append(f"with the gradient of {', '.join(model.grad)}")
    elif "update" in parts:
        words.append("as a training step")
    elif "backward" in parts:
        words.append("with its gradient")
    words.append(f"on {lowering.backend().hardware().name if timed else lowering.target}")
    options = [f"{name}={value}" for name, value in lowering.options().items() if name != "machine"]
    options += model.shape or ()
    if lowering.edits_pipeline:
        options.append("an edited pipeline")
    return " ".join(words) + (f" ({', '.join(options)})" if options else "")
