"""The builder that ONNX's converters are given, and the values that pass between nodes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from kohaku_ir.dialects import tensor
from kohaku_ir.frontends.builder.core import Operand, dtype_name
from kohaku_ir.frontends.importing import ImportBuilder
from kohaku_ir.ir.op import Op
from kohaku_ir.support.limits import limits


@attrs.frozen
class TensorSequence:
    """ONNX's sequence. Its length is known when compiling, so it never enters the module."""

    items: tuple[Op, ...]


class Typed(NamedTuple):
    """An op or a sequence, with its ONNX element type if the IR holds that in a wider one."""

    value: Any
    narrow: int | None = None


class Subgraph(NamedTuple):
    """What a converter gets for an attribute that is a graph."""

    run: Callable[[Sequence[Typed]], list[Typed]]
    """Adds the graph's ops for these inputs, and gives its outputs."""
    output_count: int


class OnnxBuilder(ImportBuilder):
    opset = 0
    """The version under which the node being converted has its meaning."""
    output_count = 0
    """How many outputs that node lists."""
    narrow_types: Sequence[int | None] = ()
    """For each of its inputs, the element type if it is a narrow one."""

    def __init__(self) -> None:
        super().__init__()
        self.floats: dict[Op, Op] = {}
        """Integers that the model also has as whole floats, which the machine can compute with."""
        self.rescalings: dict[Op, Callable[[Op], Op]] = {}
        """For an integer contraction, how to make its product with a scale without the large sums."""
        self.given: dict[Op, np.ndarray] = {}
        """Inputs whose values `known` may take."""
        self.taken: dict[str, np.ndarray] = {}
        """Those that it took. The module is right only for these values."""

    def emit(self, op: Op) -> Op:
        limits.require("ops", len(self._ops), "the model, with its loops unrolled,")
        return super().emit(op)

    def typed(self, inputs: Sequence[Any], first: int = 0) -> list[Typed]:
        """The node's inputs from that position on, with their types."""
        return list(map(Typed, inputs, self.narrow_types[first:]))

    def integers(self, floats: Op, span: range) -> Op:
        """Whole floats within the span as int32. A cast back to float gives the floats themselves."""
        # The clamp changes nothing, but tells the passes how large the integers can be.
        integers = self.clamp(self.cast(floats, "int32"), span[0], span[-1])
        self.floats[integers] = floats
        return integers

    def cast(self, x: Operand, dtype: Any) -> Op:
        if isinstance(x, Op) and x in self.floats and dtype_name(dtype) == "float32":
            return self.floats[x]
        return super().cast(x, dtype)

    def known(self, value: Operand, what: str) -> np.ndarray:
        worked_out = self._from_given(value) if self.given and isinstance(value, Op) else None
        return super().known(value, what) if worked_out is None else worked_out

    def _from_given(self, value: Op) -> np.ndarray | None:
        needed, waiting = {value}, [value]
        while waiting:
            sources = [used for used in waiting.pop().operands if used not in needed]
            needed.update(sources)
            waiting += sources
        inputs = [op for op in self._ops if op in needed and isinstance(op, tensor.Input)]
        if not inputs or not all(op in self.given for op in inputs):
            return None
        self.taken |= {op.key: self.given[op] for op in inputs}
        arrays = dict(self.given)
        for op in self._ops:
            if op in needed and isinstance(op, tensor.TensorOp):
                arrays[op] = op.compute(*(arrays[used] for used in op.operands)).astype(tensor.dtype_of(op))
        return arrays[value]
