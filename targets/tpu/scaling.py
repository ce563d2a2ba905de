"""Chooses the power of two that keeps a gradient within FP16, from what a run reports."""

import functools
import math
from collections.abc import Container, Iterable

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.sections import Invocation
from kohaku_ir.ir.diagnostics import warn_caller
from kohaku_ir.runtime.packing import is_seed
from kohaku_ir.targets.tpu.report import Layer, RunReport

MOST_RERUNS = 4
_STEP = 256.0
_ROOMY_PEAK = 8192.0
_NAMED = 3


def scaled_calls(calls: Iterable[Invocation]) -> list[bool]:
    """For each call, whether it reads anything that follows from a gradient input."""
    directions = functools.cache(choreo.Section.directions)
    scaled: set[choreo.Tensor] = set()
    flags = []
    for call in calls:
        uses = [(t, *way) for (t, _), way in zip(call.bindings, directions(call.section), strict=True)]
        flags.append(any(reads and (tensor in scaled or is_seed(tensor)) for tensor, reads, _ in uses))
        if flags[-1]:
            scaled.update(tensor for tensor, _, writes in uses if writes)
    return flags


def better_scale(report: RunReport, seed_peak: float, ceiling: float) -> float | None:
    """Another scale to run at, below the `ceiling` at which a run saturated; None if this one will do."""
    layers = [layer for layer in report.calls if layer.scaled]
    if any(layer.saturated for layer in layers):
        return report.scale / _STEP
    if not seed_peak or not any(layer.loses_small_values for layer in layers):
        return None
    peak = max(seed_peak * report.scale, *(layer.peak for layer in layers))
    scale = min(report.scale * 2.0 ** math.floor(math.log2(_ROOMY_PEAK * 4 / peak)), ceiling / 2)
    return scale if scale >= 4 * report.scale else None


def warn_of_losses(report: RunReport, known_to_flush: Container[str]) -> None:
    def warn(layers: list[Layer], counts: list[int], what: str) -> None:
        if layers:
            named = ", ".join(
                f"{n:,} in {layer.name or 'an unnamed op'!r}"
                for layer, n in zip(layers[:_NAMED], counts, strict=False)
            )
            more = f" and more in {len(layers) - _NAMED} other layers" if len(layers) > _NAMED else ""
            warn_caller(f"{what}: {named}{more}")

    saturated = [layer for layer in report.layers if layer.saturated]
    flushed = [
        layer for layer in report.layers if layer.loses_small_values and layer.name not in known_to_flush
    ]
    warn(saturated, [layer.saturated for layer in saturated], "results saturated at FP16's 65504")
    warn(flushed, [layer.flushed for layer in flushed], "results too small for FP16 were flushed to zero")
