"""The schedule of a gate that clusters run."""

from typing import ClassVar

import numpy as np

from kohaku_ir.dialects import plan
from kohaku_ir.dialects.gating import Gate
from kohaku_ir.dialects.plan.fusions import Kind
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.records import record
from kohaku_ir.passes.lowering.selector.entries import is_source, is_target
from kohaku_ir.support.errors import KohakuError

MOST_ENTRIES = 128


@record
class SelectorSchedule(plan.Schedule):
    """The clusters run a `tensor.gate`, by GEMMs that only move elements."""

    kind: ClassVar[Kind] = "copy"

    entries: int
    """The most that one DRAIN writes."""

    def check(self, fusion: plan.Fusion) -> None:
        gate = gate_of(fusion)
        if gate is None:
            raise KohakuError(
                "clusters run only a lone tensor.gate, whose factor has at most 6 significant bits"
            )
        if not 1 <= self.entries <= MOST_ENTRIES:
            raise KohakuError(f"entries={self.entries} must be from 1 to the limit of {MOST_ENTRIES}")
        if fusion.is_planned:
            layout = fusion.tensor_type.layout
            assert layout is not None
            if not is_target(layout, fusion.shape):
                raise KohakuError(
                    f"clusters write whole entries, which the layout {layout.key} does not have"
                )
            for argument in fusion.arguments:
                read = argument.tensor_type.layout
                if read is None or not can_read(gate, argument, read):
                    raise KohakuError(
                        f"clusters need {argument.type} as a shuffled result, with any signs that they use"
                    )


def gate_of(fusion: plan.Fusion) -> Gate | None:
    """The gate that is all of the fusion, if a selector can hold its factor."""
    gate = fusion.root
    if not isinstance(gate, Gate) or len(fusion.ops) > 1 or len(fusion.shape) != 4:
        return None
    return gate if is_selector_factor(gate.factor) else None


def is_selector_factor(factor: float) -> bool:
    return 2.0**-14 <= factor <= 1 and float(np.frexp(factor)[0] * 64).is_integer()


def can_read(gate: Gate, argument: plan.Argument, layout: Layout) -> bool:
    return is_source(layout, argument.shape) and (layout.has_signs or argument is not gate.sign)
