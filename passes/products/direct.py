"""A convolution whose tiles go straight to the vector cores, which finish them and write them once."""

import math
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from kohaku_ir.dialects import choreo, tensor
from kohaku_ir.dialects.choreo.builder import Program, SectionBuilder
from kohaku_ir.formula import LANES
from kohaku_ir.ir.affine import Index
from kohaku_ir.ir.op import Op
from kohaku_ir.layouts.base import ABSENT
from kohaku_ir.layouts.convolution import Planes, Strips, Sweep
from kohaku_ir.machine import Machine
from kohaku_ir.passes.maps.boxes import MASK_WORDS
from kohaku_ir.passes.maps.jobs import Job, core_of
from kohaku_ir.passes.maps.padding import add_padding
from kohaku_ir.passes.maps.programs import Landing, MapPrograms
from kohaku_ir.passes.products.costs import MOST_GROUPS, Epilogue
from kohaku_ir.passes.products.forms import Form, image_by_image
from kohaku_ir.passes.products.programs import ProductPrograms
from kohaku_ir.passes.products.schedule import Schedule, Worker
from kohaku_ir.passes.progressions import Vector, progressions

IMAGES, CHANNELS, ROWS, COLUMNS = range(4)
_LEAST_PAGE = 32


def _pitch(form: Form) -> int:
    sweep = form.geometry.sweep if isinstance(form.geometry, Planes) else form.geometry
    assert isinstance(sweep, Sweep)
    return sweep.pitch


def _tables(job: Job, axis: int) -> list[np.ndarray]:
    return [source.tables[axis][:, 0] for source in job.sources] + [job.result[axis]]


def _window(job: Job, axis: int) -> tensor.Window:
    core = core_of(job.op)
    return core.windows[axis] if isinstance(core, tensor.Pool) else tensor.Window()


def takes_tiles(op: Op, product: Op) -> bool:
    """Whether the job of `op` reads the product in a way that tiles of whole rows can serve."""
    core = core_of(op)
    if isinstance(core, tensor.MaxPool | tensor.AvgPool):
        plain = core.windows[:ROWS] == (tensor.Window(),) * ROWS and core.windows[ROWS].dilation == 1
        return plain and core.value is product
    return core is op and isinstance(op, tensor.Elementwise) and product.shape == op.shape


def direct_forms(form: Form, job: Job, product: Op, machine: Machine) -> Iterator[tuple[Form, Epilogue]]:
    """The tiles that the job could take: those that are alike in all its other tensors."""
    whole, window = image_by_image(form), _window(job, ROWS)
    if whole is None:
        return
    others = [source.value is not product for source in job.sources] + [True]

    def sizes(axis: int, unit: int) -> list[int]:
        tables = [table for table, other in zip(_tables(job, axis), others, strict=True) if other]
        extent = job.shape[axis]
        return [
            size
            for size in range(unit, min(extent, 4 * MOST_GROUPS) + 1, unit)
            if extent % size == 0 and all(_repeats_every(table, size) for table in tables)
        ]

    columns = tuple(size // 4 for size in sizes(CHANNELS, LANES))
    reads = sum(source.value is not product and source.value.shape == job.shape for source in job.sources)
    pages = _LEAST_PAGE * (1 + reads) + _LEAST_PAGE // 4 * (len(job.sources) - 1 - reads)
    room = machine.core_l1_words - MASK_WORDS - 2 * pages
    across = _window(job, COLUMNS).stride
    sideways = job.shape[COLUMNS] % 4 == 0 and product.shape[COLUMNS] == across * job.shape[COLUMNS]
    tiles: dict[Form, list[int]] = {}
    for rows in sizes(ROWS, 1) if columns and 1 in sizes(IMAGES, 1) else ():
        step, height = rows * window.stride, (rows - 1) * window.stride + window.size
        groups = height * _pitch(whole) // 4
        if groups * columns[0] > room or groups > MOST_GROUPS:
            break
        own: Form | None = whole
        if (height, window.pad[0], job.shape[ROWS] * window.stride) != (step, 0, product.shape[ROWS]):
            strips = Strips(job.shape[ROWS] // rows, height, step, window.pad[0], sideways)
            own = image_by_image(form, strips) if isinstance(core_of(job.op), tensor.MaxPool) else None
        if own is not None:
            tiles.setdefault(own, []).append(groups)
    for own, row_tiles in tiles.items():
        shrink = math.prod(job.shape[ROWS:]) / (4 * own.rows)
        yield own, Epilogue(tuple(row_tiles), columns, reads, room, shrink)


def _repeats_every(table: np.ndarray, size: int) -> bool:
    tiles = table.reshape(-1, size)
    moved = tiles - tiles[0]
    return bool((moved == moved[:, :1]).all() and not (moved % LANES).any())


def write_direct(
    section: SectionBuilder, form: Form, schedule: Schedule, job: Job, product: Op, machine: Machine
) -> None:
    """Its parameters are the product's operands, the job's other sources, and the job's result."""
    source = [source.value for source in job.sources].index(product)
    window = _window(job, ROWS)
    rows = (4 * schedule.gm // _pitch(form) - window.size) // window.stride + 1
    sizes = {IMAGES: 1, CHANNELS: 4 * schedule.gn, ROWS: rows}
    starts = {
        axis: [
            tuple(
                0 if k == source else int(t[first] - t[0]) // LANES for k, t in enumerate(_tables(job, axis))
            )
            for first in range(0, job.shape[axis], size)
        ]
        for axis, size in sizes.items()
    }
    products = ProductPrograms(section, form, schedule, machine)
    tile = _first_tile(job, sizes, source, products.result.layout.offsets(product.shape))
    cores = MapPrograms(section, tile, machine, Landing(source, schedule.gm * schedule.gn))
    zeros = add_padding(section, cores, job, machine)
    partner = dict(zip(schedule.workers, cores.core_order(), strict=False))
    channels = {
        worker: section.channel(choreo.cluster_site(worker.cluster), [cores.buffer(core, source)])
        for worker, core in partner.items()
    }

    def deliver(worker: Worker, program: Program, buffer: choreo.Fifo) -> None:
        program.add(*channels[worker].send(buffer, discard=True))

    products.write(deliver)
    for worker, core in partner.items():
        landing = cores.buffer(core, source)
        for kind in ("read", "compute", "write"):
            program = section.program(choreo.core_site(core), kind)
            order = products.tile_order(worker, (IMAGES, ROWS, CHANNELS))
            for shifts in _each_shift(program, *([starts[axis][k] for k in own] for axis, own in order)):
                # The compute engine takes the tile itself, so that the reader can run ahead of it.
                program.add(*[*channels[worker].receive(landing), choreo.Wait(landing)] * (kind == "compute"))
                cores.write(core, kind, cores.whole(cores.plans), shifts)
                program.add(*[choreo.Pop(landing)] * (kind == "compute"))
    cores.write_shares(zeros, list(partner.values()))


def _each_shift(program: Program, outer: list[Vector], *inner: list[Vector]) -> Iterator[list[Index]]:
    """Loops over the sums of one vector from each of a few lists."""
    for progression in progressions(outer):
        with program.loops(progression.counts) as counters:
            shift = progression.at(counters)
            for rest in _each_shift(program, *inner) if inner else [[0] * len(shift)]:
                yield [a + b for a, b in zip(shift, rest, strict=True)]


def _first_tile(job: Job, sizes: dict[int, int], source: int, offsets: list[np.ndarray]) -> Job:
    def cut(tables: list[np.ndarray]) -> list[np.ndarray]:
        return [table[: sizes.get(axis)] for axis, table in enumerate(tables)]

    core = core_of(job.op)
    windows = list(core.windows if isinstance(core, tensor.Pool) else [tensor.Window()] * len(offsets))
    # A tile holds every row that its windows read.
    windows[ROWS] = attrs.evolve(windows[ROWS], pad=(0, windows[ROWS].size))
    landed = []
    for window, table, size in zip(windows, offsets, job.shape, strict=True):
        index = window.positions(len(table))[:size]
        landed.append(np.where((index >= 0) & (index < len(table)), table[index % len(table)], ABSENT))
    if isinstance(core, tensor.MaxPool):
        job = _with(
            job, weights=[np.ones_like(w) if axis == ROWS else w for axis, w in enumerate(job.weights)]
        )
    sources = [
        own._replace(tables=cut(landed if k == source else own.tables)) for k, own in enumerate(job.sources)
    ]
    frame = cut(job.frame)
    shape = tuple(map(len, frame))
    return _with(job, shape=shape, frame=frame, result=frame, weights=cut(job.weights), sources=sources)


def _with(job: Job, **changes: Any) -> Job:
    changed = attrs.evolve(job, **changes)
    changed.trace = job.trace
    return changed
