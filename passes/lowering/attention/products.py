"""An attention's two products. Each cluster takes some of the heads, one block of keys at a time."""

import itertools
from collections.abc import Iterator

import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.builder import Program, SectionBuilder, read
from kohaku_ir.dialects.choreo.resources import ENTRY_WORDS
from kohaku_ir.ir.affine import Index
from kohaku_ir.layouts.digits import Exact
from kohaku_ir.machine import Machine, mxfp7
from kohaku_ir.passes.lowering.attention.geometry import KEY_GROUPS, Geometry
from kohaku_ir.passes.lowering.interface import Table

ONES = Table(np.eye(mxfp7.LANES, 1, dtype=np.float32).repeat(mxfp7.BLOCK, 1)[None], Exact("b"))
"""As one more column of values, it sums the weights as the clusters have rounded them."""

_WORDS = ENTRY_WORDS["fp16"]


def write_scores(section: SectionBuilder, g: Geometry, blocks: int, machine: Machine) -> None:
    """Its parameters are the queries, the keys and the scores."""
    queries, keys, scores = (section.declare(choreo.Param()) for _ in range(3))
    rows, block, tile = g.groups * g.depth, KEY_GROUPS * g.depth, g.groups * KEY_GROUPS
    for site, matrices in _shares(g, machine):
        a, b, out = _buffers(section, site, rows, block, tile)
        reader, computer, writer = (section.program(site, kind) for kind in ("read", "compute", "write"))
        with reader.loops([len(matrices), g.tiles]) as (m, t):
            matrix = m + matrices.start
            reader.add(*read(queries, _entries(matrix * g.tiles + t, rows), a), choreo.Push(a))
            with reader.loops([blocks]) as (k,):
                reader.add(*read(keys, _entries(matrix * g.blocks + k, block), b), choreo.Push(b))
        with computer.loops([len(matrices) * g.tiles]):
            computer.add(choreo.Wait(a))
            with computer.loops([blocks]):
                computer.add(choreo.AcquireAcc(tile), choreo.Wait(b))
                computer.add(_product(choreo.Gemm(g.groups, KEY_GROUPS, g.depth), a, b), choreo.Pop(b))
                _hand_over(computer, out)
            computer.add(choreo.Pop(a))
        with writer.loops([len(matrices) * g.tiles, blocks]) as (t, k):
            _store(writer, out, scores, (k * g.matrices + matrices.start) * g.tiles + t)
        writer.add(choreo.WriteBarrier())


def write_sums(section: SectionBuilder, g: Geometry, blocks: int, machine: Machine) -> None:
    """Its parameters are the weights, the values, `ONES` and the result."""
    weights, values, ones, result = (
        section.declare(choreo.Param(dtype)) for dtype in ("fp16", "fp16", "mxfp7", "fp16")
    )
    tile = g.groups * (g.columns + 1)
    for site, matrices in _shares(g, machine):
        a, b, out = _buffers(section, site, g.groups, g.columns + 1, tile)
        reader, computer, writer = (section.program(site, kind) for kind in ("read", "compute", "write"))
        with reader.loops([len(matrices), g.tiles, blocks]) as (m, t, k):
            matrix = m + matrices.start
            reader.add(*read(weights, _entries((k * g.matrices + matrix) * g.tiles + t, g.groups), a))
            reader.add(
                choreo.Push(a),
                choreo.Reserve(b),
                choreo.ReadTiles(values, _entries(matrix * g.blocks + k, g.columns), b),
                choreo.ReadTiles(ones, choreo.Pattern.run(0, ENTRY_WORDS["mxfp7"]), b, g.columns),
                choreo.ReadBarrier(),
                choreo.Push(b),
            )
        with computer.loops([len(matrices) * g.tiles]):
            computer.add(choreo.AcquireAcc(tile))
            with computer.loops([blocks]):
                computer.add(choreo.Wait(a), choreo.Wait(b))
                computer.add(
                    _product(choreo.Gemm(g.groups, g.columns + 1), a, b), choreo.Pop(a), choreo.Pop(b)
                )
            _hand_over(computer, out)
        with writer.loops([len(matrices) * g.tiles]) as (t,):
            _store(writer, out, result, matrices.start * g.tiles + t)
        writer.add(choreo.WriteBarrier())


def _shares(g: Geometry, machine: Machine) -> Iterator[tuple[str, range]]:
    """Reading is the limit, so the first few clusters are each on a port of their own."""
    by_turns = machine.clusters_by_turns[: g.matrices]
    each, extra = divmod(g.matrices, len(by_turns))
    ends = itertools.accumulate((each + 1 if k < extra else each for k in range(len(by_turns))), initial=0)
    for cluster, (start, stop) in zip(by_turns, itertools.pairwise(ends), strict=True):
        yield choreo.cluster_site(cluster), range(start, stop)


def _buffers(section: SectionBuilder, site: str, a: int, b: int, tile: int) -> list[choreo.Fifo]:
    buffers = (
        choreo.Fifo(site, 2, a, "a"),
        choreo.Fifo(site, 2, b, "b"),
        choreo.Fifo(site, 1, tile, "virtual"),
    )
    return [section.declare(buffer) for buffer in buffers]


def _entries(page: Index, count: int) -> choreo.Pattern:
    return choreo.Pattern.run(page * count * _WORDS, count * _WORDS)


def _product(gemm: choreo.Gemm, a: choreo.Fifo, b: choreo.Fifo) -> choreo.Compute:
    return choreo.Compute(gemm, (choreo.View(a), choreo.View(b)))


def _hand_over(program: Program, out: choreo.Fifo) -> None:
    program.add(
        choreo.Reserve(out), choreo.PackAcc(out, out.page_tiles), choreo.Push(out), choreo.ReleaseAcc()
    )


def _store(program: Program, out: choreo.Fifo, tensor: choreo.Param, tile: Index) -> None:
    pattern = choreo.Pattern.run(tile * out.page_tiles, out.page_tiles)
    program.add(choreo.Wait(out), choreo.WriteTiles(out, tensor, pattern), choreo.Flush(), choreo.Pop(out))
