"""Emits the tap form. A task packs each chunk of both operands, runs its jobs, and stores their sums."""

from llvmlite import ir

from kohaku_ir.support.integers import ceil_div
from kohaku_ir.targets.cpu.copies import Walk, emit_clear, emit_copy
from kohaku_ir.targets.cpu.emitter import I64, Code, Index, Int, Pointer, TaskCode, Value, zeros
from kohaku_ir.targets.cpu.taps import Taps


def emit_taps(form: Taps) -> ir.Module:
    code, problem, width = TaskCode(form.host), form.problem, form.width
    tasks, chunks, starts = (code.buffer(at, I64) for at in range(3, 6))
    group, first_output, outputs, first_input, inputs = tasks.record(code.index, 5)
    output = group * problem.outputs + first_output
    source_channel = output if problem.is_depthwise else group * problem.inputs + first_input
    gradient = code.buffer(0) + output * problem.gradient[1]
    source = code.buffer(1) + problem.first + source_channel * problem.source[1]
    target = code.buffer(2) + output * problem.target[0] + first_input * problem.target[1]
    panel = code.scratch
    planes = panel + form.panel_floats
    totals = planes + form.inputs * form.plane_floats
    blocks = (outputs + (width - 1)) // width
    sizes = zip((problem.images, problem.y.outputs, problem.x.outputs), form.chunk, strict=False)
    counts = [ceil_div(whole, size) for whole, size in sizes]
    widths = sorted({form.chunk.columns, problem.x.outputs % form.chunk.columns} - {0})

    emit_clear(code, panel, form.scratch_floats)
    for number in code.range(0, counts[0] * counts[1] * counts[2]):
        image, images, *window = chunks.record(number, 12)
        (top, rows, *along_y), (left, columns, *along_x) = window[:5], window[5:]
        channels = outputs if problem.is_depthwise else inputs
        _emit_planes(
            code, form, source + image * problem.source[0], planes, images, channels, along_y, along_x
        )
        corner = (
            gradient + image * problem.gradient[0] + top * problem.gradient[2] + left * problem.gradient[3]
        )
        for block in code.range(0, blocks):
            read, lanes = corner + block * (width * problem.gradient[1]), (outputs - block * width).min(width)
            _emit_panel(code, form, read, panel, lanes, (images, rows, columns))
            for count in code.cases(columns, widths):
                for first in code.range(0, inputs * problem.taps, form.weights):
                    meets = [planes + starts[first + weight] for weight in range(form.weights)]
                    sums = _emit_sums(code, form, panel, meets, (images, rows), count)
                    for at, vector in enumerate(sums):
                        total = totals + block * form.block_floats + first * width + at * form.lanes
                        code.store(total, code.builder.fadd(code.load(total, form.lanes), vector))
    for block in code.range(0, blocks):
        across = Walk(
            (outputs - block * width).min(width), min(width, problem.counts[1]), 1, problem.target[0]
        )
        write, walks = target + block * (width * problem.target[0]), [across, *_weight_walks(form, inputs)]
        emit_copy(code, totals + block * form.block_floats, write, walks, in_target_order=True)
    return code.finish()


def _emit_planes(
    code: Code,
    form: Taps,
    source: Pointer,
    planes: Pointer,
    images: Int,
    channels: Int,
    y: list[Int],
    x: list[Int],
) -> None:
    """Copy a chunk of the source between its borders of zeros."""
    problem, pixel, (most_images, height, width) = form.problem, form.pixel, form.plane_box
    (top, rows, above), (left, columns, before), (image, channel, row, column) = y, x, problem.source
    # Every chunk of whole planes has its zeros in the same places.
    if form.chunk.rows < problem.y.outputs or form.chunk.columns < problem.x.outputs:
        with code.builder.if_then(code.builder.or_(rows < height, columns < _usual_columns(form))):
            emit_clear(code, planes, form.inputs * form.plane_floats)
    most, apart = (
        (min(form.width, problem.groups), 1) if problem.is_depthwise else (form.inputs, form.plane_floats)
    )
    walks = [
        Walk(images, most_images, image, height * width * pixel),
        Walk(channels, most, channel, apart),
        Walk(rows, min(height, problem.y.extent), row, width * pixel),
        Walk(columns, min(width, problem.x.extent), column, pixel),
    ]
    with code.builder.if_then(rows * columns >= 1):
        emit_copy(code, source + top * row + left * column, planes + (above * width + before) * pixel, walks)


def _usual_columns(form: Taps) -> int:
    """With fewer, a chunk has zeros where another has pixels. Whole rows share their side borders."""
    return 0 if form.chunk.columns == form.problem.x.outputs else form.plane_box[2]


def _emit_panel(
    code: Code, form: Taps, gradient: Pointer, panel: Pointer, lanes: Int, counts: tuple[Int, Int, Int]
) -> None:
    """Copy a chunk of one block of the gradient to channels-last order."""
    (images, rows, columns), (image, channel, row, column) = counts, form.problem.gradient
    box, width = form.chunk, form.width
    walks = [
        Walk(lanes, min(width, form.problem.counts[1]), channel, 1),
        Walk(images, box.images, image, box.rows * box.columns * width),
    ]
    if box.columns == form.problem.x.outputs and row == box.columns * column:
        walks.append(Walk(rows * columns, box.rows * box.columns, column, width))
    else:
        walks += [Walk(rows, box.rows, row, box.columns * width), Walk(columns, box.columns, column, width)]
    emit_copy(code, gradient, panel, walks)


def _emit_sums(
    code: Code, form: Taps, panel: Pointer, meets: list[Pointer], counts: tuple[Int, Int], columns: int
) -> list[Value]:
    """One job over one chunk: an accumulator for each weight and vector."""
    problem, box, lanes, vectors = form.problem, form.chunk, form.lanes, form.vectors
    (_, height, width), step = form.plane_box, problem.x.stride * form.pixel
    images, rows = (1 if most == 1 else count for count, most in zip(counts, box, strict=False))
    # The smaller side stays in registers while the larger one passes through.
    pairs = [(weight, v) for weight in range(form.weights) for v in range(vectors)]
    pairs.sort(key=lambda pair: pair[vectors > form.weights])
    sums = [zeros(lanes)] * len(pairs)
    for image in code.range(0, images, carry=sums):
        for row in code.range(0, rows, carry=sums):
            gradient = panel + (image * box.rows + row) * (box.columns * form.width)
            starts = [at + (image * height + row * problem.y.stride) * (width * form.pixel) for at in meets]
            for base, extra in code.unrolled(columns, 4, sums):
                loaded: dict[int, Value] = {}
                spread: dict[int, Value] = {}
                for weight, v in pairs:
                    if v not in loaded:
                        loaded[v] = code.load(
                            gradient + base * form.width + (extra * form.width + v * lanes), lanes
                        )
                    met = starts[weight] + base * step + extra * step
                    if problem.is_depthwise:
                        spread[weight] = code.load(met + v * lanes, lanes)
                    elif weight not in spread:
                        spread[weight] = code.broadcast(met, lanes)
                    sums[weight * vectors + v] = code.fma(
                        spread[weight], loaded[v], sums[weight * vectors + v]
                    )
    return sums


def _weight_walks(form: Taps, inputs: Index) -> list[Walk]:
    """From the sums of one output channel to its weights. Axes that follow each other in both are one."""
    problem, (_, channel, row, column) = form.problem, form.problem.target
    axes = [
        (problem.x.kernel, problem.x.kernel, column),
        (problem.y.kernel, problem.y.kernel, row),
        (inputs, form.inputs, channel),
    ]
    walks: list[Walk] = []
    apart = form.width
    for count, limit, stride in axes:
        if limit > 1 and walks and stride == walks[-1].limit * walks[-1].target:
            inner = walks.pop()
            walks.append(Walk(count * inner.limit, limit * inner.limit, inner.source, inner.target))
        elif limit > 1:
            walks.append(Walk(count, limit, apart, stride))
        apart *= limit
    return walks
