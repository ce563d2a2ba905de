"""Compiles the formula of any elementwise op into one vector loop over its broadcast operands."""

import math
from collections.abc import Sequence

import attrs
import numpy as np
from llvmlite import ir

from kohaku_ir.dialects.tensor import Elementwise, dtype_of
from kohaku_ir.formula import Formula
from kohaku_ir.formula.functions import LOG2_E
from kohaku_ir.support.integers import ceil_div
from kohaku_ir.targets.cpu import costs
from kohaku_ir.targets.cpu.emitter import F32, I8, I32, Code, Pointer, TaskCode, Value, zeros
from kohaku_ir.targets.cpu.functions import FROM_C_LIBRARY, expanded
from kohaku_ir.targets.cpu.host import Host
from kohaku_ir.targets.cpu.kernel import Kernel, compiled
from kohaku_ir.targets.cpu.memory import Blank, Strides, dense, order_of
from kohaku_ir.targets.cpu.steps import Setting, Step, like

PIECE = 1 << 14
"""Elements in a task."""
_ELEMENTS = {"float32": F32, "bool": I8}
_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_INTRINSICS = {"abs": "fabs", "round": "rint"} | {
    kind: kind for kind in ("sqrt", "log2", "log", "pow", "floor", "ceil", "trunc")
}
# The first has so few bits that its whole multiples are exact.
_LN2_PARTS = (355 / 512, math.log(2) - 355 / 512)


@attrs.frozen
class ElementLoop:
    host: Host
    formula: Formula
    dtypes: tuple[str, ...]
    """Of the operands, and then of the result."""
    axes: tuple[tuple[int, Strides], ...]
    """From outermost to innermost, a size and the stride of every array."""

    @property
    def rows(self) -> int:
        return math.prod(size for size, _ in self.axes[:-1])

    @property
    def pieces(self) -> int:
        """Of a row. The last one takes the remainder too."""
        return max(self.axes[-1][0] // PIECE, 1)

    @property
    def rows_in_task(self) -> int:
        return ceil_div(PIECE, self.axes[-1][0])


def computes_in_floats(op: Elementwise) -> bool:
    """Integer arithmetic must be exact, and an op that has its own `evaluate` may have no formula."""
    floats = all(dtype_of(value) in _ELEMENTS for value in (op, *op.operands))
    return floats and type(op).evaluate is Elementwise.evaluate and op.formula.is_elementwise


def elementwise_step(op: Elementwise, strides: Sequence[Strides], setting: Setting) -> Step:
    shape = op.shape
    spread = [(0,) * (len(shape) - len(each)) + each for each in strides]
    fullest = max(spread, key=np.count_nonzero, default=dense(shape))
    order = like(shape, fullest)
    axes: list[tuple[int, Strides]] = []
    for axis in (axis for axis in order_of(order) if shape[axis] > 1):
        size, steps = shape[axis], tuple(each[axis] for each in (*spread, order))
        if axes and axes[-1][1] == tuple(step * size for step in steps):
            size *= axes.pop()[0]
        axes.append((size, steps))
    dtypes = tuple(map(dtype_of, (*op.operands, op)))
    formula = expanded(op.formula)
    loop = ElementLoop(setting.host, formula, dtypes, tuple(axes) or ((1, (0,) * len(dtypes)),))
    cycles = op.tensor_type.size * (len(dtypes) * costs.FAR_FLOAT + len(loop.formula.steps) / 16)
    tasks = ceil_div(loop.rows, loop.rows_in_task) * loop.pieces
    threads = costs.worthwhile_threads(cycles, setting.threads)
    kernel = Kernel(compiled(_emit, loop, setting.host), tasks, cycles, threads)
    blank = Blank(shape, order, dtypes[-1])

    def run(*arrays: np.ndarray) -> np.ndarray:
        result = blank()
        kernel(*arrays, result)
        return result

    return Step(run, order)


def _emit(loop: ElementLoop) -> ir.Module:
    code = TaskCode(loop.host)
    length, steps = loop.axes[-1]
    lanes = min(loop.host.lanes, 1 << length.bit_length() - 1)
    buffers = [code.buffer(at, _ELEMENTS[dtype]) for at, dtype in enumerate(loop.dtypes)]
    first_row, piece = code.index // loop.pieces * loop.rows_in_task, code.index % loop.pieces
    stop = ((piece + 1) * PIECE).where(piece < loop.pieces - 1, length)
    for row in code.range(first_row, (first_row + loop.rows_in_task).min(loop.rows)):
        starts, rest = buffers, row
        for size, strides in loop.axes[-2::-1]:
            index, rest = rest % size, rest // size
            starts = [start + index * stride for start, stride in zip(starts, strides, strict=True)]
        for index in code.range(piece * PIECE, stop, lanes):
            at = index.min(length - lanes) if length % lanes else index
            args = [
                _read(code, start + at * step, step, lanes)
                for start, step in zip(starts[:-1], steps, strict=False)
            ]
            value = _emit_formula(code, loop.formula, args, lanes)
            if loop.dtypes[-1] == "bool":
                value = code.builder.zext(
                    code.builder.fcmp_unordered("!=", value, zeros(lanes)), ir.VectorType(I8, lanes)
                )
            code.store(starts[-1] + at, value)
    return code.finish()


def _read(code: Code, start: Pointer, step: int, lanes: int) -> Value:
    if step in (0, 1):
        value = code.load(start, lanes) if step else code.broadcast(start, lanes)
    else:
        value = zeros(lanes, start.element)
        for lane in range(lanes):
            value = code.builder.insert_element(value, code.scalar(start + lane * step), I32(lane))
    if start.element == F32:
        return value
    return code.builder.uitofp(
        code.builder.icmp_unsigned("!=", value, zeros(lanes, I8)), ir.VectorType(F32, lanes)
    )


def _constant(code: Code, number: float, lanes: int) -> Value:
    with np.errstate(over="ignore"):
        return code.splat(F32(float(np.float32(number))), lanes)


def _emit_formula(code: Code, formula: Formula, args: list[Value], lanes: int) -> Value:
    builder, one, zero = code.builder, _constant(code, 1, lanes), zeros(lanes)
    values: list[Value] = []
    for kind, uses, numbers in formula.steps:
        used = [values[use] for use in uses]
        if kind == "arg":
            value = args[int(numbers[0])]
        elif kind == "const":
            value = _constant(code, numbers[0], lanes)
        elif kind in _ARITHMETIC:
            value = getattr(builder, _ARITHMETIC[kind])(*used)
        elif kind in _INTRINSICS:
            value = code.math(_INTRINSICS[kind], *used)
        elif kind in FROM_C_LIBRARY:
            value = _lane_by_lane(code, f"{kind}f", used)
        elif kind in ("max", "min"):
            wins = builder.fcmp_ordered(">" if kind == "max" else "<", *used)
            value = builder.select(builder.or_(wins, builder.fcmp_unordered("uno", used[0], used[0])), *used)
        elif kind in ("lt", "eq"):
            value = builder.select(builder.fcmp_ordered("<" if kind == "lt" else "==", *used), one, zero)
        elif kind == "select":
            value = builder.select(builder.fcmp_unordered("!=", used[0], zero), *used[1:])
        elif kind == "rsqrt":
            value = builder.fdiv(one, code.math("sqrt", *used))
        else:
            value = _exponential(code, used[0], is_natural=kind == "exp")
        values.append(value)
    return values[formula.results[0]]


def _lane_by_lane(code: Code, function: str, vectors: list[Value]) -> Value:
    result = vectors[0]
    for lane in map(I32, range(result.type.count)):
        scalars = [code.builder.extract_element(vector, lane) for vector in vectors]
        result = code.builder.insert_element(result, code.intrinsic(function, F32, *scalars), lane)
    return result


def _exponential(code: Code, x: Value, is_natural: bool) -> Value:
    """2 to the nearest whole power, times a Taylor series of the rest. NaN passes through the clamps."""
    builder, lanes = code.builder, x.type.count
    for relation, bound in (("<", -160), (">", 160)):
        limit = _constant(code, bound, lanes)
        x = builder.select(builder.fcmp_ordered(relation, x, limit), limit, x)
    # Adding 1.5 * 2**23 rounds to a whole number, and leaves it in the low bits.
    shifter = _constant(code, 1.5 * 2**23, lanes)
    shifted = code.fma(x, _constant(code, LOG2_E, lanes), shifter) if is_natural else builder.fadd(x, shifter)
    nearest, rest = builder.fsub(shifted, shifter), x
    for part in _LN2_PARTS if is_natural else (1,):
        rest = code.fma(nearest, _constant(code, -part, lanes), rest)
    value, rate = zeros(lanes), 1 if is_natural else math.log(2)
    for power in range(7, -1, -1):
        value = code.fma(value, rest, _constant(code, rate**power / math.factorial(power), lanes))
    integers = ir.VectorType(I32, lanes)
    whole = builder.sub(builder.bitcast(shifted, integers), builder.bitcast(shifter, integers))
    # Two factors, so that the result overflows and underflows as it should.
    half = builder.ashr(whole, code.splat(I32(1), lanes))
    for part in (half, builder.sub(whole, half)):
        bits = builder.shl(builder.add(part, code.splat(I32(127), lanes)), code.splat(I32(23), lanes))
        value = builder.fmul(value, builder.bitcast(bits, x.type))
    return value
