"""The bytes with which a run starts, and the states that it leaves."""

from collections.abc import Iterator, Mapping

import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.memory import Assign, State
from kohaku_ir.ir.diagnostics import warn_caller
from kohaku_ir.machine import WORD_BYTES
from kohaku_ir.module import Module
from kohaku_ir.runtime import packing
from kohaku_ir.runtime.arguments import Values
from kohaku_ir.runtime.states import Image, Parts, States, Value, machine_states


class Images:
    """A constant is packed once, and so is each value of a state that the host keeps."""

    def __init__(self, module: Module) -> None:
        tensors = [op for op in module.body if isinstance(op, choreo.Tensor) and op.words]
        self.constants = [tensor for tensor in tensors if tensor.role == "constant"]
        self.states = {tensor: name for tensor, name in machine_states(module).items() if tensor.words}
        self._inputs = [tensor for tensor in tensors if tensor.role == "input"]
        self._assigned = [op for op in module.body if isinstance(op, Assign)]
        self._packed: dict[choreo.Tensor, tuple[np.ndarray, bytes]] = {}
        self._constant_losses: list[str] | None = None

    def constant(self, tensor: choreo.Tensor) -> bytes:
        return self._remembered(tensor, {})

    def variables(
        self, values: Values, scale: float, states: States
    ) -> Iterator[tuple[choreo.Tensor, bytes]]:
        """The inputs and the states."""
        for tensor in self._inputs:
            if isinstance(tensor.source, State):
                yield tensor, self._remembered(tensor, values)
            else:
                yield tensor, _whole_words(tensor, packing.pack(tensor, values, scale))
        for tensor, name in self.states.items():
            yield tensor, _whole_words(tensor, states._bytes(name, tensor.part, tensor.layout))

    def pack(self, values: Values, scale: float, states: States) -> Iterator[tuple[choreo.Tensor, bytes]]:
        yield from ((tensor, self.constant(tensor)) for tensor in self.constants)
        yield from self.variables(values, scale, states)

    def next_states(self, values: Values, written: Mapping[choreo.Tensor, bytes]) -> dict[str, Value]:
        parts: dict[str, Parts] = {}
        for tensor, name in self.states.items():
            parts.setdefault(name, {})[tensor.part] = Image(written[tensor], tensor.layout, tensor.shape)
        return {**parts, **{op.key: np.array(values[op.value]) for op in self._assigned}}

    def warn_of_losses(self, values: Values, scale: float) -> None:
        def losses(tensors: list[choreo.Tensor]) -> list[str]:
            return [loss for each in tensors if (loss := packing.loss(each, values, scale))]

        if self._constant_losses is None:
            plain = [tensor for tensor in self.states if tensor.encoding == "plain"]
            self._constant_losses = losses([*self.constants, *plain])
        given = [tensor for tensor in self._inputs if not isinstance(tensor.source, State)]
        if found := list(dict.fromkeys(losses(given) + self._constant_losses)):
            more = f", and so in {len(found) - 1} other arrays" if len(found) > 1 else ""
            message = f"values too small for FP16 were lost in packing: {found[0]}{more}; scale them up"
            warn_caller(message)

    def _remembered(self, tensor: choreo.Tensor, values: Values) -> bytes:
        array = packing.contents(tensor, values)
        if tensor not in self._packed or (tensor.source is not None and self._packed[tensor][0] is not array):
            self._packed[tensor] = array, _whole_words(tensor, packing.pack(tensor, values))
        return self._packed[tensor][1]


def _whole_words(tensor: choreo.Tensor, raw: bytes) -> bytes:
    # The rest of its last word may be copied to an output, so it must not be left to chance.
    return raw.ljust(tensor.words * WORD_BYTES, b"\0")
