"""Emits the column and fused-phase forms. A task builds its tiles, then runs every job at each position."""

from llvmlite import ir

from kohaku_ir.targets.cpu.columns import Body, Columns
from kohaku_ir.targets.cpu.copies import Walk, emit_clear, emit_copy
from kohaku_ir.targets.cpu.emitter import I64, Code, Index, Int, Pointer, TaskCode, Value, zeros


def emit_columns(form: Columns) -> ir.Module:
    code, problem, packing = TaskCode(form.host), form.problem, form.packing
    source, target, y, x = problem.source, problem.target, problem.y, problem.x
    tasks, parts, jobs, taps = (code.buffer(at, I64) for at in range(3, 7))
    image, *windows, unit, units = tasks.record(code.index, 13)
    top, rows, y_part, y_stop, y_gaps, left, columns, x_part, x_stop, x_gaps = windows
    sources, targets = code.buffer(0) + image * source.image, code.buffer(2) + image * target.image
    tiles, blocks = code.scratch, packing.blocks

    # Every group fills the same parts of the tiles, so the rest is cleared only once.
    with code.builder.if_then(y_gaps + x_gaps >= 1):
        emit_clear(code, tiles, form.tile_floats)
    for group in code.range(unit // blocks, (unit + units + blocks - 1) // blocks):
        for down in code.range(y_part, y_stop):
            for across in code.range(x_part, x_stop):
                y_from, y_to, height = parts.record(down, 3)
                x_from, x_to, length = parts.record(across, 3)
                walks = [
                    Walk(problem.depth, problem.depth, source.channel, form.plane_floats),
                    Walk(height, min(form.tile_rows, y.source_extent), source.y * y.reach, form.pitch),
                    Walk(length, min(form.pitch, x.source_extent), source.x * x.reach, 1),
                ]
                emit_copy(code, sources + group * source.group + y_from + x_from, tiles + y_to + x_to, walks)
        first_block = (unit - group * blocks).max(0)
        last_block = (unit + units - group * blocks).min(blocks)
        last_row, last_column = (rows - form.down).max(0), (columns - form.span).max(0)
        for row in code.range(0, rows, form.down):
            for column in code.range(0, columns, form.span):
                # A ragged last job moves back over its neighbour, and stores the same bits there again.
                j, i = row.min(last_row), column.min(last_column)
                tile = tiles + j * form.pitch + i
                for block in code.range(first_block, last_block):
                    panel = code.buffer(1) + (group * blocks + block) * packing.panel_floats
                    plane = targets + group * target.group + block * (form.width * target.channel)
                    channels = (problem.channels - block * form.width).min(form.width)
                    for job in code.range(0, len(y.phases) * len(form.strips)):
                        body, first_tap, last_tap, y_first, x_first = jobs.record(job, 5)
                        out_y, out_x = (top + j) * y.step + y_first, (left + i) * x.step + x_first
                        stores = _Stores(
                            code,
                            form,
                            plane + out_y * target.y + out_x * target.x,
                            channels,
                            (((top + rows) * y.step).min(y.extent) - out_y + (y.step - 1)) // y.step,
                            ((left + columns) * x.step).min(x.extent) - out_x,
                            (len(x.phases) - x_first).min(form.fused),
                        )
                        for case in code.cases(body, range(len(form.bodies))):
                            steps = form.bodies[case]
                            stores.put(_emit_sums(code, form, steps, taps, first_tap, last_tap, tile, panel))
                        stores.finish()
    return code.finish()


def _emit_sums(
    code: Code, form: Columns, body: Body, taps: Pointer, first: Int, last: Int, tile: Pointer, panel: Pointer
) -> list[Value]:
    """The whole reduction of one job: an accumulator for each phase, channel and vector, in that order."""
    lanes, packing = form.host.lanes, form.packing
    places = [
        down * form.pitch + across * lanes for down in range(form.down) for across in range(form.across)
    ]
    sums = [zeros(lanes)] * (form.fused * form.width * len(places))
    for tap in code.range(first, last, carry=sums):
        tile_offset, weight_offset = taps.record(tap, 2)
        tiles, weights = tile + tile_offset, panel + weight_offset
        for base, extra in code.unrolled(form.problem.depth, 2 if len(body) == 1 else 1, sums):
            plane = tiles + base * form.plane_floats + extra * form.plane_floats
            row = weights + base * form.width + extra * form.width
            for offset, uses in body:
                shift = form.across_offset(offset) if form.unrolled else 0
                terms = [
                    (phase * form.width + channel, column * packing.tap_floats + channel)
                    for phase, column in uses
                    for channel in range(form.width)
                ]
                loaded: dict[int, Value] = {}
                spread: dict[int, Value] = {}
                # The smaller side stays in registers while the larger one passes through.
                pairs = [(term, v) for term in terms for v in range(len(places))]
                for (line, at), v in (
                    pairs if len(places) <= len(terms) else sorted(pairs, key=lambda p: p[1])
                ):
                    if v not in loaded:
                        loaded[v] = code.load(plane + (shift + places[v]), lanes)
                    if at not in spread:
                        spread[at] = code.broadcast(row + at, lanes)
                    sums[line * len(places) + v] = code.fma(
                        loaded[v], spread[at], sums[line * len(places) + v]
                    )
    return sums


class _Stores:
    """A job's way to its outputs: straight there if it is whole and contiguous, or else by a small tile."""

    def __init__(
        self, code: TaskCode, form: Columns, target: Pointer, channels: Int, rows: Int, room: Int, phases: Int
    ) -> None:
        self.code, self.form, self.target = code, form, target
        self.channels, self.rows, self.room, self.phases = channels, rows.min(form.down), room, phases
        self.length = form.span * form.fused
        self.tile = code.scratch + form.tile_floats
        self.start = self.tile
        self.strides: tuple[Index, Index] = (form.down * self.length, self.length)
        self.target_strides = (form.problem.target.channel, form.problem.target.y * form.problem.y.step)
        builder = code.builder
        if form.direct:
            self.whole = builder.and_(
                builder.and_(channels >= form.width, rows >= form.down), room >= self.length
            )
            self.start = Pointer(builder, builder.select(self.whole, target.value, self.tile.value))
            channel, row = map(code.integer, self.target_strides)
            self.strides = channel.where(self.whole, self.strides[0]), row.where(self.whole, self.strides[1])

    def put(self, sums: list[Value]) -> None:
        code, form, lanes = self.code, self.form, self.form.host.lanes
        vectors = form.down * form.across
        for channel in range(form.width):
            for down in range(form.down):
                start = self.start + channel * self.strides[0] + down * self.strides[1]
                for across in range(form.across):
                    phases = sums[channel * vectors + down * form.across + across :: form.width * vectors]
                    if form.direct:
                        code.store(start + across * lanes * form.fused, _interleaved(code, phases))
                    else:
                        for phase, value in enumerate(phases):
                            code.store(start + (phase * form.span + across * lanes), value)

    def finish(self) -> None:
        code, form, x = self.code, self.form, self.form.problem.x
        with code.builder.if_then(self.rows >= 1):
            walks = [
                Walk(self.channels, form.width, form.down * self.length, self.target_strides[0]),
                Walk(self.rows, form.down, self.length, self.target_strides[1]),
            ]
            if form.direct:
                with code.builder.if_then(code.builder.not_(self.whole)):
                    along = Walk(self.room.min(self.length), min(self.length, x.extent), 1, 1)
                    emit_copy(code, self.tile, self.target, [*walks, along])
                return
            stride = form.problem.target.x
            for phase in code.range(0, self.phases.min(self.room)):
                count = ((self.room - phase + (x.step - 1)) // x.step).min(form.span)
                along = Walk(count, min(form.span, x.positions), 1, stride * x.step)
                emit_copy(code, self.tile + phase * form.span, self.target + phase * stride, [*walks, along])


def _interleaved(code: Code, phases: list[Value]) -> Value:
    """Lane by lane, one element of each of at most four vectors."""
    if len(phases) == 1:
        return phases[0]
    lanes, sides = phases[0].type.count, [phases[0], phases[-1]]
    if len(phases) > 2:
        sides = [code.shuffle(a, b, range(2 * lanes)) for a, b in (phases[:2], (phases[2], phases[-1]))]
    return code.shuffle(
        sides[0], sides[1], [phase * lanes + lane for lane in range(lanes) for phase in range(len(phases))]
    )
