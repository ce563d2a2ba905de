"""`kohaku-ir replay`"""

from pathlib import Path
from typing import Annotated

import typer

from kohaku_ir.cli.console import print_json, progress_bar
from kohaku_ir.cli.options import Json
from kohaku_ir.debug import ExpectationError
from kohaku_ir.runtime.compiler import make_target


def replay(
    case: Annotated[Path, typer.Argument(metavar="CASE.json", help="With CASE.npz beside it.")],
    disassemble: Annotated[
        bool, typer.Option("--disassemble", "-d", help="Print its instructions; do not run it.")
    ] = False,
    dram_latency: Annotated[
        int | None, typer.Option(metavar="CYCLES", help="By default the case's own.")
    ] = None,
    strict: Annotated[
        bool | None,
        typer.Option("--strict/--no-strict", help="Refuse hazards; by default, unless tagged quirk."),
    ] = None,
    target: Annotated[str, typer.Option(metavar="NAME", help="The back end that exported it.")] = "tpu",
    as_json: Json = False,
) -> None:
    """Run or disassemble an exported program.

    The program runs on a fresh simulator, and memory is compared with what the files expect.

    \b
    Examples:
      kohaku-ir run model.onnx --random --export case.json
      kohaku-ir replay case.json --dram-latency 32
      kohaku-ir replay case.json --disassemble
    """
    backend = make_target(target)
    if disassemble and as_json:
        print_json(list(backend.disassemble(case)))
    elif disassemble:
        for line in backend.disassemble(case):
            print(line)
    else:
        with progress_bar("replaying") as progress:
            outcome = backend.replay(case, dram_latency=dram_latency, strict=strict, progress=progress)
        report, mismatches = outcome.report, [str(mismatch) for mismatch in outcome.mismatches]
        if as_json:
            figures = {name: getattr(report, name) for name in ("total_cycles", "rounds", "host_waits")}
            print_json(figures | {"mismatches": mismatches, "faults": list(map(str, report.faults))})
        else:
            verdict = "" if mismatches else "; memory holds the expected bytes"
            print(
                f"{report.total_cycles:,} cycles, {report.rounds:,} rounds{verdict}", *report.faults, sep="\n"
            )
        if mismatches:
            raise ExpectationError(f"{case}: {'; '.join(mismatches[:5])}")
