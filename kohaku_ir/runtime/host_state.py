"""Gives state to a target that runs tensor ops. A state becomes an input, and its next value an output."""

from collections.abc import Callable
from typing import Any

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.encodings import state_name
from kohaku_ir.dialects.tensor.state import Assign, State
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.module import Module
from kohaku_ir.runtime.arrays import Arrays
from kohaku_ir.runtime.executable import Executable, Progress, Result
from kohaku_ir.runtime.states import Parts, Value, host_states


def with_state(module: Module, build: Callable[[Module], Executable]) -> Executable:
    """What `build` makes of the module, with any state of the tensor dialect kept by the host."""
    if not any(isinstance(op, State) for op in module.body):
        return build(module)
    stateless = module.copy()
    rewriter, next_values = Rewriter(stateless), _output_names(module)
    for op in stateless.walk(Assign):
        rewriter.replace(op, tensor.Output(next_values[op.key], op.value))
    for state in stateless.walk(State):
        rewriter.replace(state, tensor.Input(state.key, type=state.type))
    return HostStateExecutable(module, build(stateless))


def _output_names(module: Module) -> dict[str, str]:
    """For each key that is assigned, a name that is longer than any output's."""
    prefix = "next" + " " * max(map(len, module.outputs), default=1)
    return {op.key: prefix + op.key for op in module.body if isinstance(op, Assign)}


class HostStateExecutable(Executable):
    def __init__(self, module: Module, inner: Executable) -> None:
        super().__init__(module)
        self._inner = inner

    def _code(self) -> Any:
        return self._inner._code()

    def _execute(self, inputs: Arrays, progress: Progress | None) -> Result:
        result = self._inner._execute(inputs | host_states(self.module, self._states), progress)
        names = _output_names(self.module)
        wholes: dict[str, Value] = {}
        parts: dict[str, Parts] = {}
        for state in (op.state for op in self.module.body if isinstance(op, Assign)):
            if state.part == "whole":
                wholes[state.key] = result[names[state.key]]
            else:
                parts.setdefault(state_name(state.key, state.part), {})[state.part] = result[names[state.key]]
        outputs = Result({name: result[name] for name in self.module.outputs}, result.report)
        self._states._commit({**wholes, **parts})
        return outputs
