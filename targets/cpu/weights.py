"""Repacks weights as [group][block of channels][tap][depth][channel], the order in which jobs read them."""

import attrs
import numpy as np
from llvmlite import ir

from kohaku_ir.support.integers import ceil_div
from kohaku_ir.targets.cpu import costs, memory
from kohaku_ir.targets.cpu.copies import Walk, emit_clear, emit_copy
from kohaku_ir.targets.cpu.correlation import Correlation, WeightStrides
from kohaku_ir.targets.cpu.emitter import I32, Code, Int, Pointer, TaskCode, zeros
from kohaku_ir.targets.cpu.host import Host
from kohaku_ir.targets.cpu.kernel import Kernel, compiled
from kohaku_ir.targets.cpu.memory import LINE


@attrs.frozen
class Packing:
    host: Host
    groups: int
    depth: int
    channels: int
    kernel: tuple[int, int]
    strides: WeightStrides
    width: int
    """Channels in a block. The last block of a group is filled up with zeros."""

    @staticmethod
    def of(host: Host, problem: Correlation, width: int) -> "Packing":
        kernel = (problem.y.kernel, problem.x.kernel)
        return Packing(host, problem.groups, problem.depth, problem.channels, kernel, problem.weights, width)

    @property
    def blocks(self) -> int:
        return ceil_div(self.channels, self.width)

    @property
    def tap_floats(self) -> int:
        floats = self.depth * self.width
        # Packing writes all taps side by side; a large power of two apart, they would share cache sets.
        return floats + LINE if floats % (16 * LINE) == 0 and self.kernel != (1, 1) else floats

    @property
    def panel_floats(self) -> int:
        return self.kernel[0] * self.kernel[1] * self.tap_floats

    @property
    def floats(self) -> int:
        return self.groups * self.blocks * self.panel_floats

    @property
    def cycles(self) -> float:
        return self.floats * (costs.copied_float(self.width, self.width, False) + costs.FAR_FLOAT)


class Packer:
    def __init__(self, packing: Packing, threads: int) -> None:
        self._floats = packing.floats
        threads = costs.worthwhile_threads(packing.cycles, threads)
        code = compiled(_emit, packing, packing.host)
        self._kernel = Kernel(code, packing.groups * packing.blocks, packing.cycles, threads)

    def __call__(self, weights: np.ndarray) -> np.ndarray | None:
        """The packed weights, or None if one of them is infinite or NaN."""
        packed = memory.allocate(4 * self._floats + 4).view(np.float32)
        packed[-1] = 0
        self._kernel(weights, packed)
        return packed if packed[-1] == 0 else None


def emit_panel(code: Code, packing: Packing, weights: Pointer, unit: Int, panel: Pointer) -> None:
    """Pack the weights of one block of channels."""
    strides, width, (rows, columns) = packing.strides, packing.width, packing.kernel
    first = unit % packing.blocks * width
    source = weights + unit // packing.blocks * strides.group + first * strides.channel
    channels = (packing.channels - first).min(width)
    with code.builder.if_then(channels < width):
        emit_clear(code, panel, packing.panel_floats)
    walks = [
        Walk(channels, width, strides.channel, 1),
        Walk(packing.depth, packing.depth, strides.depth, width),
    ]
    if strides.y == columns * strides.x:
        walks.append(Walk(rows * columns, rows * columns, strides.x, packing.tap_floats))
    else:
        walks.append(Walk(rows, rows, strides.y, columns * packing.tap_floats))
        walks.append(Walk(columns, columns, strides.x, packing.tap_floats))
    emit_copy(code, source, panel, walks)


def _emit(packing: Packing) -> ir.Module:
    code = TaskCode(packing.host)
    panel = code.buffer(1) + code.index * packing.panel_floats
    emit_panel(code, packing, code.buffer(0), code.index, panel)
    builder, used = code.builder, packing.depth * packing.width
    lanes = min(packing.host.lanes, 1 << used.bit_length() - 1)
    # x - x is zero, unless x is infinite or NaN.
    found = [zeros(lanes, I32)]
    for tap in code.range(0, packing.panel_floats, packing.tap_floats, found):
        for at in code.range(0, used, lanes, found):
            value = code.load(panel + tap + (at.min(used - lanes) if used % lanes else at), lanes)
            found[0] = builder.or_(found[0], builder.bitcast(builder.fsub(value, value), found[0].type))
    bits = builder.bitcast(found[0], ir.IntType(32 * lanes))
    with builder.if_then(builder.icmp_unsigned("!=", bits, bits.type(0))):
        code.store(code.buffer(1) + packing.floats, ir.FloatType()(1))
    return code.finish()
