"""The careful estimates of the search. Each takes milliseconds or more, so each is made once."""

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from kohaku_ir.dialects import plan, tensor
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.op import Op
from kohaku_ir.machine import Machine
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.passes.analysis.layouts import has_every_element, has_offsets
from kohaku_ir.passes.lowering.copy import Copy, relayout_candidate, relayout_of
from kohaku_ir.passes.lowering.halos import halo_cycles
from kohaku_ir.passes.lowering.kinds import KINDS
from kohaku_ir.passes.lowering.streams import Pair, pairs_of
from kohaku_ir.passes.lowering.vector.bodies import anchor_op
from kohaku_ir.passes.lowering.vector.options import moves_lanes
from kohaku_ir.passes.plan.autotune import WORTH_TIMING, Tuner
from kohaku_ir.passes.plan.senders import stored_layouts
from kohaku_ir.support.errors import KohakuError

_COPY = Copy()
_LONGEST_TRIAL = 1_000_000
_SMALL = 20_000
"""Such a pool or relayout is mostly borders, so its estimate can be far too high. A trial of it is quick."""
_HOPE = 0.5
"""A stream can take this share of its estimate. Faster ports must not crowd it out before it has a trial."""


class Feed(NamedTuple):
    """A fusion that takes an operand from a stream, and the choices of both ends."""

    consumer: plan.Fusion
    receiving: Candidate
    operand: int
    sending: Candidate


class _PairKey(NamedTuple):
    work: Hashable
    factors: Hashable
    """The layouts that the producer reads."""
    others: Hashable
    """The layouts that the consumer reads and writes."""

    @property
    def sender(self) -> Hashable:
        return self.work, self.factors


class Estimates:
    """What the machine cannot do takes infinitely long."""

    def __init__(self, work: Mapping[Op, int], tuner: Tuner) -> None:
        """`work` is equal for fusions that compute alike."""
        self._work, self._tuner, self._machine = work, tuner, tuner.machine
        self._cycles: dict[Hashable, float] = {}
        self._guesses: dict[Hashable, float] = {}
        self._copies: dict[Hashable, plan.Fusion] = {}
        self._pairs: dict[Hashable, list[Pair]] = {}
        self._timed: dict[Hashable, Pair | None] = {}
        self._timed_alone: set[Hashable] = set()
        self._surprise: dict[Hashable, float] = {}
        """For two fusions, the cycles of their last trial over the estimate."""
        self._fastest: dict[Hashable, plan.Schedule] = {}

    def fusion(self, fusion: plan.Fusion, candidate: Candidate) -> float:
        estimate = self._timed_if_small if isinstance(anchor_op(fusion), tensor.Pool) else self._estimate
        return estimate(self._work[fusion], fusion, candidate)

    def relayout_guess(self, value: Op, source: Layout, target: Layout) -> float:
        key = value.shape, source, target
        if (guess := self._guesses.get(key)) is None:
            guess = math.inf
            if has_offsets(source, value.shape) and has_every_element(target, value.shape):
                guess = _COPY.guess(
                    self._copy(value), relayout_candidate(value, source, target), self._machine
                )
                guess += halo_cycles(target, value.shape, self._machine)
            self._guesses[key] = guess
        return guess

    def relayout(self, value: Op, source: Layout, target: Layout) -> float:
        cycles = self._timed_if_small(
            value.shape, self._copy(value), relayout_candidate(value, source, target)
        )
        return cycles + halo_cycles(target, value.shape, self._machine)

    def pair(self, feed: Feed) -> Pair | None:
        """The best way known to run the two fusions together."""
        key = self._pair_key(feed)
        if key in self._timed:
            return self._timed[key]
        if key not in self._pairs:
            self._pairs[key] = _pairs_of(feed, self._machine) or self._rivals(feed)
        return next(iter(self._pairs[key]), None)

    def pair_cycles(self, feed: Feed) -> float:
        """Untimed, it is taken to be as far off as one that sends alike, or half as far as any other."""
        key, pair = self._pair_key(feed), self.pair(feed)
        if pair is None:
            return math.inf
        if key in self._timed:
            return pair.sending.cycles
        if self._tuner.plain and key.work not in self._surprise:
            return pair.sending.cycles * _HOPE
        half = math.sqrt(self._surprise.get(key.work, 1))
        return pair.sending.cycles * self._surprise.get(key.sender, half)

    def time_pair(self, feed: Feed) -> bool:
        """Run the trials of a pair, and say whether that had not been done yet."""
        key, hoped = self._pair_key(feed), self.pair(feed)
        if key in self._timed or hoped is None:
            return False
        favourite = self._fastest.get(key.sender)
        try:
            best = self._timed[key] = self._tuner.best_pair(self._pairs[key], favourite, self._rivals(feed))
        except KohakuError:
            self._timed[key] = None
        else:
            self._surprise[key.work] = self._surprise[key.sender] = best.sending.cycles / hoped.sending.cycles
            self._fastest[key.sender] = best.sending.schedule
        return True

    def time_vector(self, fusion: plan.Fusion, candidate: Candidate, least: float) -> bool:
        """Time a fusion that takes `least` cycles or more, if it moves lanes and has not been timed yet.

        Only the back end knows how often such a kernel runs out of registers, so the estimate is rough.
        So is any estimate for a machine that has more than those to which they were fitted.
        """
        return self._time(self._work[fusion], fusion, candidate, least)

    def time_relayout(self, value: Op, source: Layout, target: Layout, least: float) -> bool:
        return self._time(value.shape, self._copy(value), relayout_candidate(value, source, target), least)

    def _time(self, work: Hashable, fusion: plan.Fusion, candidate: Candidate, least: float) -> bool:
        is_worth_it = max(least, WORTH_TIMING) <= self._estimate(work, fusion, candidate) <= _LONGEST_TRIAL
        # A trial has no indices for a lookup.
        if not is_worth_it or isinstance(anchor_op(fusion), tensor.Gather):
            return False
        is_rough = _moves_lanes(fusion, candidate) or (
            self._tuner.plain is not None and fusion.kind in ("vector", "copy")
        )
        return is_rough and self._run_trial(work, fusion, candidate)

    def _timed_if_small(self, work: Hashable, fusion: plan.Fusion, candidate: Candidate) -> float:
        if self._tuner.effort and WORTH_TIMING <= self._estimate(work, fusion, candidate) <= _SMALL:
            self._run_trial(work, fusion, candidate)
        return self._estimate(work, fusion, candidate)

    def _run_trial(self, work: Hashable, fusion: plan.Fusion, candidate: Candidate) -> bool:
        if (work, candidate) in self._timed_alone:
            return False
        self._timed_alone.add((work, candidate))
        try:
            self._cycles[work, candidate] = self._tuner.alone(fusion, candidate)
        except KohakuError:
            self._cycles[work, candidate] = math.inf
        return True

    def _rivals(self, feed: Feed) -> list[Pair]:
        return _pairs_of(feed, self._tuner.plain) if self._tuner.plain else []

    def _pair_key(self, feed: Feed) -> _PairKey:
        consumer, receiving, operand, sending = feed
        producer = consumer.inputs[operand]
        others = receiving.operand_layouts[:operand] + receiving.operand_layouts[operand + 1 :]
        work = self._work[producer], self._work[consumer], operand
        return _PairKey(work, stored_layouts(producer, sending), (receiving.layout, *others))

    def _copy(self, value: Op) -> plan.Fusion:
        if value.shape not in self._copies:
            self._copies[value.shape] = relayout_of(value, None)
        return self._copies[value.shape]

    def _estimate(self, work: Hashable, fusion: plan.Fusion, candidate: Candidate) -> float:
        if (work, candidate) not in self._cycles:
            try:
                self._cycles[work, candidate] = KINDS[fusion.kind].cycles(fusion, candidate, self._machine)
            except KohakuError:
                self._cycles[work, candidate] = math.inf
        return self._cycles[work, candidate]


def _pairs_of(feed: Feed, machine: Machine) -> list[Pair]:
    consumer, receiving, operand, sending = feed
    producer = consumer.inputs[operand]
    assert isinstance(producer, plan.Fusion)
    return pairs_of(producer, stored_layouts(producer, sending), consumer, receiving, operand, machine)


def _moves_lanes(fusion: plan.Fusion, candidate: Candidate) -> bool:
    return any(
        moves_lanes(fusion, candidate, operand, layout)
        for operand, layout in enumerate(candidate.operand_layouts)
        if layout is not None
    )
