"""What compiling gives, and what running it gives."""

import abc
import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from kohaku_ir.ir.records import fields_of
from kohaku_ir.module import Module
from kohaku_ir.runtime import summary
from kohaku_ir.runtime.arrays import Arrays, as_array
from kohaku_ir.runtime.kexe import Contents, kexe_path, write_kexe
from kohaku_ir.runtime.states import States
from kohaku_ir.support.errors import KohakuError, UnknownKeyError, unknown

Progress = Callable[[int, int], None]


class Result(Mapping[str, np.ndarray]):
    """The outputs by name. `report` is the target's account of the run, if it gives one."""

    def __init__(self, outputs: Arrays, report: Any = None) -> None:
        self._outputs = outputs
        self.report = report

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._outputs:
            raise UnknownKeyError(str(unknown("output", name, self._outputs)))
        return self._outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __repr__(self) -> str:
        return f"<Result {', '.join(f'{name!r}: {array.shape}' for name, array in self.items())}>"

    def _repr_html_(self) -> str | None:
        """For Jupyter: the outputs, and the cycles by layer if the target counts them."""
        return summary.as_html(self.report, caption=repr(self)) if summary.has_cycles(self.report) else None


class Executable(abc.ABC):
    """A lowered module that is ready to run.

    Several threads may run it at once. If it has state, their runs take turns.
    """

    _target: tuple[str, Any] | None = None
    """The name of the target that made it, and that target with its options."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._states = States(module)

    @functools.cached_property
    def state(self) -> States:
        """The states by name: `exe.state["total"]` gives a copy of one, and an assignment sets it."""
        return self._states

    def run(self, inputs: Mapping[str, Any] | None = None, *, progress: Progress | None = None) -> Result:
        """Run on arrays given by name. `progress(done, total)` is called now and then."""
        arrays = self._checked(inputs)
        with self._states._lock if self._states else contextlib.nullcontext():
            return self._execute(arrays, progress)

    def reset(self) -> None:
        """Give every state the value that the module declares for it."""
        self._states._reset()

    @property
    def counts_cycles(self) -> bool:
        return type(self).estimate is not Executable.estimate

    def estimate(self, *, trace: bool = False) -> Any:
        """The report of a run, without data or arithmetic. `trace` fills `report.simulation.timeline`."""
        raise KohakuError('this target has no cost model; compile with target="tpu"')

    def export(self, path: str | os.PathLike[str], inputs: Mapping[str, Any] | None = None) -> None:
        """Run, and write the files that reproduce the run on the hardware. The state stays as it was."""
        raise KohakuError('this target has no program to export; compile with target="tpu"')

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one `.kexe` file, constants and state included, which `kir.load_executable` reads."""
        path = kexe_path(path)
        if self._target is None:
            raise KohakuError("only an executable from kir.compile or kir.load_executable can be saved")
        name, target = self._target
        options = {option: getattr(target, option) for option in fields_of(type(target))}
        if options.get("machine"):
            options["machine"] = target.hardware()
        write_kexe(path, Contents(name, options, self.module, self._code(), self._states._saved()))

    def _code(self) -> Any:
        """What `save` keeps beside the module for `Target.restore`, as a value that JSON can hold."""
        return None

    @abc.abstractmethod
    def _execute(self, inputs: Arrays, progress: Progress | None) -> Result:
        """Run on inputs that have the declared shapes and dtypes. They must not be modified."""

    def _run_in_turn(self, each: Iterable[Mapping[str, Any]]) -> Result:
        """The outputs of the last of several runs. A target that counts cycles reports those of all."""
        return [self.run(inputs) for inputs in each][-1]

    def _checked(self, inputs: Mapping[str, Any] | None) -> Arrays:
        return check_inputs(self.module, inputs)


def check_inputs(module: Module, inputs: Mapping[str, Any] | None) -> Arrays:
    """The inputs as arrays of the shapes and dtypes that the module declares."""
    declared = module.inputs
    inputs = {} if inputs is None else inputs
    if not isinstance(inputs, Mapping):
        raise KohakuError(f"give the inputs as a mapping from the names {list(declared)} to arrays")
    for name in inputs:
        if name not in declared:
            raise unknown("input", name, declared)
    missing = [f"{name!r} ({declared[name]})" for name in declared if name not in inputs]
    if missing:
        raise KohakuError(f"no array was given for the input {', '.join(missing)}")
    return {name: as_array(f"input {name!r}", inputs[name], expected) for name, expected in declared.items()}
