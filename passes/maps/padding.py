"""Writes the words of a result that hold no element, which its readers rely on being zero."""

import functools

import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.access import MAX_DIMS, simplest, walk
from kohaku_ir.dialects.choreo.builder import SectionBuilder, read
from kohaku_ir.formula import LANES, Formula
from kohaku_ir.layouts.base import Layout, Shape
from kohaku_ir.machine import Machine
from kohaku_ir.passes.maps.boxes import Box, Loop
from kohaku_ir.passes.maps.jobs import Job, layout_of
from kohaku_ir.passes.maps.programs import MapPrograms, Plan
from kohaku_ir.passes.progressions import progressions


def add_padding(section: SectionBuilder, cores: MapPrograms, job: Job, machine: Machine) -> list[Plan]:
    """Give the work to the mover. On a machine without one, return it as plans for the cores."""
    patterns = _padding_of(layout_of(job.op), job.op.shape)
    if not machine.mover:
        return [cores.add_box(_zero_box(pattern, len(job.sources))) for pattern in patterns]
    if patterns:
        _zero_by_mover(section, cores.params[cores.result], patterns)
    return []


def _padding_of(layout: Layout, shape: Shape) -> list[choreo.Pattern]:
    empty = np.ones(layout.elements(shape) // LANES, np.int8)
    words = (np.unique(table // LANES) for table in layout.offsets(shape))
    empty[functools.reduce(np.add.outer, words, np.zeros((), np.int64))] = 0
    starts, ends = np.flatnonzero(np.diff(empty, prepend=0, append=0)).reshape(-1, 2).T
    patterns = []
    for length in np.unique(ends - starts).tolist():
        for start, loops in progressions((start,) for start in starts[ends - starts == length].tolist()):
            dims = simplest((*((count, step[0]) for count, step in loops), (length, 1)))
            patterns += [
                choreo.Pattern(start[0] + shift, dims[-MAX_DIMS:])
                for shift in walk(dims[:-MAX_DIMS]).tolist()
            ]
    return patterns


def _zero_by_mover(section: SectionBuilder, tensor: choreo.Param, patterns: list[choreo.Pattern]) -> None:
    zeros = section.declare(
        choreo.Fifo(choreo.MOVER, 1, max(pattern.words for pattern in patterns), "virtual")
    )
    reader, writer = (section.program(choreo.MOVER, kind) for kind in ("read", "write"))
    for pattern in patterns:
        reader.add(*read(None, choreo.Pattern(0, ((pattern.words, 0),)), zeros), choreo.Push(zeros))
        writer.add(
            choreo.Wait(zeros), choreo.WriteTiles(zeros, tensor, pattern), choreo.Flush(), choreo.Pop(zeros)
        )
    writer.add(choreo.WriteBarrier())


def _zero_box(pattern: choreo.Pattern, sources: int) -> Box:
    assert isinstance(pattern.base, int)
    unread = (0,) * sources
    loops = tuple(Loop(0, count, (*unread, stride)) for count, stride in pattern.dims)
    return Box(Formula.of(0), (), ((0,),), (*unread, pattern.base), loops)
