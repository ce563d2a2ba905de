"""Joins the programs of two fusions by a stream."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from kohaku_ir.dialects import choreo, plan
from kohaku_ir.dialects.choreo.builder import Program, SectionBuilder
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.layout import Layout
from kohaku_ir.machine import Machine
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.passes.lowering.interface import Source
from kohaku_ir.passes.lowering.kinds import KINDS

Route = tuple[tuple[int, int], ...]


class Pair(NamedTuple):
    """Two fusions and how each runs. The producer's result is the consumer's input number `operand`."""

    producer: plan.Fusion
    sending: Candidate
    consumer: plan.Fusion
    receiving: Candidate
    operand: int
    depth: int


def emit_pair(
    section: SectionBuilder, pair: Pair, machine: Machine, route: Route = (), part: float = 1
) -> list[Source]:
    """The section's parameters are what is returned, and then the consumer's result."""
    producer, sending, consumer, receiving, operand, depth = pair
    sender = KINDS[producer.kind].sender(section, producer, sending, machine, part)
    receiver = KINDS[consumer.kind].receiver(section, consumer, receiving, operand, sender, depth, machine)
    cores = dict(route or default_route(sender.clusters, machine))
    if not cores.keys() >= set(sender.clusters):
        raise refuse(
            producer,
            "unsupported",
            f"its stream's route needs a core for each of the clusters {sender.clusters}",
        )
    channels = {
        cluster: section.channel(choreo.cluster_site(cluster), [receiver.landing(cores[cluster])])
        for cluster in sender.clusters
    }

    def deliver(cluster: int, program: Program, buffer: choreo.Fifo) -> None:
        program.add(*channels[cluster].send(buffer, discard=True))

    sender.write(deliver)
    for cluster, channel in channels.items():
        receiver.write(cores[cluster], channel, cluster)
    receiver.finish([cores[cluster] for cluster in sender.clusters])
    return [*sender.reads, *receiver.reads]


def default_route(clusters: list[int], machine: Machine) -> Route:
    return tuple(zip(clusters, machine.cores_by_turns, strict=False))


def pairs_of(
    producer: plan.Fusion,
    given: Sequence[Layout | None],
    consumer: plan.Fusion,
    receiving: Candidate,
    operand: int,
    machine: Machine,
) -> list[Pair]:
    """The ways to feed that operand of the consumer by a stream, the cheapest first."""
    intake = KINDS[consumer.kind].intake(consumer, receiving, operand, machine)
    if intake is None:
        return []
    before = receiving.operand_layouts
    return [
        Pair(
            producer,
            sending,
            consumer,
            attrs.evolve(
                receiving, operand_layouts=(*before[:operand], sending.layout, *before[operand + 1 :])
            ),
            operand,
            KINDS[producer.kind].stream_depth(producer, sending, intake),
        )
        for sending in KINDS[producer.kind].sending_candidates(producer, given, intake, machine)
    ]
