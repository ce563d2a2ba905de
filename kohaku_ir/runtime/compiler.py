"""Targets, and `compile`, which takes a module to one of them."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from kohaku_ir.ir.records import register
from kohaku_ir.machine import Machine, resolve_machine
from kohaku_ir.manager.context import CostModel
from kohaku_ir.manager.pipeline import Pipeline
from kohaku_ir.manager.registry import PassLike, with_options
from kohaku_ir.manager.running import Instrument
from kohaku_ir.module import Module
from kohaku_ir.runtime.executable import Executable
from kohaku_ir.runtime.host_state import with_state
from kohaku_ir.runtime.kexe import SUFFIX, Contents, read_kexe
from kohaku_ir.safety.verification import without_proofs
from kohaku_ir.support.errors import KohakuError, unknown
from kohaku_ir.support.garbage import with_rare_collections
from kohaku_ir.support.plugins import load_plugins


class Target:
    """A back end. A subclass is a frozen attrs class whose fields are the options of `compile`."""

    def pipeline(self) -> Pipeline:
        """The default passes."""
        raise NotImplementedError

    def hardware(self) -> Machine:
        """What the passes see as `ctx.machine`."""
        return resolve_machine("6+4")

    def cost_model(self) -> CostModel | None:
        """What times the trials of the schedule search. With None, the TPU's simulator does."""
        return None

    def rounding(self) -> str:
        """What the passes see as `ctx.precision`."""
        return "high"

    def needs_proofs(self) -> bool:
        """False if it can safely run a choreography that may hang or race."""
        return True

    def build(self, module: Module) -> Executable:
        raise NotImplementedError

    def restore(self, module: Module, code: Any) -> Executable:
        """A saved executable, from its module and what its `_code` gave. By default it is built anew."""
        return self.build(module)

    def _compile_together(
        self, modules: Sequence[Module], passes: Pipeline, instruments: Sequence[Instrument]
    ) -> list[Executable]:
        """For modules that run one at a time. The first is the one whose speed counts most."""
        return [build(lower(module, self, passes, instruments), self) for module in modules]

    def replay(self, path: Path, **options: Any) -> Any:
        """Run what `Executable.export` wrote. The result has a `report` and a list of `mismatches`."""
        raise KohakuError("this target exports no programs, so it cannot replay one")

    def disassemble(self, path: Path) -> Iterable[str]:
        """What `Executable.export` wrote, as lines of text."""
        raise KohakuError("this target exports no programs, so it cannot disassemble one")


TargetT = TypeVar("TargetT", bound=type[Target])

_TARGETS: dict[str, type[Target]] = {}


def register_target(name: str) -> Callable[[TargetT], TargetT]:
    def decorate(cls: TargetT) -> TargetT:
        register(_TARGETS, "target", name, cls)
        return cls

    return decorate


def make_target(name: str, **options: Any) -> Target:
    load_plugins()
    if not isinstance(name, str) or name not in _TARGETS:
        raise unknown("target", name, _TARGETS)
    target: Target = with_options(_TARGETS[name], f"target {name!r}", options)
    return target


def default_pipeline(target: str = "tpu") -> Pipeline:
    return make_target(target).pipeline()


@with_rare_collections()
def compile(
    module: Module,
    target: str = "tpu",
    *,
    pipeline: Iterable[PassLike] | None = None,
    instruments: Sequence[Instrument] = (),
    **options: Any,
) -> Executable:
    """Lower a copy of the module and make it ready to run.

    The options of "tpu" are `machine="6+4"`, `dram_latency=2`, `mover=True`, `strict=True` and
    `precision="high"`.
    """
    backend = make_target(target, **options)
    passes = backend.pipeline() if pipeline is None else Pipeline(pipeline)
    executable = build(lower(module, backend, passes, instruments), backend)
    executable._target = target, backend
    return executable


@with_rare_collections()
def compile_together(
    modules: Sequence[Module],
    target: str,
    pipeline: Iterable[PassLike] | None,
    instruments: Sequence[Instrument],
    options: Mapping[str, Any],
) -> list[Executable]:
    """Executables that share their states, all of which the last module must declare."""
    backend = make_target(target, **options)
    passes = backend.pipeline() if pipeline is None else Pipeline(pipeline)
    executables = backend._compile_together(modules, passes, instruments)
    for executable in executables:
        executable._target, executable._states = (target, backend), executables[-1]._states
    return executables


def lower(module: Module, backend: Target, passes: Pipeline, instruments: Sequence[Instrument]) -> Module:
    with _proving_for(backend):
        return passes.run(
            module,
            backend.hardware(),
            instruments=instruments,
            cost_model=backend.cost_model(),
            precision=backend.rounding(),
        )


def build(lowered: Module, backend: Target) -> Executable:
    with _proving_for(backend):
        return with_state(lowered, backend.build)


def _proving_for(backend: Target) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if backend.needs_proofs() else without_proofs()


def load_executable(path: str | os.PathLike[str]) -> Executable:
    """Read what `Executable.save` wrote. No pass runs, and no code from the file."""
    if not isinstance(path, str | os.PathLike):
        raise KohakuError(f"load_executable takes the path of a {SUFFIX} file, not {path!r:.80}")
    return read_kexe(Path(path), _restored)


def _restored(contents: Contents) -> Executable:
    target = make_target(contents.target, **contents.options)
    executable = with_state(contents.module, lambda module: target.restore(module, contents.code))
    executable._states._restore(contents.state)
    executable._target = contents.target, target
    return executable
