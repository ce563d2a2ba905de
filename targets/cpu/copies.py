"""Emits strided copies: by whole vectors, by transposed squares, or element by element."""

from collections.abc import Iterator, Sequence

import attrs

from kohaku_ir.targets.cpu.emitter import Code, Index, Int, Pointer, Value, zeros


@attrs.frozen
class Walk:
    """One axis of a copy. `count` is at most `limit`."""

    count: Index
    limit: int
    source: int
    target: int


def emit_copy(
    code: Code, source: Pointer, target: Pointer, walks: Sequence[Walk], *, in_target_order: bool = False
) -> None:
    """Copy a box, going through the source in memory order, or else through the target."""
    walks = [walk for walk in walks if walk.limit > 1]
    walks.sort(key=lambda walk: -abs(walk.target if in_target_order else walk.source))
    reading = next((walk for walk in walks[::-1] if walk.source == 1), None)
    writing = next((walk for walk in walks[::-1] if walk.target == 1), None)
    if reading is None or writing is None or min(reading.limit, writing.limit) < 4:
        _emit_elements(code, source, target, walks)
        return
    room = min(reading.limit, writing.limit, code.host.lanes if reading is writing else 8, code.host.lanes)
    side = 1 << room.bit_length() - 1
    wide = code.integer(reading.count).min(writing.count) >= side
    with code.builder.if_else(wide) as (vectors, elements):
        with vectors:
            for read, write in _nest(code, source, target, walks, (reading, writing), side):
                if reading is writing:
                    code.store(write, code.load(read, side))
                    continue
                rows = [code.load(read + row * writing.source, side) for row in range(side)]
                for at, column in enumerate(_transposed(code, rows)):
                    code.store(write + at * reading.target, column)
        with elements:
            _emit_elements(code, source, target, walks)


def emit_clear(code: Code, target: Pointer, count: int) -> None:
    lanes = min(code.host.lanes, count)
    for at in code.range(0, count, lanes):
        code.store(target + (at.min(count - lanes) if count % lanes else at), zeros(lanes))


def _emit_elements(code: Code, source: Pointer, target: Pointer, walks: list[Walk]) -> None:
    if len(walks) > 1 and walks[-1].limit < min(8, walks[-2].limit):
        walks = [*walks[:-2], walks[-1], walks[-2]]  # a short innermost loop is all overhead
    for read, write in _nest(code, source, target, walks, (), 1):
        code.store(write, code.scalar(read))


def _nest(
    code: Code, source: Pointer, target: Pointer, walks: Sequence[Walk], wide: Sequence[Walk], side: int
) -> Iterator[tuple[Pointer, Pointer]]:
    """Nested loops, in steps of `side` along the wide axes. A ragged last step overlaps the one before."""
    if not walks:
        yield source, target
        return
    walk = walks[0]
    step = side if any(walk is other for other in wide) else 1
    ragged = step > 1 and (isinstance(walk.count, Int) or walk.count % step)
    last = walk.count - step
    for index in code.range(0, walk.count, step):
        at = index.min(last) if ragged else index
        yield from _nest(code, source + at * walk.source, target + at * walk.target, walks[1:], wide, side)


def _transposed(code: Code, rows: list[Value]) -> list[Value]:
    """Exchanges ever larger squares across the diagonal: each round is one cheap shuffle for each row."""
    side, rows = len(rows), list(rows)
    for size in (1 << bit for bit in range(side.bit_length() - 1)):
        low = [lane - size + side if lane & size else lane for lane in range(side)]
        for at in range(side):
            if not at & size:
                a, b = rows[at], rows[at + size]
                rows[at], rows[at + size] = (
                    code.shuffle(a, b, low),
                    code.shuffle(a, b, [p + size for p in low]),
                )
    return rows
