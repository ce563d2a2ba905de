"""One distinct section as rounds whose addresses are still to be filled in."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeGuard

from kohaku_ir.dialects import choreo
from kohaku_ir.machine import Coord, Machine
from kohaku_ir.machine.ports import PORT_FLITS
from kohaku_ir.support.garbage import without_collections
from kohaku_ir.targets.tpu.codegen.actions import (
    Action,
    Compute,
    Drain,
    Load,
    Move,
    Place,
    Store,
    Tick,
    Words,
)
from kohaku_ir.targets.tpu.codegen.aliases import Aliases
from kohaku_ir.targets.tpu.codegen.clusters import Clusters
from kohaku_ir.targets.tpu.codegen.cores import Cores
from kohaku_ir.targets.tpu.codegen.linearize import Linearizer
from kohaku_ir.targets.tpu.codegen.mover import move
from kohaku_ir.targets.tpu.codegen.placement import check_sites, fitted_depths, place_buffers
from kohaku_ir.targets.tpu.codegen.rounds import Round, rounds_of
from kohaku_ir.targets.tpu.codegen.stream import Stream

_FEW_WORDS = 16
"""As many as a bias has."""


class Template(NamedTuple):
    rounds: list[Round]
    constants: list[tuple[float, ...]]
    unfenced: list[Coord]
    """The ports whose queues may still hold its writes when its last round ends."""


@without_collections()
def template_of(
    section: choreo.Section,
    firsts: Sequence[tuple[int, int]],
    trips: Mapping[choreo.Trip, int],
    machine: Machine,
) -> Template:
    check_sites(section, machine)
    section.require_unrollable()
    depths, aliases = fitted_depths(section, machine), Aliases(section, firsts)
    actions = _handovers_last(Linearizer(section, depths, trips, aliases).run())
    starts = place_buffers(depths, actions, machine)
    stream = Stream(machine, aliases)
    clusters, cores = Clusters(stream, actions, starts), Cores(stream, actions, starts, depths)

    def settle() -> None:
        cores.flush()
        clusters.close()

    stream.settle = settle
    emitted: Action | None = None
    preloaded = False
    for number, action in enumerate(actions):
        if isinstance(action, Load):
            (clusters if action.op.buffer.holds_entries else cores).load(action)
            continue
        written = action.words if isinstance(action, Store) else getattr(action, "to", None)
        if isinstance(written, Words) and aliases.is_read(written):
            clusters.fetch_all_of(aliases.tensor_of(written))
            cores.fetch_all_of(aliases.tensor_of(written))
        if isinstance(action, Tick):
            if not preloaded:
                cores.preload()
            preloaded = True
            stream.items.append(action)
        elif isinstance(action, Store):
            cores.store(action)
        elif isinstance(action, Move):
            move(stream, action)
        elif isinstance(action, Drain):
            if not isinstance(written, Words):
                # The host is about to wait for a core, so the clusters that hand over next fetch now too.
                for handover in _handovers_from(actions, number):
                    clusters.fetch_during_sweep(handover.site)
                cores.expect(action)
            if action is not emitted:
                clusters.drain(action)
        elif isinstance(action.op.function, choreo.Kernel):
            cores.compute(action)
        else:
            following = _following(actions, number, aliases)
            emitted = following if clusters.sweep(number, action, following) else None
    stream.items.append(Tick())
    cores.flush()
    clusters.finish()
    # Only a host that can drive the mover can poll.
    rounds = rounds_of(stream.items, machine, runs_on=machine.mover and not _could_deadlock(actions, machine))
    return Template(rounds, cores.constants, stream.unfenced_ports())


def _could_deadlock(actions: Sequence[Action], machine: Machine) -> bool:
    """If clusters drifted apart. A follower that lags stops its port, and cores' reads then fill that."""
    loads = [action for action in actions if isinstance(action, Load)]
    has_followers = any(len(load.places) > 1 for load in loads)
    clusters, cores = (Counter(map(machine.port_of, units)) for units in (machine.clusters, machine.cores))
    few = min([_FEW_WORDS, *((PORT_FLITS - 1 - clusters[port]) // count for port, count in cores.items())])
    return has_followers and any(not load.op.buffer.holds_entries and load.tiles > few for load in loads)


def _is_handover(action: Action) -> TypeGuard[Drain]:
    return isinstance(action, Drain) and isinstance(action.to, Place)


def _handovers_from(actions: Sequence[Action], start: int) -> Iterator[Drain]:
    for number in range(start, len(actions)):
        action = actions[number]
        if not _is_handover(action):
            return
        yield action


def _handovers_last(actions: Sequence[Action]) -> list[Action]:
    """A drain to a core makes the host wait for that core, so other clusters' GEMMs should go first."""
    ordered: list[Action] = []
    held: list[Drain] = []
    for action in actions:
        if _is_handover(action):
            held.append(action)
            continue
        if isinstance(action, Compute) and isinstance(action.op.function, choreo.Gemm):
            may_pass = all(drain.site != action.site for drain in held)
        else:
            may_pass = isinstance(action, Load) and action.op.buffer.holds_entries
        if not may_pass:
            ordered += held
            held = []
        ordered.append(action)
    return ordered + held


def _following(actions: Sequence[Action], number: int, aliases: Aliases) -> Drain | None:
    """The next action, loads aside, if it drains to a tensor that nothing here reads."""
    action = next(
        (actions[k] for k in range(number + 1, len(actions)) if not isinstance(actions[k], Load)), None
    )
    if isinstance(action, Drain) and isinstance(action.to, Words):
        return None if aliases.is_read(action.to) else action
    return None
