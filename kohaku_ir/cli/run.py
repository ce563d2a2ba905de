"""`kohaku-ir run`"""

import math
import warnings
from pathlib import Path
from typing import Annotated

import attrs
import typer

from kohaku_ir.cli.console import print_json, print_report, print_table, progress_bar
from kohaku_ir.cli.options import Inputs, Json, Lowering, Model
from kohaku_ir.debug import LayerError, compare_layers
from kohaku_ir.dialects.choreo.memory import is_choreography
from kohaku_ir.module import Module
from kohaku_ir.runtime import summary
from kohaku_ir.runtime.executable import Arrays, check_inputs
from kohaku_ir.support.archives import json_and_npz, npy_bytes, npz_bytes
from kohaku_ir.support.errors import KohakuError, KohakuWarning
from kohaku_ir.support.files import reserve_outputs, write_files


def run(
    model: Model,
    inputs: Inputs,
    lowering: Lowering,
    random: Annotated[
        bool, typer.Option("--random", help="Use seeded random arrays for the inputs that are not given.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="An .npz, or an .npy for one output. [default: MODEL.outputs.npz]",
        ),
    ] = None,
    export: Annotated[
        Path | None,
        typer.Option(metavar="FILE.json", help="Also write the program for the hardware or `replay`."),
    ] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also run the reference, and print each layer's error.")
    ] = False,
    fusions: Annotated[
        bool, typer.Option("--fusions", help="Print each layer's fusions, with their schedules.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run a model or a .kexe file, write its outputs and print its cycles by layer.

    \b
    Examples:
      kohaku-ir run model.onnx --input x=image.npy
      kohaku-ir run model.kexe --input x=image.npy
      kohaku-ir run model.onnx --grad x --input x=image.npy --input d_logits=seed.npy -o out.npz
      kohaku-ir run model.onnx --shape x=1,3,224,224 --random --machine 2+2 --json
      kohaku-ir run model.onnx --input x=image.npy --compare
      kohaku-ir run model.onnx --random --fusions
    """
    saved = model.executable(lowering)
    module = saved.module if saved else model.read()
    # Everything that can be refused is, before the long part.
    arrays = check_inputs(module, inputs.read(module, fill=random))
    if compare and any(map(is_choreography, module.body)):
        raise KohakuError(f"{model.path} is lowered already; --compare needs the model that it was made from")
    output = output or Path(f"{model.path.stem}.outputs.npz")
    single = output.suffix.lower() == ".npy"
    if output.suffix.lower() != ".npz" and not (single and len(module.outputs) == 1):
        raise KohakuError(f"cannot write the outputs {list(module.outputs)} to {output}; name an .npz file")
    reserve_outputs(output, *(json_and_npz(export) if export else ()))

    executable = saved or lowering.compile(module)
    with progress_bar("running") as progress:
        result = executable.run(arrays, progress=progress)
    errors = _compared(module, arrays, lowering) if compare else None
    if export is not None:
        executable.export(export, arrays)
    write_files({output: npy_bytes(*result.values()) if single else npz_bytes(result)})

    timed = summary.has_cycles(result.report)
    if as_json:
        outputs = {name: {"shape": array.shape, "dtype": array.dtype.name} for name, array in result.items()}
        figures = summary.as_dict(result.report) if timed else {}
        figures |= {} if errors is None else {"errors": [_as_json(layer) for layer in errors]}
        print_json({"file": str(output), "outputs": outputs} | figures)
        return
    if timed:
        print_report(result.report, fusions=fusions)
    if errors is not None:
        _print_errors(errors)
    print(f"wrote {output}: {', '.join(f'{name} {kind}' for name, kind in module.outputs.items())}")


def _compared(module: Module, arrays: Arrays, lowering: Lowering) -> list[LayerError]:
    # The run before this one has given the same warnings.
    with (
        progress_bar("comparing") as progress,
        warnings.catch_warnings(action="ignore", category=KohakuWarning),
    ):
        return compare_layers(
            module,
            arrays,
            lowering.target,
            pipeline=lowering.passes(),
            progress=progress,
            **lowering.options(),
        )


def _as_json(layer: LayerError) -> dict[str, object]:
    """JSON has no infinity."""
    return {key: None if value == math.inf else value for key, value in attrs.asdict(layer).items()}


def _print_errors(errors: list[LayerError]) -> None:
    rows = [
        (
            e.name,
            f"{e.error:.2%}",
            f"{e.own_error:.2%}",
            f"{e.peak:.5g}",
            f"{e.saturated:,}",
            f"{e.flushed:,}",
        )
        for e in errors
    ]
    print()
    print_table(("layer", "error", "its own", "peak", "saturated", "flushed"), rows, "<>>>>>")
    if errors:
        print(f"\nthe most is lost in {max(errors, key=lambda layer: layer.own_error).name!r}")
