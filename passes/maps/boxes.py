"""Cuts a job into boxes: loop nests over cells that all need the same formula.

A cell is the few indices of an axis that share words. Cells differ at borders and ragged ends.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kohaku_ir.formula import LANES, Formula, Term, argument
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.layouts.base import ABSENT
from kohaku_ir.machine import Machine
from kohaku_ir.passes.maps.jobs import Job, layout_of
from kohaku_ir.passes.maps.words import AxisCell, Load, Word
from kohaku_ir.passes.progressions import Progression, Vector, progressions

MASK_WORDS = 32
"""Words of a core's L1 that are left to the back end, for the constants of a kernel."""
_FRAMING_WORDS = 32
"""Program words that are left to it for transfers and set-up."""
_MOST_RUNS = 16
"""A kernel that is too long for a core's program memory takes several runs."""


class Run(NamedTuple):
    """Equal cells of one axis. Vectors hold a word for each source, and then one for the result."""

    cell: AxisCell
    starts: Progression


class Loop(NamedTuple):
    axis: int
    count: int  # type: ignore[assignment]  # It hides a method of tuples.
    strides: Vector


class Box(NamedTuple):
    formula: Formula
    loads: tuple[Load, ...]
    stores: tuple[tuple[int, ...], ...]
    start: Vector
    loops: tuple[Loop, ...]


class Task(NamedTuple):
    """A box that stores results. In a reduction it follows boxes that accumulate for each of its cells."""

    box: Box
    accumulate: tuple[Box, ...] = ()


def program_words(formula: Formula) -> int:
    """About how long the program for one register of cells is."""
    scalars = {(kind, numbers) for kind, _, numbers in formula.steps if kind in ("const", "rotate")}
    costs = {"const": 0, "div": 2, "lt": 3, "eq": 3, "exp2": 3}
    return sum(costs.get(step.kind, 1) for step in formula.steps) + len(formula.results) + 2 * len(scalars)


def program_room(machine: Machine) -> int:
    return machine.core_program_words - _FRAMING_WORDS


def tasks_of(job: Job, machine: Machine) -> list[Task]:
    """Cells that hold whole words of the sources if their kernels fit, else cells of one result word."""
    axes = range(len(job.shape))
    # A cell of a reduction has one accumulator, so it may be wide only along the reduced axes.
    for merge in (() if job.lookup else job.reduce.axes if job.reduce else axes, ()):
        tasks = list(_tasks(job, [axis_runs(job, axis, axis in merge) for axis in axes]))
        # A wide cell has more values than there are registers, so some are computed twice.
        room = program_room(machine) // 2 if merge else program_room(machine) * _MOST_RUNS
        boxes = [box for task in tasks for box in (task.box, *task.accumulate)]
        if all(
            program_words(box.formula) <= room
            and sum(step.kind == "lanes" for step in box.formula.steps) <= MASK_WORDS
            for box in boxes
        ):
            return tasks
    longest = max(program_words(box.formula) for box in boxes)
    raise refuse(
        job.op,
        "too-large",
        f"one word of it takes a vector program of about {longest} words, and the limit is {room}",
        "split it into smaller ops, or use a smaller window",
    )


def word_by_word(job: Job) -> Iterator[Box]:
    """The boxes of cells of one result word, made one at a time."""
    runs = [axis_runs(job, axis, merge=False) for axis in range(len(job.shape))]
    return (task.box for task in _tasks(job, runs))


def axis_runs(job: Job, axis: int, merge: bool) -> list[Run]:
    frame, weights = job.frame[axis], job.weights[axis]
    tables = [source.tables[axis] for source in job.sources]
    labels = frame // LANES
    for table in tables if merge else ():
        labels = _merged(labels, table)
    by_shape: dict[bytes, tuple[AxisCell, list[Vector]]] = {}
    for members in _groups(labels):
        own = [table[members] for table in (*tables, frame[:, None])]
        starts = [_first_word(table) for table in own]
        *sources, places = (
            np.where(t < ABSENT // 2, ABSENT, t - LANES * s) for t, s in zip(own, starts, strict=True)
        )
        cell = AxisCell(places[:, 0], tuple(sources), weights[members])
        key = b"".join(table.tobytes() for table in (places, *sources, cell.weights))
        starts[-1] = int(job.result[axis][members].min()) // LANES
        by_shape.setdefault(key, (cell, []))[1].append(tuple(starts))
    return [Run(cell, found) for cell, vectors in by_shape.values() for found in progressions(vectors)]


def _first_word(table: np.ndarray) -> int:
    present = table[table > ABSENT // 2]
    return int(present.min()) // LANES if present.size else 0


def _groups(labels: np.ndarray) -> list[np.ndarray]:
    """The indices with each label, in the order of their first."""
    order = np.argsort(labels, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    return sorted(groups, key=lambda group: group[0])


def _merged(labels: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Join the cells whose middle taps read the same word, unless that makes one wider than a word."""
    lowest = np.where(table > ABSENT // 2, table, -ABSENT).min(axis=1)
    middle = table[:, table.shape[1] // 2]
    anchors = np.where(middle > ABSENT // 2, middle, lowest) // LANES
    if (table == table[0, 0]).all():
        return labels
    anchors = np.where(lowest == -ABSENT, ABSENT + np.arange(len(labels)), anchors)
    joined = labels
    for _ in range(LANES):
        spread = _least_among(labels, _least_among(anchors, joined))
        if (spread == joined).all():
            return joined if np.unique(joined, return_counts=True)[1].max() <= LANES else labels
        joined = spread
    return labels


def _least_among(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each index, the least value among the indices with its key."""
    _, group = np.unique(keys, return_inverse=True)
    least = np.full(len(keys), np.iinfo(np.int64).max)
    np.minimum.at(least, group, values)
    return np.asarray(least[group])


def _tasks(job: Job, runs: Sequence[Sequence[Run]]) -> Iterator[Task]:
    reduce = job.reduce
    if reduce is None:
        for chosen in itertools.product(*runs):
            yield Task(_box(job, chosen, lambda word, _: word.padded(job.trace(word), 0)))
        return

    def finish(word: Word, total: Term) -> Term:
        return word.padded(reduce.finish(word, total), 0)

    def accumulate(word: Word, total: Term) -> Term:
        return reduce.combine(total, job.trace(word))

    for kept in itertools.product(
        *(along[:1] if axis in reduce.axes else along for axis, along in enumerate(runs))
    ):
        choices = [runs[axis] if axis in reduce.axes else [run] for axis, run in enumerate(kept)]
        steps = tuple(
            _box(job, chosen, accumulate)._replace(stores=()) for chosen in itertools.product(*choices)
        )
        last = [_first_index(run) if axis in reduce.axes else run for axis, run in enumerate(kept)]
        yield Task(_box(job, last, finish, layout_of(job.op).repeats), steps)


def _first_index(run: Run) -> Run:
    cell = run.cell
    first = AxisCell(cell.frame[:1], tuple(table[:1] for table in cell.sources), cell.weights[:1])
    return Run(first, Progression(run.starts.start))


def _box(
    job: Job, runs: Sequence[Run], trace: Callable[[Word, Term], Term], repeats: Sequence[int] | None = None
) -> Box:
    """`trace` is also given the sum so far, which starts as the argument after the loads."""
    cells = [run.cell for run in runs]
    loads: dict[Load, int] = {}
    source_repeats = [source.repeats for source in job.sources]
    total = Term("arg")
    stores = []
    terms: list[Term] = []
    for members in itertools.product(*(_groups(cell.frame // LANES) for cell in cells)):
        word = Word(cells, members, repeats or job.frame_repeats, source_repeats, loads)
        terms.append(trace(word, terms.pop() if job.reduce and terms else total))
        stores.append(
            tuple(int(cell.frame[index[0]]) // LANES for cell, index in zip(cells, members, strict=True))
        )
    total.numbers = argument(len(loads)).numbers
    start = tuple(
        map(sum, zip((0,) * (len(job.sources) + 1), *(run.starts.start for run in runs), strict=True))
    )
    loops = tuple(Loop(axis, *loop) for axis, run in enumerate(runs) for loop in run.starts.loops)
    return Box(Formula.of(*terms), tuple(loads), tuple(stores), start, loops)
