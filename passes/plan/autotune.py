"""Times the schedules that the cost model ranks best on the target's cycle model, and finds the fastest."""

import functools
from collections.abc import Callable, Hashable, Sequence

import attrs

from kohaku_ir.dialects import choreo, plan
from kohaku_ir.dialects.choreo.builder import SectionBuilder
from kohaku_ir.formula import LANES
from kohaku_ir.ir.types import TensorType
from kohaku_ir.layouts import Flat
from kohaku_ir.layouts.views import Quantised
from kohaku_ir.machine import Machine, resolve_machine
from kohaku_ir.machine.hardware import plainer
from kohaku_ir.manager.context import Context, CostModel
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.module import Module
from kohaku_ir.passes.choreo.order_dispatch import order_dispatch
from kohaku_ir.passes.lowering.gemm.kind import Gemm
from kohaku_ir.passes.lowering.gemm.problems import Matmul, problem_of
from kohaku_ir.passes.lowering.gemm.schedule import GemmSchedule, tiling_of
from kohaku_ir.passes.lowering.gemm.shares import sampled_part
from kohaku_ir.passes.lowering.interface import Setting
from kohaku_ir.passes.lowering.kinds import KINDS
from kohaku_ir.passes.lowering.streams import Pair, emit_pair
from kohaku_ir.support.garbage import without_collections

DEFAULT_EFFORT = 2
_TRIALS_PER_EFFORT = 6
_GEMMS_PER_EFFORT = 1250
"""Trials of one fusion stop once they have timed this many."""
_FEWEST_TRIALS = 7
_STREAMED_WORDS = 24
"""A core's work on so many words takes as long to generate as one GEMM."""
_MOST_GEMMS = 20_000
_FAST_MEMORY = 2
WORTH_TIMING = 4000
"""Cycles below which the cost model's choice is taken as it is."""
_PROMISING = 1.3
_HANDICAP = 0.03

_GEMM = Gemm()


@attrs.frozen
class Tuner:
    machine: Machine
    cost_model: CostModel
    effort: int = DEFAULT_EFFORT

    @property
    def plain(self) -> Machine | None:
        """A machine with less, whose schedules are timed too. So more hardware is hardly ever slower."""
        return plain if self.effort and (plain := plainer(self.machine)) != self.machine else None

    def best(
        self, fusion: plan.Fusion, setting: Setting, among: Callable[[Candidate], bool] | None = None
    ) -> Candidate:
        """The fastest way for a gemm to write its result to memory."""
        candidates = list(filter(among, _GEMM.candidates(fusion, setting, self.machine)))
        trials, part = self._trials(fusion, candidates, streamed=False)
        if self.plain and _gemms(fusion, trials[0], False) * part <= _MOST_GEMMS:
            rivals = list(filter(among, _GEMM.candidates(fusion, setting, self.plain)))
            trials = list(dict.fromkeys([*trials, *self._trials(fusion, rivals, streamed=False)[0]]))
        if (
            self.effort
            and self.machine.dram_latency > _FAST_MEMORY
            and _gemms(fusion, trials[0], False) <= _MOST_GEMMS
        ):
            # The cost model is less exact for slow memory, so the choice for fast memory gets a trial too.
            fast = attrs.evolve(self, machine=resolve_machine(self.machine, _FAST_MEMORY))
            trials = list(dict.fromkeys([*trials, fast.best(fusion, setting, among)]))

        def emit(section: SectionBuilder, trial: Candidate) -> float:
            _GEMM.emit(section, fusion, trial, self.machine, part)
            return sampled_part(tiling_of(fusion, trial, streamed=False), part)

        work = fusion.signature(planned=False), part
        return self._fastest(trials, work, emit) if len(trials) > 1 else trials[0]

    def best_pair(
        self, pairs: Sequence[Pair], favourite: plan.Schedule | None = None, rivals: Sequence[Pair] = ()
    ) -> Pair:
        """The fastest of some ways to run the same two fusions, which come cheapest first.

        A favourite was the fastest with other layouts, so it alone is timed. `rivals` are for `plain`.
        """
        by_sender = {pair.sending: pair for pair in pairs}
        producer, _, consumer, receiving, operand, _ = pairs[0]
        trials, part = self._trials(producer, list(by_sender), streamed=True)
        if rivals and _gemms(producer, trials[0], True) * part <= _MOST_GEMMS:
            by_sender |= {pair.sending: pair for pair in rivals}
            others, _ = self._trials(producer, [pair.sending for pair in rivals], streamed=True)
            trials = list(dict.fromkeys([*trials, *others]))
        is_contest = len(trials) > 1
        trials = [trial for trial in by_sender if trial.schedule == favourite][:1] or trials

        def emit(section: SectionBuilder, trial: Candidate) -> float:
            emit_pair(section, by_sender[trial], self.machine, part=part)
            return sampled_part(tiling_of(producer, trial, streamed=True), part)

        work = producer.signature(planned=False), consumer.signature(planned=False), receiving, operand, part
        best = self._fastest(trials, work, emit) if is_contest else trials[0]
        return by_sender[best]._replace(sending=best)

    def _trials(
        self, fusion: plan.Fusion, candidates: Sequence[Candidate], streamed: bool
    ) -> tuple[list[Candidate], float]:
        """And the part of their tiles that they take. A large matmul is timed on a sample."""
        best, budget = candidates[0], _GEMMS_PER_EFFORT * self.effort
        if best.cycles < WORTH_TIMING or not budget:
            return [best], 1
        part = 1.0
        if isinstance(problem_of(fusion), Matmul):
            part = min(part, budget / _FEWEST_TRIALS / _gemms(fusion, best, streamed))
        trials: list[Candidate] = []
        spent = 0.0
        for candidate in _varied([each for each in candidates if each.cycles < _PROMISING * best.cycles]):
            sampled = sampled_part(tiling_of(fusion, candidate, streamed), part)
            spent += sampled * _gemms(fusion, candidate, streamed)
            if len(trials) == _TRIALS_PER_EFFORT * self.effort or spent > budget:
                break
            trials.append(candidate)
        return trials or [best], part

    def _fastest(
        self, trials: list[Candidate], work: Hashable, emit: Callable[[SectionBuilder, Candidate], float]
    ) -> Candidate:
        """`emit` says which part of the work it wrote."""
        known = _timings(work, self.machine, self.cost_model)
        for trial in trials:
            if trial not in known:
                section = SectionBuilder()
                part = emit(section, trial)
                known[trial] = round(self._time(section.finish()) / part)
        best = min(trials, key=known.__getitem__)
        return attrs.evolve(best, cycles=known[best])

    def alone(self, fusion: plan.Fusion, candidate: Candidate) -> int:
        """The cycles of a fusion that has no stream."""

        def emit(section: SectionBuilder, trial: Candidate) -> float:
            KINDS[fusion.kind].emit(section, fusion, trial, self.machine)
            return 1

        work = fusion.signature(planned=False), *(result.type for result in fusion.results[1:])
        return round(self._fastest([candidate], work, emit).cycles)

    @without_collections()
    def _time(self, section: choreo.Section) -> int:
        """The cycles of one call. Where its tensors lie hardly matters, so they take no room."""
        layouts = [Quantised(Flat(), "a") if param.dtype == "mxfp7" else Flat() for param in section.params]
        tensors = [choreo.Tensor(address=0, type=TensorType((0,), layout=layout)) for layout in layouts]
        module = Module([*tensors, section, choreo.Call(section, tuple(tensors))])
        order_dispatch(module, Context(module, self.machine))
        return self.cost_model(module, self.machine)


@functools.lru_cache(maxsize=1024)
def _timings(work: Hashable, machine: Machine, cost_model: CostModel) -> dict[Candidate, int]:
    """Where the trials of some work are kept from one compilation to the next."""
    return {}


def _gemms(fusion: plan.Fusion, candidate: Candidate, streamed: bool) -> int:
    """What a trial costs."""
    tiles, each = _GEMM.gemm_count(fusion, candidate, streamed)
    assert isinstance(candidate.schedule, GemmSchedule)
    words = candidate.schedule.tile_m * candidate.schedule.tile_n // LANES
    return tiles * (each + (words // _STREAMED_WORDS if streamed else 0))


def _varied(candidates: list[Candidate]) -> list[Candidate]:
    """The cost model errs alike on like schedules, so each one handicaps the later ones of its family."""
    seen: dict[Hashable, int] = {}
    handicapped = {}
    for candidate in candidates:
        schedule = candidate.schedule
        assert isinstance(schedule, GemmSchedule)
        family = schedule.mapping, schedule.resident, schedule.partition, schedule.halo, schedule.slides
        seen[family] = seen.get(family, 0) + 1
        handicapped[candidate] = candidate.cycles * (1 + _HANDICAP * seen[family])
    return sorted(handicapped, key=handicapped.__getitem__)
