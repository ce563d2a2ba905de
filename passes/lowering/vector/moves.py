"""Work for the memory mover, which copies or zeroes whole words many times faster than the cores."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kohaku_ir.dialects import choreo, tensor
from kohaku_ir.dialects.choreo.access import MAX_DIMS, Dims, simplest
from kohaku_ir.dialects.choreo.builder import SectionBuilder, read
from kohaku_ir.formula import LANES, Formula, Term, argument
from kohaku_ir.layouts.matrices import Entry, Lanes
from kohaku_ir.layouts.views import innermost
from kohaku_ir.machine import Machine
from kohaku_ir.passes.lowering.progressions import dot, progressions
from kohaku_ir.passes.lowering.vector.nests import word_by_word
from kohaku_ir.passes.lowering.vector.ops import VectorOp

_MOST_WORDS = 65535
_MOST_MOVES = 64
_CORE_PAGE = 192

Loops = tuple[tuple[int, int, int], ...]


class Move(NamedTuple):
    """Words from a source, or zeros, to the result. Loops are (count, from stride, to stride)."""

    source: int | None
    start: int
    to: int
    loops: Loops


def moves_of(vector_op: VectorOp) -> list[Move] | None:
    """The whole vector op as moves, if it never splits a word."""
    moves: list[Move] = []
    for nest in word_by_word(vector_op):
        is_whole = nest.formula in (Formula.of(argument(0)), Formula.of(0))
        if len(moves) == _MOST_MOVES or not (
            is_whole or (_only_pads(nest.formula) and _pads_alike(vector_op))
        ):
            return None
        source, word = nest.loads[0] if nest.formula.arity else (None, ())
        start = 0 if source is None else nest.start[source] + sum(word)
        loops = [
            (loop.count, 0 if source is None else loop.strides[source], loop.strides[-1])
            for loop in nest.loops
        ]
        moves.append(Move(source, start, nest.start[-1] + sum(nest.stores[0][1]), tuple(loops)))
    return _joined(moves)


def _joined(moves: list[Move]) -> list[Move]:
    """Moves that differ only in where they start become one, whose bursts may be longer."""
    starts: dict[tuple[int | None, Loops], list[tuple[int, int]]] = {}
    for move in moves:
        starts.setdefault((move.source, move.loops), []).append((move.start, move.to))
    joined = []
    for (source, loops), some in starts.items():
        for (start, to), outer in progressions(sorted(some)):
            whole = [*loops, *((count, read, written) for count, (read, written) in outer)]
            # Scattered reads cost more than scattered writes, so it reads in address order.
            whole.sort(key=lambda loop: (loop[1] != 0, -abs(loop[1]), -abs(loop[2])))
            joined.append(Move(source, start, to, tuple(whole)))
    return joined


def _only_pads(formula: Formula) -> bool:
    masks = [Term("lanes", numbers=step.numbers) for step in formula.steps if step.kind == "lanes"]
    return len(masks) == 1 and formula == Formula.of(masks[0].select(argument(0), 0))


def _pads_alike(vector_op: VectorOp) -> bool:
    """Whether the sources have zeros in the lanes in which the result has. A cluster's results need not."""
    in_lanes = [axis for axis, table in enumerate(vector_op.result) if (table % LANES).any()]
    root = vector_op.fusion.root
    assert isinstance(root, tensor.TensorOp)
    for number, value in enumerate(root.operands):
        indices = root.index_map(number)
        if indices is None or not isinstance(innermost(vector_op.layouts[value]), Entry | Lanes):
            return False
        # Lanes in which only the source repeats an element hold no zeros.
        if not set(vector_op.layouts[value].repeats) <= set(vector_op.layout.repeats):
            return False
        if len(value.shape) != len(indices) or not all(
            np.array_equal(indices[axis].ravel(), np.arange(value.shape[axis])) for axis in in_lanes
        ):
            return False
        # A result that spreads one word's elements over several has zeros where the source has none.
        tables = vector_op.layouts[value].offsets(value.shape), vector_op.result
        if any(len({len(np.unique(each[axis] // LANES)) for each in tables}) > 1 for axis in in_lanes):
            return False
    return True


def moves_over(words: np.ndarray, distance: int | None = None) -> list[Move]:
    """Moves that write these rising words: zeros, or what is `distance` before each in the first source."""
    firsts = np.flatnonzero(np.diff(words, prepend=words[:1] - 2) > 1)
    starts, lengths = words[firsts], np.diff(firsts, append=len(words))
    moves = []
    for length in np.unique(lengths).tolist():
        for (to,), outer in progressions((start,) for start in starts[lengths == length].tolist()):
            loops = [*((count, step) for count, (step,) in outer), (length, 1)]
            if distance is None:
                moves.append(Move(None, 0, to, tuple((count, 0, step) for count, step in loops)))
            else:
                moves.append(Move(0, to - distance, to, tuple((count, step, step) for count, step in loops)))
    return moves


def move_cycles(move: Move, machine: Machine) -> float:
    """Reads and writes overlap. Each run of neighbouring words is a burst."""
    costs, words = machine.costs, math.prod(count for count, _, _ in move.loops)
    read_run, write_run = (_run(tuple((loop[0], loop[side]) for loop in move.loops)) for side in (1, 2))
    reading = 0 if move.source is None else 1 + (costs.mover_read_burst + machine.dram_latency) / read_run
    return costs.mover_command + words * max(
        costs.mover_word, reading, 1 + costs.mover_write_burst / write_run
    )


def _run(dims: Dims) -> int:
    count, stride = (simplest(dims) or ((1, 1),))[-1]
    return count if stride == 1 else 1


def write_moves(
    section: SectionBuilder,
    params: Sequence[choreo.Param],
    moves: Sequence[Move],
    site: str = choreo.MOVER,
    lookups: tuple[choreo.Lookup | None, choreo.Lookup | None] = (None, None),
) -> None:
    """The last parameter is the result. A vector core can do it too, a page at a time.

    `lookups` shift all reads, and all writes.
    """
    most = _MOST_WORDS if site == choreo.MOVER else _CORE_PAGE
    moves = _countable(moves, most)
    cuts = [_commands(move, most) for move in moves]
    words = max(
        math.prod(loop[0] for loop in move.loops[cut:]) for move, cut in zip(moves, cuts, strict=True)
    )
    passing = section.declare(
        choreo.Fifo(site, 1, words, "virtual") if site == choreo.MOVER else choreo.Fifo(site, 2, words)
    )
    reader, writer = (section.program(site, kind) for kind in ("read", "write"))
    for move, cut in zip(moves, cuts, strict=True):
        outer, inner = move.loops[:cut], move.loops[cut:]
        for program, side, start in ((reader, 1, move.start), (writer, 2, move.to)):
            with program.loops(loop[0] for loop in outer) as counters:
                dims = tuple((loop[0], loop[side]) for loop in inner)
                pattern = choreo.Pattern(
                    start + dot(counters, [loop[side] for loop in outer]),
                    simplest(dims),
                    lookup=lookups[side - 1],
                )
                if program is reader:
                    source = None if move.source is None else params[move.source]
                    program.add(*read(source, pattern, passing), choreo.Push(passing))
                else:
                    store = choreo.WriteTiles(passing, params[-1], pattern)
                    # For all that a proof knows, two writes with a lookup may meet.
                    done = choreo.Flush() if pattern.lookup is None else choreo.WriteBarrier()
                    program.add(choreo.Wait(passing), store, done, choreo.Pop(passing))
    writer.add(choreo.WriteBarrier())


def _commands(move: Move, most: int) -> int:
    """How many of its outer loops are more than one command can count."""
    counts = [loop[0] for loop in move.loops]
    return next(
        cut
        for cut in range(len(counts) + 1)
        if len(counts) - cut <= MAX_DIMS and math.prod(counts[cut:]) <= most
    )


def _countable(moves: Sequence[Move], most: int) -> list[Move]:
    """The same moves with no loop longer than a command can be."""
    done, left = [], list(moves)[::-1]
    while left:
        move = left.pop()
        at = next((k for k, loop in enumerate(move.loops) if loop[0] > most), None)
        if at is None:
            done.append(move)
            continue
        (count, source, to), before, after = move.loops[at], move.loops[:at], move.loops[at + 1 :]
        blocks, rest = divmod(count, most)
        if rest:
            skipped = count - rest
            loops = (*before, (rest, source, to), *after)
            left.append(Move(move.source, move.start + skipped * source, move.to + skipped * to, loops))
        split = ((blocks, source * most, to * most), (most, source, to))
        left.append(move._replace(loops=(*before, *split, *after)))
    return done
