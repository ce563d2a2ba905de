"""Cuts a vector op into nests: loop nests over groups that all need the same formula.

A group is the few indices of an axis that share words. Groups differ at borders and ragged ends.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from kohaku_ir.formula import LANES, Formula, Term, argument
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.layout import ABSENT
from kohaku_ir.machine import Machine
from kohaku_ir.passes.lowering.progressions import Progression, Vector, progressions
from kohaku_ir.passes.lowering.vector.ops import VectorOp
from kohaku_ir.passes.lowering.vector.words import Load, Word, WordGroup

MASK_WORDS = 32
"""Words of a core's L1 that are left to the back end, for the constants of a kernel."""
_FRAMING_WORDS = 32
"""Program words that are left to it for transfers and set-up."""
_MOST_RUNS = 16
"""A kernel that is too long for a core's program memory takes several runs."""
_RARE = 0.1
"""The share of groups, as at a border, whose kernels may be long."""


class AxisRun(NamedTuple):
    """Equal groups of one axis. Vectors hold a word for each source, and then one for the result."""

    group: WordGroup
    starts: Progression


class NestLoop(NamedTuple):
    axis: int
    count: int  # type: ignore[assignment]  # It hides a method of tuples.
    strides: Vector


class LoopNest(NamedTuple):
    formula: Formula
    loads: tuple[Load, ...]
    stores: tuple[Load, ...]
    """The first result counts as the tensor after the sources."""
    start: Vector
    loops: tuple[NestLoop, ...]

    @property
    def written(self) -> list[int]:
        return sorted({tensor for tensor, _ in self.stores})

    @property
    def groups(self) -> int:
        return math.prod(loop.count for loop in self.loops)


class Task(NamedTuple):
    """A nest that stores results. In a reduction it follows nests that accumulate for each of its groups."""

    nest: LoopNest
    accumulate: tuple[LoopNest, ...] = ()


@functools.lru_cache(maxsize=4096)
def program_words(formula: Formula) -> int:
    """About how long the program for one register of groups is."""
    scalars = {(kind, numbers) for kind, _, numbers in formula.steps if kind in ("const", "rotate")}
    costs = {"const": 0, "div": 2, "lt": 3, "eq": 3, "exp2": 3}
    return sum(costs.get(step.kind, 1) for step in formula.steps) + len(formula.results) + 2 * len(scalars)


def program_room(machine: Machine) -> int:
    return machine.core_program_words - _FRAMING_WORDS


def tasks_of(vector_op: VectorOp, machine: Machine, is_repeated: bool = False) -> list[Task]:
    """Groups that hold whole words of the sources if their kernels fit, else groups of one result word.

    The tasks for a tile are repeated, so even a rare kernel must leave room for the others.
    """
    axes, tolerated = range(len(vector_op.shape)), 0 if is_repeated else _RARE
    room = program_room(machine) * _MOST_RUNS

    def fits(nest: LoopNest) -> bool:
        masks = sum(step.kind == "lanes" for step in nest.formula.steps)
        return program_words(nest.formula) <= room and masks <= MASK_WORDS

    # A group of a reduction has one accumulator, so it may be wide only along the reduced axes.
    if merged := () if vector_op.lookup else vector_op.reduce.axes if vector_op.reduce else axes:
        runs = [axis_runs(vector_op, axis, axis in merged) for axis in axes]
        tasks, heavy, most_heavy = [], 0, tolerated * _groups(vector_op, runs)
        for task in _tasks(vector_op, runs):
            nests = [task.nest, *task.accumulate]
            # A wide group has more values than there are registers, so some are computed twice.
            heavy += sum(
                each.groups for each in nests if program_words(each.formula) > program_room(machine) // 2
            )
            if heavy > most_heavy or not all(map(fits, nests)):
                break
            tasks.append(task)
        else:
            return tasks
    tasks = list(_tasks(vector_op, [axis_runs(vector_op, axis, merge=False) for axis in axes]))
    nests = [nest for task in tasks for nest in (task.nest, *task.accumulate)]
    if all(map(fits, nests)):
        return tasks
    longest = max(program_words(nest.formula) for nest in nests)
    raise refuse(
        vector_op.fusion,
        "too-large",
        f"one word of it takes a vector program of about {longest} words, and the limit is {room}",
        "split it into smaller ops, or use a smaller window",
    )


def _groups(vector_op: VectorOp, runs: Sequence[Sequence[AxisRun]]) -> int:
    """Those of all the nests that `_tasks` would give."""
    counts = [sum(math.prod(run.starts.counts) for run in along) for along in runs]
    if vector_op.reduce is None:
        return math.prod(counts)
    return math.prod(counts) + math.prod(
        n for axis, n in enumerate(counts) if axis not in vector_op.reduce.axes
    )


def typical_nest(vector_op: VectorOp) -> tuple[LoopNest, int]:
    """The one with the most groups, and the elements in a group. It is far quicker to find than all."""
    axes = range(len(vector_op.shape))
    merged = vector_op.reduce.axes if vector_op.reduce else axes
    runs = [
        max(axis_runs(vector_op, axis, axis in merged), key=lambda run: math.prod(run.starts.counts))
        for axis in axes
    ]
    (task,) = _tasks(vector_op, [[run] for run in runs])
    return (*task.accumulate, task.nest)[0], math.prod(len(run.group.frame) for run in runs)


def word_by_word(vector_op: VectorOp) -> Iterator[LoopNest]:
    """The nests of groups of one result word, made one at a time."""
    runs = [axis_runs(vector_op, axis, merge=False) for axis in range(len(vector_op.shape))]
    return (task.nest for task in _tasks(vector_op, runs))


def _contents(*tables: np.ndarray | None) -> Hashable:
    return tuple(None if table is None else (table.shape, table.tobytes()) for table in tables)


@attrs.frozen
class _Axis:
    """The tables of one axis of a vector op. The search meets the same ones in many ops."""

    frame: np.ndarray = attrs.field(eq=_contents)
    result: np.ndarray = attrs.field(eq=_contents)
    weights: np.ndarray = attrs.field(eq=_contents)
    tables: list[np.ndarray] = attrs.field(eq=lambda tables: _contents(*tables))
    bits: list[np.ndarray | None] = attrs.field(eq=lambda tables: _contents(*tables))
    further: tuple[int, ...]


def axis_runs(vector_op: VectorOp, axis: int, merge: bool) -> list[AxisRun]:
    tables = [source.tables[axis] for source in vector_op.sources]
    bits = [source.bits[axis] if source.bits else None for source in vector_op.sources]
    own = vector_op.frame[axis], vector_op.result[axis], vector_op.weights[axis]
    return _runs(_Axis(*own, tables, bits, tuple(vector_op.further)), merge)


@functools.lru_cache(maxsize=2048)
def _runs(axis: _Axis, merge: bool) -> list[AxisRun]:
    frame, weights, tables, bits = axis.frame, axis.weights, axis.tables, axis.bits
    labels = frame // LANES
    for written in axis.further:
        labels = _least_among(tables[written][:, 0] // LANES, labels)
    for table in tables if merge else ():
        labels = _merged(labels, table)
    by_shape: dict[bytes, tuple[WordGroup, list[Vector]]] = {}
    for members in _indices_by_label(labels):
        own = [table[members] for table in (*tables, frame[:, None])]
        starts = [first_word(table) for table in own]
        *sources, places = (
            np.where(t < ABSENT // 2, ABSENT, t - LANES * s) for t, s in zip(own, starts, strict=True)
        )
        positions = tuple(None if table is None else table[members] for table in bits)
        group = WordGroup(places[:, 0], tuple(sources), weights[members], positions)
        key = b"".join(t.tobytes() for t in (places, *sources, group.weights, *positions) if t is not None)
        starts[-1] = int(axis.result[members].min()) // LANES
        by_shape.setdefault(key, (group, []))[1].append(tuple(starts))
    return [AxisRun(group, found) for group, vectors in by_shape.values() for found in progressions(vectors)]


def first_word(table: np.ndarray) -> int:
    present = table[table > ABSENT // 2]
    return int(present.min()) // LANES if present.size else 0


def _indices_by_label(labels: np.ndarray) -> list[np.ndarray]:
    """The indices with each label, in the order of their first."""
    parts: dict[int, list[int]] = {}
    for index, label in enumerate(labels.tolist()):
        parts.setdefault(label, []).append(index)
    return list(map(np.array, parts.values()))


def _merged(labels: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Join the groups whose middle taps read the same word, unless that makes one wider than a word."""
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
    _, part = np.unique(keys, return_inverse=True)
    least = np.full(len(keys), np.iinfo(np.int64).max)
    np.minimum.at(least, part, values)
    return np.asarray(least[part])


def _tasks(vector_op: VectorOp, runs: Sequence[Sequence[AxisRun]]) -> Iterator[Task]:
    def whole(word: Word, total: Term) -> Term:
        return word.padded(vector_op.trace(word), 0)

    reduce = vector_op.reduce
    if reduce is None:
        for chosen in itertools.product(*runs):
            yield Task(_nest(vector_op, chosen, whole))
        return

    def finish(word: Word, total: Term) -> Term:
        return word.padded(reduce.finish(word, total), 0)

    def accumulate(word: Word, total: Term) -> Term:
        return reduce.combine(total, vector_op.trace(word))

    for kept in itertools.product(
        *(along[:1] if axis in reduce.axes else along for axis, along in enumerate(runs))
    ):
        choices = [runs[axis] if axis in reduce.axes else [run] for axis, run in enumerate(kept)]
        steps = tuple(
            _nest(vector_op, chosen, accumulate)._replace(stores=()) for chosen in itertools.product(*choices)
        )
        last = [_first_index(run) if axis in reduce.axes else run for axis, run in enumerate(kept)]
        yield Task(_nest(vector_op, last, finish, vector_op.layout.repeats), steps)


def _first_index(run: AxisRun) -> AxisRun:
    return AxisRun(run.group.first(), Progression(run.starts.start))


def _nest(
    vector_op: VectorOp,
    runs: Sequence[AxisRun],
    trace: Callable[[Word, Term], Term],
    repeats: Sequence[int] | None = None,
) -> LoopNest:
    """Tracing is slow, and the search meets the same groups in many layouts and tiles."""
    groups, repeats = [run.group for run in runs], repeats or vector_op.frame_repeats
    known = _traces(
        (vector_op.work, trace.__name__, *repeats),
        tuple((source.repeats, source.bit_count) for source in vector_op.sources),
        tuple(_contents(group.frame, group.weights, *group.sources, *group.bits) for group in groups),
    )
    if not known:
        known.append(_traced(vector_op, groups, trace, repeats))
    start = tuple(
        map(sum, zip((0,) * (len(vector_op.sources) + 1), *(run.starts.start for run in runs), strict=True))
    )
    loops = tuple(NestLoop(axis, *loop) for axis, run in enumerate(runs) for loop in run.starts.loops)
    return LoopNest(*known[0], start, loops)


_Traced = tuple[Formula, tuple[Load, ...], tuple[Load, ...]]
"""A formula, its loads and its stores."""


@functools.lru_cache(maxsize=4096)
def _traces(work: Hashable, sources: Hashable, groups: Hashable) -> list[_Traced]:
    """Where one is kept. Unlike a vector op, these arguments keep no module alive."""
    return []


def _traced(
    vector_op: VectorOp, groups: list[WordGroup], trace: Callable[[Word, Term], Term], repeats: Sequence[int]
) -> _Traced:
    """`trace` is also given the sum so far, which starts as the argument after the loads."""
    loads: dict[Load, int] = {}
    source_repeats = [source.repeats for source in vector_op.sources]
    source_bits = [source.bit_count for source in vector_op.sources]
    total = last = Term("arg")
    stores: dict[Load, Term] = {}
    for members in itertools.product(*(_indices_by_label(group.frame // LANES) for group in groups)):
        word = Word(groups, members, repeats, source_repeats, source_bits, loads)
        place = tuple(
            int(group.frame[index[0]]) // LANES for group, index in zip(groups, members, strict=True)
        )
        stores[len(vector_op.sources), place] = last = trace(word, last)
        for source, further in vector_op.further.items():
            store, share = word.share_of(source, further(word))
            stores[store] = stores[store] + share if store in stores else share
    terms = [last] if vector_op.reduce else stores.values()
    total.numbers = argument(len(loads)).numbers
    return Formula.of(*terms), tuple(loads), tuple(stores)
