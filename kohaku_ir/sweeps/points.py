"""One point of a sweep."""

import json
from collections.abc import Mapping
from typing import Any

import attrs


@attrs.frozen
class SweepPoint:
    """One combination, with its figures or its `error`."""

    machine: str
    dram_latency: int
    batch: int | None
    """None if the sweep left the model's shapes as they were."""
    pipeline: str
    extrapolated: bool
    """The cycle model was never compared with the RTL on this machine."""
    total_cycles: int | None = None
    share_of_peak: float | None = None
    rounds: int | None = None
    host_waits: int | None = None
    error: str | None = None
    changes: Mapping[str, Any] = attrs.field(factory=dict, hash=False)
    """The keys that the sweep gave `machine`, with their values."""
    limit: str | None = None
    """The busiest resource."""
    bound: int | None = None
    """The cycles for which it is busy."""
    speedup: float | None = None
    """If keys vary: over the first point of the same machine, batch size and pipeline."""

    @property
    def cycles_per_sample(self) -> float | None:
        return None if self.total_cycles is None else self.total_cycles / (self.batch or 1)


def changes_text(point: SweepPoint) -> str:
    """With the values as a machine's file has them."""
    return " ".join(
        f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in point.changes.items()
    )


def machine_text(point: SweepPoint) -> str:
    latency = "" if "dram_latency" in point.changes else f"latency {point.dram_latency}"
    return ", ".join(filter(None, (point.machine, latency, changes_text(point))))
