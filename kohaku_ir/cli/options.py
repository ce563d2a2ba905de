"""Groups of options that commands share. A command takes a group by naming it as a parameter's type."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import attrs
import numpy as np
import typer

import kohaku_ir as kir
from kohaku_ir.debug.numbers import sample_inputs
from kohaku_ir.dialects import choreo
from kohaku_ir.runtime.compiler import Target, make_target
from kohaku_ir.runtime.kexe import SUFFIX
from kohaku_ir.support.archives import read_npy, read_npz
from kohaku_ir.support.errors import KohakuError, unknown
from kohaku_ir.support.plugins import load_file
from kohaku_ir.text.tokens import END, Tokens
from kohaku_ir.text.values import ValueReader

Json = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]
Load = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE.py", help="Run a Python file that registers passes, ops, machines or targets."
    ),
]


def spread_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command with each group parameter replaced by the group's fields, which is what typer reads."""
    parameters = inspect.signature(command).parameters.values()
    groups = {each.name: each.annotation for each in parameters if attrs.has(each.annotation)}
    spread = [
        inner.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for each in parameters
        for inner in (
            inspect.signature(each.annotation).parameters.values() if each.name in groups else [each]
        )
    ]

    @functools.wraps(command)
    def gathered(**values: Any) -> None:
        made = {
            name: cls(**{key: values.pop(key) for key in attrs.fields_dict(cls)})
            for name, cls in groups.items()
        }
        command(**made, **values)

    gathered.__signature__ = inspect.Signature(spread)  # type: ignore[attr-defined]
    gathered.__annotations__ = {each.name: each.annotation for each in spread}
    return gathered


def _pairs(items: Iterable[str] | None, flag: str, form: str) -> list[tuple[str, str]]:
    pairs = []
    for item in items or ():
        name, equals, value = item.partition("=")
        if not (name and equals):
            raise typer.BadParameter(f"write {flag} {form}, not {item!r}")
        pairs.append((name, value))
    return pairs


def _value(text: str, flag: str) -> Any:
    tokens = Tokens(text, flag)
    value = ValueReader({}, bare_strings=True).value(tokens)
    tokens.expect(END)
    return value


def with_effort(pipeline: kir.Pipeline, effort: int) -> kir.Pipeline:
    searching = "assign-layouts"
    if all(step.name != searching for step in pipeline):
        raise KohakuError(f"--effort is an option of the pass {searching!r}, which this pipeline lacks")
    steps: list[Any] = [*pipeline]
    return kir.Pipeline(attrs.evolve(s, effort=effort) if s.name == searching else s for s in steps)


@attrs.frozen
class Model:
    """Which module to work on."""

    path: Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx, .pt2 or .kir file.")]
    shape: Annotated[
        list[str] | None, typer.Option(metavar="NAME=1,3,224,224", help="Fix the shape of an input.")
    ] = None
    grad: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Add the output d_NAME, and an input d_<output> for each output."),
    ] = None
    load: Load = None
    limit: Annotated[
        list[str] | None, typer.Option(metavar="NAME=N", help="Raise a limit on the size of inputs.")
    ] = None

    def __attrs_post_init__(self) -> None:
        for name, value in _pairs(self.limit, "--limit", "NAME=N"):
            if name not in attrs.asdict(kir.limits):
                raise unknown("limit", name, attrs.asdict(kir.limits))
            if not value.isdecimal():
                raise typer.BadParameter(f"--limit {name} takes a whole number, not {value!r}")
            setattr(kir.limits, name, int(value))
        for path in self.load or ():
            load_file(path)

    def shapes(self) -> dict[str, tuple[int, ...]] | None:
        shapes = {}
        for name, sizes in _pairs(self.shape, "--shape", "NAME=1,3,224,224"):
            parts = [part for part in re.split(r"[,x\s]", sizes.strip("()[]")) if part]
            if not all(part.isdecimal() for part in parts):
                raise typer.BadParameter(f"write --shape {name}=1,3,224,224, not {sizes!r}")
            shapes[name] = tuple(map(int, parts))
        return shapes or None

    def read(self) -> kir.Module:
        module = kir.load(self.path, self.shapes())
        return kir.grad(module, wrt=self.grad) if self.grad else module

    @property
    def is_compiled(self) -> bool:
        return self.path.suffix.lower() == SUFFIX

    def executable(self, lowering: "Lowering") -> kir.Executable | None:
        """What a .kexe file holds, or None for any other file."""
        if not self.is_compiled:
            return None
        self.refuse_options(lowering)
        return kir.load_executable(self.path)

    def refuse_options(self, lowering: "Lowering") -> None:
        if self.shape or self.grad or lowering != Lowering():
            raise KohakuError(
                f"{self.path} is compiled already, so its shapes, gradients, target and passes are fixed; "
                "give those options to `kohaku-ir compile`"
            )


@attrs.frozen
class Lowering:
    """Which target to compile for, and through which passes."""

    target: Annotated[str, typer.Option(metavar="NAME", help="The back end.")] = "tpu"
    machine: Annotated[
        str | None, typer.Option(metavar="NAME", help="6+4 (the default), 2+2 or a .toml file.")
    ] = None
    dram_latency: Annotated[int | None, typer.Option(metavar="CYCLES", help="2 by default.")] = None
    precision: Annotated[
        str | None, typer.Option(metavar="NAME", help="high (the default), or fast for fewer cycles.")
    ] = None
    effort: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="More compile time for fewer cycles; 2 by default.")
    ] = None
    option: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="An option of the target, as mover=false.")
    ] = None
    pipeline: Annotated[
        str | None,
        typer.Option("--pipeline", "-p", metavar="PASSES", help="Passes in place of the target's own."),
    ] = None
    insert_after: Annotated[
        list[str] | None, typer.Option(metavar="PASS=PASSES", help="Add passes after one of the pipeline.")
    ] = None
    without: Annotated[list[str] | None, typer.Option(metavar="PASS", help="Leave a pass out.")] = None
    stop_after: Annotated[str | None, typer.Option(metavar="PASS", help="End the pipeline there.")] = None

    @property
    def edits_pipeline(self) -> bool:
        edits = self.insert_after or self.without or self.stop_after
        return self.pipeline is not None or self.effort is not None or bool(edits)

    def options(self) -> dict[str, Any]:
        given = {"machine": self.machine, "dram_latency": self.dram_latency, "precision": self.precision}
        options = {name: value for name, value in given.items() if value is not None}
        pairs = _pairs(self.option, "--option", "NAME=VALUE")
        return options | {name.replace("-", "_"): _value(text, "--option") for name, text in pairs}

    def backend(self) -> Target:
        return make_target(self.target, **self.options())

    def passes(self) -> kir.Pipeline:
        pipeline = self.backend().pipeline() if self.pipeline is None else kir.Pipeline(self.pipeline)
        for name, steps in _pairs(self.insert_after, "--insert-after", "PASS=PASSES"):
            pipeline = pipeline.insert_after(name, steps)
        pipeline = pipeline.without(*self.without or ())
        pipeline = pipeline if self.effort is None else with_effort(pipeline, self.effort)
        return pipeline if self.stop_after is None else pipeline.until(self.stop_after)

    def lower(self, module: kir.Module, *instruments: kir.Instrument) -> kir.Module:
        backend = self.backend()
        return self.passes().run(
            module, backend.hardware(), instruments=instruments, precision=backend.rounding()
        )

    def estimate(self, lowered: kir.Module, *, trace: bool = False) -> Any:
        """Its report, if it is a choreography with every tensor placed and the target counts cycles."""
        tensors = [tensor for tensor in lowered.walk(choreo.Tensor) if not tensor.is_index]
        if not tensors or any(tensor.address is None for tensor in tensors):
            return None
        executable = self.backend().build(lowered)
        return executable.estimate(trace=trace) if executable.counts_cycles else None

    def compile(self, module: kir.Module, *instruments: kir.Instrument) -> kir.Executable:
        return kir.compile(
            module, self.target, pipeline=self.passes(), instruments=instruments, **self.options()
        )


@attrs.frozen
class Inputs:
    """Which arrays to run on."""

    input: Annotated[
        list[str] | None,
        typer.Option(
            "--input", "-i", metavar="NAME=FILE.npy", help="An input; or FILE.npz, with several by name."
        ),
    ] = None

    def read(self, module: kir.Module, *, fill: bool = False) -> dict[str, np.ndarray]:
        """The given arrays. With `fill`, seeded random ones stand in for the others."""
        declared = module.inputs
        arrays: dict[str, np.ndarray] = {}
        for item in self.input or ():
            # Names and paths may both hold "=".
            name = next(
                (name for name in sorted(declared, key=len)[::-1] if item.startswith(f"{name}=")), None
            )
            if name is None and "=" in item and not Path(item).exists():
                raise unknown("input", item.partition("=")[0], declared)
            path = Path(item if name is None else item.removeprefix(f"{name}=")).expanduser()
            if name is None and path.suffix.lower() == ".npz":
                found = read_npz(path)
            elif name is not None or len(declared) == 1:
                found = {next(iter(declared)) if name is None else name: read_npy(path)}
            else:
                raise KohakuError(
                    f"say which input {item} is, as --input NAME={item}; there are {list(declared)}"
                )
            for name in found:
                if name in arrays:
                    raise KohakuError(f"the input {name!r} is given twice")
            arrays |= found
        return sample_inputs(module) | arrays if fill else arrays
