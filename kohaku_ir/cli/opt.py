"""`kohaku-ir opt`"""

import sys
from pathlib import Path
from typing import Annotated

import attrs
import typer

from kohaku_ir import debug
from kohaku_ir.cli.console import print_json, print_table
from kohaku_ir.cli.options import Inputs, Json, Lowering, Model
from kohaku_ir.debug.directives import Directive, machine_of, read_directives, setting
from kohaku_ir.debug.watching import ALL
from kohaku_ir.manager.pipeline import Pipeline
from kohaku_ir.manager.running import Instrument
from kohaku_ir.support.errors import unknown
from kohaku_ir.support.files import read_text, reserve_outputs
from kohaku_ir.support.overwriting import allow_rewriting


@attrs.frozen
class Printing:
    print_before: Annotated[
        list[str] | None, typer.Option(metavar="PASS", help="Print the module before a pass, or 'all'.")
    ] = None
    print_after: Annotated[
        list[str] | None, typer.Option(metavar="PASS", help="Print the module after a pass, or 'all'.")
    ] = None
    print_changed: Annotated[
        bool, typer.Option("--print-changed", help="Print the module after each pass that changes it.")
    ] = False
    diff: Annotated[bool, typer.Option("--diff", help="Print what each pass changes.")] = False

    def instrument(self, pipeline: Pipeline) -> Instrument:
        before, after = self.print_before or [], self.print_after or []
        for name in before + after:
            if name != ALL and name not in pipeline.names:
                raise unknown("pass in this pipeline:", name, {ALL, *pipeline.names})
        return debug.PrintIR(before=before, after=after, changed=self.print_changed, diff=self.diff)


def opt(
    model: Model,
    lowering: Lowering,
    printing: Printing,
    inputs: Inputs,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE.kir", help="Save the result; else print it."),
    ] = None,
    stats: Annotated[bool, typer.Option("--stats", help="Print each pass's time and op counts.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Run the module after each pass; stop if the numbers change.")
    ] = False,
    tolerance: Annotated[float, typer.Option(help="The relative change that --check allows.")] = 1e-4,
    machine_tolerance: Annotated[
        float, typer.Option(help="The same for the pass that brings in the machine's number formats.")
    ] = 0.1,
    expect: Annotated[bool, typer.Option("--expect", help="Test a .kir file against its comments.")] = False,
    update: Annotated[bool, typer.Option("--update", help="Rewrite its checks to match the output.")] = False,
    as_json: Json = False,
) -> None:
    """Run passes on a module and print the result.

    The passes are those of --pipeline, or of a .kir file's "// pipeline:" line, or else the target's.
    If one fails, MODEL.failure.kir is written to the current folder, and `opt` on it fails the same way.

    \b
    Examples:
      kohaku-ir opt model.onnx --stats -o lowered.kir
      kohaku-ir opt model.onnx --stop-after assign-layouts --diff
      kohaku-ir opt model.kir --load my_passes.py -p 'fixpoint(my-pass, simplify)' --check
      kohaku-ir opt tests/my_pass.kir --load my_passes.py --expect
    """
    if expect or update:
        allow_rewriting(model.path)
        debug.check_file(model.path, update=update)
        print_json({"passed": True}) if as_json else print(
            f"{model.path}: {'updated' if update else 'passed'}"
        )
        return
    reserve_outputs(output)
    module = model.read()
    directives = read_directives(read_text(model.path)) if model.path.suffix.lower() == ".kir" else []
    lowering = _with_directives(lowering, directives)
    instruments = [printing.instrument(lowering.passes())]
    if check:
        given = inputs.read(module)
        instruments.insert(
            0, debug.CheckNumbers(given, tolerance=tolerance, machine_tolerance=machine_tolerance)
        )
    if setting(directives, "reproduce") is None:
        flags = [word for path in model.load or () for word in ("--load", str(path))]
        flags += [word for limit in model.limit or () for word in ("--limit", limit)]
        flags += [word for option in lowering.option or () for word in ("--option", option)]
        if str(lowering.machine).lower().endswith(".toml"):
            flags += ["--machine", str(lowering.machine)]
        if lowering.target != "tpu":
            flags += ["--target", lowering.target]
        if check:
            flags += ["--check", f"--tolerance={tolerance:g}", f"--machine-tolerance={machine_tolerance:g}"]
            flags += [word for item in inputs.input or () for word in ("--input", item)]
        instruments.append(debug.Reproducer(f"{model.path.stem}.failure.kir", flags))
    statistics = debug.Statistics()
    module = lowering.lower(module, *instruments, statistics)

    if output is not None:
        module.save(output)
    if as_json:
        rows = [
            {"pass": each.name, "seconds": each.seconds, "changed": each.changed, "ops": dict(each.after)}
            for each in statistics.passes
        ]
        print_json({"passes": rows, "module": None if output else str(module)})
    elif output is None:
        sys.stdout.write(str(module))
    if stats:
        _print_statistics(statistics)


def _with_directives(lowering: Lowering, directives: list[Directive]) -> Lowering:
    """What the file says stands in for what the command line does not."""
    if lowering.pipeline is None:
        lowering = attrs.evolve(lowering, pipeline=setting(directives, "pipeline"))
    if lowering.target == "tpu" and lowering.precision is None:
        lowering = attrs.evolve(lowering, precision=setting(directives, "precision"))
    if lowering.target == "tpu" and (setting(directives, "machine") or setting(directives, "dram-latency")):
        latency = lowering.dram_latency
        latency = machine_of(directives, lowering.machine).dram_latency if latency is None else latency
        lowering = attrs.evolve(
            lowering, machine=lowering.machine or setting(directives, "machine"), dram_latency=latency
        )
    return lowering


def _print_statistics(statistics: debug.Statistics) -> None:
    rows = []
    for each in statistics.passes:
        largest = sorted(each.difference.items(), key=lambda item: -abs(item[1]))
        changes = [f"{change:+} {name}" for name, change in largest[:3]] + (
            ["..."] if len(largest) > 3 else []
        )
        summary = ", ".join(changes) or ("fields only" if each.changed else "")
        rows.append((each.name, f"{each.seconds * 1000:,.1f}", f"{each.after.total():,}", summary))
    print_table(("pass", "ms", "ops", "change"), rows, "<>><", sys.stderr)
