"""Emits the channel form. A task packs its chunk if it must, and runs its jobs for each block of channels."""

from llvmlite import ir

from kohaku_ir.targets.cpu.channels import Channels
from kohaku_ir.targets.cpu.copies import Walk, emit_copy
from kohaku_ir.targets.cpu.correlation import ImageStrides
from kohaku_ir.targets.cpu.emitter import I64, Index, Int, Pointer, TaskCode, Value, zeros
from kohaku_ir.targets.cpu.memory import LINE
from kohaku_ir.targets.cpu.weights import emit_panel


def emit_channels(form: Channels) -> ir.Module:
    code, problem, packing = TaskCode(form.host), form.problem, form.packing
    builder, source, target = code.builder, problem.source, problem.target
    tasks, kinds, jobs, taps = (code.buffer(at, I64) for at in range(3, 7))
    image, images, kind, *windows, first_unit, units = tasks.record(code.index, 13)
    top, rows, target_top, target_rows, left, columns, target_left, target_columns = windows
    sources = code.buffer(0) + image * source.image + top * source.y + left * source.x
    targets = code.buffer(2) + image * target.image + target_top * target.y + target_left * target.x
    first_job, last_job = kinds.record(kind, 2)
    staged = code.scratch + form.packed_floats
    own_panel = staged + form.staged_floats

    def locate(unit: Int) -> tuple[Pointer, Pointer, Int]:
        """Where the unit's source and outputs are, and how many channels it has."""
        group, first = unit // packing.blocks, unit % packing.blocks * form.width
        read = sources + (first * source.channel if form.diagonal else group * source.group)
        write = targets + group * target.group + first * target.channel
        return read, write, (problem.channels - first).min(form.width)

    def pack(unit: Int) -> None:
        read, _, channels = locate(unit)
        depth = Walk(channels if form.diagonal else problem.depth, form.source_depth, source.channel, 1)
        walks = _pixel_walks((images, rows, columns), form.source_box, source, form.reads, form)
        emit_copy(code, read, code.scratch, [depth, *walks])

    def run(index: Int, start: Int, count: Index) -> None:
        job = jobs + index * (3 + 2 * form.pixels)
        for height in code.cases(job[0], form.heights):
            for unit in [start] if count == 1 else code.range(start, start + count):
                read, write, channels = locate(unit)
                panel = own_panel if form.packs_weights else code.buffer(1) + unit * packing.panel_floats
                sums = _emit_sums(
                    code, form, height, job, taps, code.scratch if form.packs else read, panel, channels
                )
                _emit_stores(
                    code, form, sums, job + 3 + form.pixels, staged if form.stages else write, channels
                )

    if form.pixels_first:
        if form.packs:
            pack(first_unit)
        for index in code.range(first_job, last_job):
            run(index, first_unit, units)
        return code.finish()
    for unit in code.range(first_unit, first_unit + units):
        if form.packs:
            new_group = (unit % (1 if form.diagonal else packing.blocks)).equals(0)
            with builder.if_then(builder.or_(new_group, unit.equals(first_unit))):
                pack(unit)
        if form.packs_weights:
            emit_panel(code, packing, code.buffer(1), unit, own_panel)
        for index in code.range(first_job, last_job):
            run(index, unit, 1)
        if form.stages:
            _, write, channels = locate(unit)
            counts = (images, target_rows, target_columns)
            walks = _pixel_walks(counts, form.target_box, form.writes, target, form)
            walks.append(Walk(channels, min(form.width, problem.channels), 1, target.channel))
            emit_copy(code, staged, write, walks, in_target_order=True)
    return code.finish()


def _pixel_walks(
    counts: tuple[Int, Int, Int],
    box: tuple[int, int, int],
    source: ImageStrides,
    target: ImageStrides,
    form: Channels,
) -> list[Walk]:
    images, rows, columns = counts
    walks = [Walk(images, box[0], source.image, target.image)]
    whole_rows = form.chunk.columns == form.whole.columns
    if whole_rows and source.y == box[2] * source.x and target.y == box[2] * target.x:
        return [*walks, Walk((rows - 1) * box[2] + columns, box[1] * box[2], source.x, target.x)]
    return [*walks, Walk(rows, box[1], source.y, target.y), Walk(columns, box[2], source.x, target.x)]


def _emit_sums(
    code: TaskCode,
    form: Channels,
    height: int,
    job: Pointer,
    taps: Pointer,
    source: Pointer,
    panel: Pointer,
    channels: Int,
) -> list[Value]:
    """The whole reduction of one job: an accumulator for each pixel and vector."""
    lanes, vectors, stride = form.lanes, form.vectors, form.reads.channel
    pixels = [source + job[3 + pixel] for pixel in range(height)]
    ragged = form.diagonal and form.problem.channels % form.width
    masks = [code.first_lanes(channels - v * lanes, lanes) if ragged else None for v in range(vectors)]
    # A job reads its pixels side by side, which no hardware prefetcher sees as the one stream that it is.
    streams = not form.packs and stride == 1 and form.problem.depth >= LINE
    ahead = streams * 2 * form.pixels * form.reads.x * form.problem.x.reach
    sums = [zeros(lanes)] * (height * vectors)
    for tap in code.range(job[1], job[2], carry=sums):
        offset, weight_offset = taps.record(tap, 2)
        weights, starts = panel + weight_offset, [pixel + offset for pixel in pixels]
        for base, extra in code.unrolled(form.problem.depth, 4, sums):
            row = weights + base * form.width + extra * form.width
            if ahead and extra % 2 == 0:
                code.prefetch(starts[0] + base * form.pixels + (extra * form.pixels + ahead))
            loaded: dict[int, Value] = {}
            spread: dict[int, Value] = {}
            # The smaller side stays in registers while the larger one passes through.
            pairs = [(p, v) for p in range(height) for v in range(vectors)]
            for p, v in pairs if vectors <= height else sorted(pairs, key=lambda pair: pair[1]):
                if v not in loaded:
                    loaded[v] = code.load(row + v * lanes, lanes)
                if form.diagonal:
                    spread[p] = code.load(starts[p] + v * lanes, lanes, masks[v])
                elif p not in spread:
                    spread[p] = code.broadcast(starts[p] + base * stride + extra * stride, lanes)
                sums[p * vectors + v] = code.fma(spread[p], loaded[v], sums[p * vectors + v])
    return sums


def _emit_stores(
    code: TaskCode, form: Channels, sums: list[Value], offsets: Pointer, target: Pointer, channels: Int
) -> None:
    def store(masks: list[Value]) -> None:
        for pixel in range(len(sums) // form.vectors):
            start = target + offsets[pixel]
            for v, mask in enumerate(masks):
                code.store(start + v * form.lanes, sums[pixel * form.vectors + v], mask)

    if form.stages or form.problem.channels % form.width == 0:
        store([None] * form.vectors)
        return
    with code.builder.if_else(channels < form.width) as (ragged, whole):
        with ragged:
            rest = form.problem.channels % form.width
            counts = [rest - start for start in range(0, rest, form.lanes)]
            store([code.first_lanes(count, form.lanes) if count < form.lanes else None for count in counts])
        with whole:
            store([None] * form.vectors)
