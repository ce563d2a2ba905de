"""A convolution whose tiles go straight to the vector cores, which finish them and write them once."""

import attrs
import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.builder import Program, SectionBuilder
from kohaku_ir.formula import LANES
from kohaku_ir.ir.op import Op
from kohaku_ir.layouts import Planes, Sweep
from kohaku_ir.machine import Machine
from kohaku_ir.passes.maps.boxes import MASK_WORDS
from kohaku_ir.passes.maps.jobs import Job
from kohaku_ir.passes.maps.padding import add_padding
from kohaku_ir.passes.maps.programs import Landing, MapPrograms
from kohaku_ir.passes.products.costs import Epilogue
from kohaku_ir.passes.products.forms import Form
from kohaku_ir.passes.products.problems import Convolution
from kohaku_ir.passes.products.programs import ProductPrograms
from kohaku_ir.passes.products.schedule import Schedule, Worker

CHANNELS, ROWS = 1, 2
_LEAST_PAGE = 32


def _sweep_of(form: Form) -> Sweep | None:
    """The order of the result's pixels, if tiles can be whole rows of one image."""
    conv, geometry = form.problem, form.geometry
    sweep = geometry.sweep if isinstance(geometry, Planes) else geometry
    if not isinstance(conv, Convolution) or not isinstance(sweep, Sweep) or sweep.band:
        return None
    return sweep if (conv.images, conv.groups, conv.y.stride, conv.x.stride) == (1, 1, 1, 1) else None


def _tables(job: Job, axis: int) -> list[np.ndarray]:
    return [source.tables[axis][:, 0] for source in job.sources] + [job.result[axis]]


def epilogue_of(form: Form, job: Job, product: Op, machine: Machine) -> Epilogue | None:
    """The tiles that the job could take, if any: those that are alike in all its other tensors."""
    sweep = _sweep_of(form)
    if sweep is None:
        return None
    others = [source.value is not product for source in job.sources] + [True]

    def sizes(axis: int, unit: int) -> list[int]:
        tables = [table for table, other in zip(_tables(job, axis), others, strict=True) if other]
        extent = job.shape[axis]
        return [
            size
            for size in range(unit, extent + 1, unit)
            if extent % size == 0 and all(_repeats_every(table, size) for table in tables)
        ]

    rows = tuple(
        size * sweep.pitch // 4 for size in sizes(ROWS, 1) if size * sweep.pitch // 4 < machine.bank_entries
    )
    columns = tuple(size // 4 for size in sizes(CHANNELS, LANES) if size // 4 < machine.bank_entries)
    reads = sum(source.value is not product and source.value.shape == job.shape for source in job.sources)
    room = (
        machine.core_l1_words
        - MASK_WORDS
        - 2 * _LEAST_PAGE * (1 + reads)
        - 2 * 8 * (len(job.sources) - 1 - reads)
    )
    return Epilogue(rows, columns, reads, room) if rows and columns and room > 0 else None


def _repeats_every(table: np.ndarray, size: int) -> bool:
    steps = table[size:] - table[:-size]
    return not steps.size or bool((steps == steps[0]).all() and steps[0] % LANES == 0)


def write_direct(
    section: SectionBuilder, form: Form, schedule: Schedule, job: Job, product: Op, machine: Machine
) -> None:
    """Its parameters are the product's operands, the job's other sources, and the job's result."""
    sweep = _sweep_of(form)
    assert sweep is not None
    source = [source.value for source in job.sources].index(product)
    sizes = {CHANNELS: 4 * schedule.gn, ROWS: 4 * schedule.gm // sweep.pitch}
    strides = {
        axis: [
            int(table[size] - table[0]) // LANES if size < len(table) else 0 for table in _tables(job, axis)
        ]
        for axis, size in sizes.items()
    }
    products = ProductPrograms(section, form, schedule, machine)
    tile = _first_tile(job, sizes, source, products.result.layout.offsets(job.shape))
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
            with products.each_tile(worker, program) as index:
                shifts = [
                    0 if tensor == source else index.row * down + index.column * across
                    for tensor, (down, across) in enumerate(
                        zip(strides[ROWS], strides[CHANNELS], strict=True)
                    )
                ]
                # The compute engine takes the tile itself, so that the reader can run ahead of it.
                program.add(*[*channels[worker].receive(landing), choreo.Wait(landing)] * (kind == "compute"))
                cores.write(core, kind, cores.whole(cores.plans), shifts)
                program.add(*[choreo.Pop(landing)] * (kind == "compute"))
    cores.write_shares(zeros, list(partner.values()))


def _first_tile(job: Job, sizes: dict[int, int], source: int, offsets: list[np.ndarray]) -> Job:
    def cut(tables: list[np.ndarray]) -> list[np.ndarray]:
        return [table[: sizes.get(axis)] for axis, table in enumerate(tables)]

    sources = [
        own._replace(tables=cut([table[:, None] for table in offsets] if number == source else own.tables))
        for number, own in enumerate(job.sources)
    ]
    frame = cut(job.frame)
    tile = attrs.evolve(
        job,
        shape=tuple(map(len, frame)),
        frame=frame,
        result=frame,
        weights=cut(job.weights),
        sources=sources,
    )
    tile.trace = job.trace
    return tile
