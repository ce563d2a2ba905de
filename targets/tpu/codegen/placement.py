"""Where sites are on the mesh, and where their buffers are in L1."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.ir.diagnostics import describe
from kohaku_ir.machine import Coord, Machine
from kohaku_ir.support.errors import KohakuWarning
from kohaku_ir.targets.tpu.codegen.actions import Action, Compute, inexpressible

_MOST_ORDERS = 24

Memory = tuple[str, str]
"""A site and a space."""


def units_of(machine: Machine) -> dict[str, Coord]:
    clusters = {choreo.cluster_site(index): at for index, at in enumerate(machine.clusters)}
    return clusters | {choreo.core_site(index): at for index, at in enumerate(machine.cores)}


def _kind(site: str) -> str:
    return site.rstrip("0123456789")


def check_sites(section: choreo.Section, machine: Machine) -> None:
    sites = [*units_of(machine), choreo.HOST, *([choreo.MOVER] if machine.mover else [])]
    spaces = {"cluster": ("a", "b", "virtual"), "core": ("local",), "mover": ("virtual",), "host": ()}
    for op in section.body:
        if isinstance(op, choreo.Engine | choreo.Fifo) and op.site not in sites:
            raise inexpressible(
                op, f"{machine.name!r} has no site {op.site!r}", f"its sites are {', '.join(sites)}"
            )
        if isinstance(op, choreo.Fifo) and (op.space not in spaces[_kind(op.site)] or op.dtype != "fp16"):
            raise inexpressible(op, f"{op.site} has no {op.dtype} buffers in the space {op.space!r}")
    for engine in section.engines:
        for op in engine.nested():
            if isinstance(op, choreo.Compute):
                needed = "cluster" if isinstance(op.function, choreo.Gemm) else "core"
                if _kind(engine.site) != needed:
                    raise inexpressible(op, f"only a {needed} runs a {type(op.function).__name__}")


def _by_memory(buffers: Iterable[choreo.Fifo]) -> dict[Memory, list[choreo.Fifo]]:
    found: dict[Memory, list[choreo.Fifo]] = defaultdict(list)
    for buffer in buffers:
        if buffer.space != "virtual" and buffer.alias is None:
            found[buffer.site, buffer.space].append(buffer)
    return found


def fitted_depths(section: choreo.Section, machine: Machine) -> dict[choreo.Fifo, int]:
    """Each buffer's pages. Double buffering is only an overlap, so it gives way where there is no room."""
    depths = {op: op.depth for op in section.body if isinstance(op, choreo.Fifo)}
    for (site, space), buffers in _by_memory(depths).items():
        room = machine.core_l1_words if space == "local" else machine.l1_banks * machine.bank_entries
        asked = used = sum(buffer.depth * buffer.page_tiles for buffer in buffers)
        for buffer in sorted(buffers, key=lambda buffer: -buffer.page_tiles):
            if used > room and buffer.depth == 2 and not any(other.alias is buffer for other in depths):
                depths[buffer], used = 1, used - buffer.page_tiles
                message = f"two pages of {buffer.page_tiles} tiles do not fit {site}; it gets one"
                warnings.warn(f"{describe(buffer)}: {message}", KohakuWarning, stacklevel=2)
        if used > room:
            largest = max(buffers, key=lambda buffer: buffer.depth * buffer.page_tiles)
            reason = f"the buffers of {site} in the space {space!r} take {asked} tiles, and it has {room}"
            raise inexpressible(largest, reason, "use fewer or smaller pages")
    return depths


def place_buffers(
    depths: Mapping[choreo.Fifo, int], actions: Iterable[Action], machine: Machine
) -> dict[choreo.Fifo, int]:
    """The first tile of each ring. A side's banks are one run of entries, but no GEMM may straddle two."""
    starts: dict[choreo.Fifo, int] = {}
    operands: defaultdict[choreo.Fifo, dict[tuple[int, int], choreo.Compute]] = defaultdict(dict)
    for action in actions:
        if isinstance(action, Compute) and isinstance(gemm := action.op.function, choreo.Gemm):
            for (buffer, tile), groups, space in zip(
                action.ins, (gemm.rows, gemm.columns), "ab", strict=True
            ):
                if buffer.space != space:
                    raise inexpressible(
                        action.op, 'a Gemm takes its first view from the space "a" and its second from "b"'
                    )
                operands[buffer.alias or buffer][tile, groups * gemm.blocks] = action.op
    for buffers in _by_memory(depths).values():
        starts |= _within_banks(
            {buffer: depths[buffer] * buffer.page_tiles for buffer in buffers}, operands, machine
        )
    return starts | {buffer: starts[buffer.alias] for buffer in depths if buffer.alias is not None}


def _within_banks(
    sizes: Mapping[choreo.Fifo, int],
    operands: Mapping[choreo.Fifo, Mapping[tuple[int, int], choreo.Compute]],
    machine: Machine,
) -> dict[choreo.Fifo, int]:
    """The rings one after another, in the first order and from the first entry that splits no operand."""
    bank, spare = machine.bank_entries, machine.l1_banks * machine.bank_entries - sum(sizes.values())
    by_size = sorted(sizes, key=lambda buffer: -sizes[buffer])
    for order in (tuple(sizes), *itertools.islice(itertools.permutations(by_size), _MOST_ORDERS)):
        starts = dict(
            zip(order, itertools.accumulate(map(sizes.__getitem__, order), initial=0), strict=False)
        )
        ranges = {(starts[b] + tile, size): op for b in order for (tile, size), op in operands[b].items()}
        if not ranges:
            return starts
        firsts, lengths = np.array(list(ranges)).T
        straddling = np.add.outer(np.arange(spare + 1), firsts) % bank + lengths > bank
        for shift in np.flatnonzero(~straddling.any(1))[:1].tolist():
            return {buffer: start + shift for buffer, start in starts.items()}
    op = list(ranges.values())[int(straddling[-1].argmax())]
    raise inexpressible(
        op, f"its operand cannot be kept within one bank of {bank} entries", "use fewer or smaller pages"
    )
