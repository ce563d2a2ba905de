"""The bytes with which a run starts: its inputs, its constants and its states."""

import warnings
from collections.abc import Iterator, Mapping

from kohaku_ir.dialects import choreo
from kohaku_ir.machine import WORD_BYTES
from kohaku_ir.module import Module
from kohaku_ir.runtime import packing
from kohaku_ir.runtime.arguments import Values
from kohaku_ir.support.errors import KohakuWarning

States = list[bytes]
"""The contents of a module's states, in its order. It is empty until a run has ended."""


class Images:
    """Constants are packed once."""

    def __init__(self, module: Module) -> None:
        self._tensors = [
            op for op in module.body if isinstance(op, choreo.Tensor) and op.role != "activation" and op.words
        ]
        self.states = [tensor for tensor in self._tensors if tensor.role == "state"]
        self._constants: dict[choreo.Tensor, bytes] = {}
        self._constant_losses: list[str] | None = None

    def pack(self, values: Values, scale: float, states: States) -> Iterator[tuple[choreo.Tensor, bytes]]:
        kept: Mapping[choreo.Tensor, bytes] = dict(zip(self.states, states, strict=False))
        for tensor in self._tensors:
            if tensor.role == "constant" and tensor not in self._constants:
                self._constants[tensor] = packing.pack(tensor, values)
            raw = kept.get(tensor) or self._constants.get(tensor) or packing.pack(tensor, values, scale)
            # The rest of its last word may be copied to an output, so it must not be left to chance.
            yield tensor, raw.ljust(tensor.words * WORD_BYTES, b"\0")

    def warn_of_losses(self, values: Values, scale: float) -> None:
        def losses(*roles: str) -> list[str]:
            found = (packing.loss(each, values, scale) for each in self._tensors if each.role in roles)
            return [loss for loss in found if loss]

        if self._constant_losses is None:
            self._constant_losses = losses("constant", "state")
        if found := list(dict.fromkeys(losses("input") + self._constant_losses)):
            more = f", and so in {len(found) - 1} other arrays" if len(found) > 1 else ""
            message = f"values too small for FP16 were lost in packing: {found[0]}{more}; scale them up"
            warnings.warn(message, KohakuWarning, stacklevel=5)
