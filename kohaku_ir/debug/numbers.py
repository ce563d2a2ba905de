"""Finds the first pass that changes what a module computes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kohaku_ir.dialects.choreo.memory import is_choreography
from kohaku_ir.machine import Machine
from kohaku_ir.manager.registry import Pass
from kohaku_ir.manager.running import Instrument, PassError
from kohaku_ir.module import Module
from kohaku_ir.runtime.compiler import compile
from kohaku_ir.support.errors import KohakuError, unknown


class NumbersChanged(PassError):
    """A pass changed the outputs of the module."""


def sample_inputs(module: Module, seed: int = 0) -> dict[str, np.ndarray]:
    """Standard normal values for float inputs, and 0 or 1 for the others."""
    rng = np.random.default_rng(seed)
    return {
        name: np.asarray(
            rng.standard_normal(kind.shape) if kind.dtype == "float32" else rng.integers(0, 2, kind.shape),
            kind.dtype,
        )
        for name, kind in module.inputs.items()
    }


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The L2 distance over the L2 norm of `expected`. Infinities and NaNs must match exactly."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    finite = np.isfinite(expected)
    if actual.shape != expected.shape or not np.array_equal(
        actual[~finite], expected[~finite], equal_nan=True
    ):
        return np.inf
    distance, norm = np.linalg.norm(actual[finite] - expected[finite]), np.linalg.norm(expected[finite])
    return 0.0 if distance == 0 else float(distance / norm) if norm and np.isfinite(distance) else np.inf


class CheckNumbers(Instrument):
    """Runs the module after each pass that edits it, and compares the outputs with those before the pass.

    Tensor ops run on the reference target and choreography on the simulator. The one pass that goes
    from the first to the second also changes the number format, so it gets `machine_tolerance`.
    Inputs that are not given are seeded random arrays.
    """

    def __init__(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        tolerance: float = 1e-4,
        machine_tolerance: float = 0.1,
    ) -> None:
        self._given = dict(inputs or {})
        self._tolerance, self._machine_tolerance = tolerance, machine_tolerance

    def start(self, module: Module, machine: Machine) -> None:
        for name in self._given:
            if name not in module.inputs:
                raise unknown("input", name, module.inputs)
        self._machine = machine
        self._inputs = sample_inputs(module) | self._given
        self._run(module)

    def after(self, step: Pass, module: Module) -> None:
        if module.version == self._version:
            return
        expected, was_on_machine = self._outputs, self._on_machine
        try:
            self._run(module)
        except KohakuError as error:
            raise NumbersChanged(f"the module no longer runs after pass {step.name!r}: {error}") from error
        option = "tolerance" if was_on_machine == self._on_machine else "machine_tolerance"
        allowed = self._tolerance if option == "tolerance" else self._machine_tolerance
        for name, before in expected.items():
            if name not in self._outputs:
                raise NumbersChanged(f"pass {step.name!r} removed the output {name!r}")
            moved = relative_error(self._outputs[name], before)
            if moved > allowed:
                raise NumbersChanged(
                    f"pass {step.name!r} changed the numbers: output {name!r} moved by {moved:.3g} "
                    f"(relative L2), and the {option.replace('_', ' ')} is {allowed:g}"
                )

    def _run(self, module: Module) -> None:
        self._version = module.version
        self._on_machine = any(map(is_choreography, module.body))
        if self._on_machine:
            executable = compile(
                module, "tpu", machine=self._machine, dram_latency=self._machine.dram_latency
            )
        else:
            executable = compile(module, "reference", pipeline=())
        inputs = {name: self._inputs[name] for name in module.inputs if name in self._inputs}
        self._outputs = dict(executable.run(inputs))
