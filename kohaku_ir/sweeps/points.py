"""One point of a sweep."""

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

    @property
    def cycles_per_sample(self) -> float | None:
        return None if self.total_cycles is None else self.total_cycles / (self.batch or 1)
