"""What things cost, in core cycles. Only the ratios matter: they rank forms, blocks and splits."""

FMA_PORTS = 2
FMA_LATENCY = 4
LOAD = 0.56
"""One vector load or broadcast from the first-level cache."""
NEAREST_FLOATS = 6500
"""What stays in a first-level cache of 32 KB."""
NEAR_FLOAT = 1 / 6
"""Streaming one float from the second-level cache."""
FAR_FLOAT = 1 / 3
"""Streaming one float from beyond it."""
TAP = 4
"""Starting the reduction over one tap."""
JOB = 30
"""Starting and storing one register block."""
TASK = 300
CALL = 15_000
"""One more kernel, called from the interpreter."""
WAKE = 40_000
"""Waking the workers, and moving operands into their caches."""
LEAST_SHARED_WORK = 250_000
BANDS_PER_WORKER = 5
MAX_THREADS = 256
CYCLES_BETWEEN_SIGNALS = 5e8


def reduction_step(fmas: float, loads: float) -> float:
    """One multiply-add into each of `fmas` accumulators."""
    # With no more accumulators than the pipelines hold, every hiccup is a stall.
    return max(fmas / FMA_PORTS + 0.1, loads * LOAD, FMA_LATENCY + 0.4)


def copied_float(source_run: int, target_run: int, same_axis: bool) -> float:
    """One float of a strided copy, given the lengths of the contiguous runs on its two sides."""
    run = min(source_run, target_run)
    if run < 4:
        return 1.6
    return 0.2 + 3 / run if same_axis else 0.55 if run >= 8 else 0.9


def worthwhile_threads(cycles: float, threads: int) -> int:
    return max(1, min(threads, int(2 * cycles / LEAST_SHARED_WORK)))
