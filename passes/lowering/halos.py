"""Writes the words that a layout has twice, once their originals are in memory."""

import functools

import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.builder import SectionBuilder
from kohaku_ir.ir.layout import Layout, Shape
from kohaku_ir.machine import Machine
from kohaku_ir.passes.lowering.vector.moves import Move, move_cycles, moves_over, write_moves


@functools.lru_cache(maxsize=1024)
def halo_moves(layout: Layout, shape: Shape) -> list[Move]:
    originals, places = layout.copies(shape)
    distances = places - originals
    return [
        move
        for distance in np.unique(distances).tolist()
        for move in moves_over(np.sort(places[distances == distance]), distance)
    ]


def halo_cycles(layout: Layout, shape: Shape, machine: Machine) -> float:
    moves = halo_moves(layout, shape)
    if not moves:
        return 0
    if machine.mover:
        return machine.costs.fence + sum(move_cycles(move, machine) for move in moves)
    each = sum(machine.core_word_cycles()) / machine.core_ports
    return machine.costs.fence + each * len(layout.copies(shape)[1])


def halo_section(layout: Layout, shape: Shape, machine: Machine) -> choreo.Section:
    """Its one parameter is the tensor. Without a mover, a core at each port takes a share."""
    section, moves = SectionBuilder(), halo_moves(layout, shape)
    tensor = section.declare(choreo.Param())
    cores = map(choreo.core_site, machine.cores_by_turns[: machine.core_ports])
    sites = [choreo.MOVER] if machine.mover else list(cores)[: len(moves)]
    for number, site in enumerate(sites):
        write_moves(section, [tensor], moves[number :: len(sites)], site)
    return section.finish()
