"""Compiled tasks, ready to be run on buffers."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from kohaku_ir.support.integers import round_up
from kohaku_ir.targets.cpu import memory
from kohaku_ir.targets.cpu.costs import CYCLES_BETWEEN_SIGNALS
from kohaku_ir.targets.cpu.host import Host, MachineCode
from kohaku_ir.targets.cpu.pool import shared_pool


@functools.lru_cache(maxsize=1024)
def compiled(emit: Callable[[Any], ir.Module], plan: Hashable, host: Host) -> MachineCode:
    """Equal plans share their machine code, within an executable and between executables."""
    return MachineCode(emit(plan), host)


class Kernel:
    """The tasks get the addresses of the arrays of each call, and then those of `tables`."""

    def __init__(
        self,
        code: MachineCode,
        tasks: int,
        cycles: float,
        threads: int,
        scratch_floats: int = 0,
        tables: Sequence[np.ndarray] = (),
    ) -> None:
        self.threads = min(threads, tasks)
        self.scratch_bytes = round_up(4 * scratch_floats, 2 * memory.LINE_BYTES)
        self._code, self._task, self._pool = code, code.addresses["task"], shared_pool()
        self._tables = [np.ascontiguousarray(table, np.int64) for table in tables]
        self._table_addresses = [memory.address(table) for table in self._tables]
        # A long op comes back to the interpreter now and then, so that Ctrl-C is seen.
        each = max(int(tasks * CYCLES_BETWEEN_SIGNALS / max(cycles, 1)), 1) * self.threads
        self._batches = [range(start, min(start + each, tasks)) for start in range(0, tasks, each)]

    def __call__(self, *arrays: np.ndarray) -> None:
        buffers = [*map(memory.address, arrays), *self._table_addresses]
        scratch = memory.scratch(self.scratch_bytes * self.threads)
        for tasks in self._batches:
            self._pool.run(self._task, tasks, buffers, scratch, self.scratch_bytes, self.threads)
