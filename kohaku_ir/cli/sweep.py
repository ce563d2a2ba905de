"""`kohaku-ir sweep`"""

import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer

import kohaku_ir as kir
from kohaku_ir.cli.console import progress_bar
from kohaku_ir.cli.options import Json, Model, with_effort
from kohaku_ir.support.files import reserve_outputs, write_files
from kohaku_ir.support.overwriting import SharedOutputError
from kohaku_ir.sweeps.results import output_path, rendered


def sweep(
    model: Model,
    machine: Annotated[
        list[str] | None, typer.Option(metavar="NAME,FILE.toml", help="Machines. [default: 6+4]")
    ] = None,
    dram_latency: Annotated[
        list[str] | None, typer.Option(metavar="2,32", help="Latencies, in place of each machine's own.")
    ] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=1,2,4", help="Values for a key of a machine's file; give it once for each."
        ),
    ] = None,
    rank: Annotated[
        bool,
        typer.Option(
            "--rank",
            help="Change one key at a time, and list the best change first. Alone, it tries them all.",
        ),
    ] = False,
    batch: Annotated[
        list[str] | None, typer.Option(metavar="1,2,4", help="Sizes for the first axis of the inputs.")
    ] = None,
    pipeline: Annotated[
        list[str] | None,
        typer.Option(
            "--pipeline",
            "-p",
            metavar="LABEL=PASSES",
            help="A pipeline, or `default`; give it once for each.",
        ),
    ] = None,
    without: Annotated[
        list[str] | None, typer.Option(metavar="PASS", help="Also try the default pipeline without a pass.")
    ] = None,
    effort: Annotated[
        list[str] | None, typer.Option(metavar="0,2", help="Efforts of the search for schedules.")
    ] = None,
    output: Annotated[
        list[Path] | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="A .csv or .json table, or an .svg, .png or .pdf plot. [default: MODEL.sweep.csv and .svg]",
        ),
    ] = None,
    journal: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Where finished points are kept. [default: MODEL.sweep.journal]"),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Local processes. [default: one for each core]")
    ] = None,
    dask: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on the cluster of this Dask scheduler.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Estimate cycles over machines, their keys, batch sizes and pipelines, into a table and a plot.

    Run it again after an interruption, and it goes on where it stopped. If a point fails, the others are
    still written, and the exit code is 1.

    \b
    Examples:
      kohaku-ir sweep model.onnx --machine 2+2,6+4,wide.toml --batch 1,4
      kohaku-ir sweep model.onnx --vary reads_in_flight=1,2,4 --vary core_burst_words=1,8
      kohaku-ir sweep model.onnx --rank
      kohaku-ir sweep model.onnx --dram-latency 2,32 --without fuse-elementwise -o cycles.png
      kohaku-ir sweep model.onnx --effort 0,2,4 --dask tcp://scheduler:8786
    """
    stem = f"{model.path.stem}.sweep"
    paths = [output_path(path) for path in output or (f"{stem}.csv", f"{stem}.svg")]
    journal = journal or Path(f"{stem}.journal")
    try:
        reserve_outputs(*paths, journal)
    except SharedOutputError as error:
        raise typer.BadParameter(str(error)) from None
    machines = [part for item in machine or () for part in ([item] if Path(item).is_file() else _parts(item))]
    with progress_bar("sweeping") as progress:
        results = kir.sweep(
            model.path,
            machines=machines or "6+4",
            dram_latencies=_numbers(dram_latency, "--dram-latency"),
            batches=_numbers(batch, "--batch"),
            pipelines=_pipelines(pipeline or [], without or [], _numbers(effort, "--effort")),
            shapes=model.shapes(),
            grad=model.grad or (),
            executor=dask,
            workers=workers,
            journal=journal,
            progress=progress,
            vary=_axes(vary or []),
            rank=rank,
        )
    write_files({path: rendered(results, path.suffix.lower()) for path in paths})
    if as_json:
        print(rendered(results, ".json").decode(), end="")
    else:
        print(results, *(f"wrote {path}" for path in paths), sep="\n")
    if results.failures:
        raise kir.KohakuError(f"{len(results.failures)} of {len(results)} points failed")


def _parts(item: str) -> list[str]:
    return [part.strip() for part in item.split(",") if part.strip()]


def _numbers(items: list[str] | None, flag: str) -> list[int] | None:
    parts = [part for item in items or () for part in _parts(item)]
    if not all(part.isdecimal() for part in parts):
        raise typer.BadParameter(f"{flag} takes whole numbers with commas between, not {','.join(parts)!r}")
    return [*map(int, parts)] or None


def _axes(items: list[str]) -> dict[str, list[Any]]:
    """Values are written as in a machine's file."""
    axes: dict[str, list[Any]] = {}
    for item in items:
        key, _, text = item.partition("=")
        try:
            (values,) = tomllib.loads(f"values = [{text}]").values()
        except (ValueError, RecursionError):
            values = []
        if not values:
            raise typer.BadParameter(f"--vary takes a key and its values, as in rows=3,6, not {item!r:.80}")
        axes.setdefault(key.strip().replace("-", "_"), []).extend(values)
    return axes


def _pipelines(given: list[str], without: list[str], efforts: list[int] | None) -> dict[str, kir.Pipeline]:
    default = kir.default_pipeline()
    found = {} if given else {"default": default}
    for number, item in enumerate(given, 1):
        label, equals, text = item.partition("=")
        if not equals or "{" in label:
            label, text = item if item == "default" else str(number), item
        if label in found:
            raise typer.BadParameter(f"two pipelines have the label {label!r}")
        found[label] = default if text == "default" else kir.Pipeline(text)
    found |= {f"without {name}": default.without(name) for name in without}
    if efforts is None:
        return found
    return {
        (f"{label}, " if len(found) > 1 else "") + f"effort {effort}": with_effort(each, effort)
        for label, each in found.items()
        for effort in efforts
    }
