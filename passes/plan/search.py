"""The search over the whole graph: one choice for each class of twins, for the fewest cycles in all.

Costs lie on fusions, which depend on the layouts that they read, and on edges, where a copy may be needed.
All start as quick, low guesses. Whatever the cheapest selection uses is then estimated with care, and the
selection is made again, until it uses nothing that is only guessed. Then it is timed in the same way.
"""

import itertools
from collections.abc import Callable, Iterator

import attrs
import numpy as np

from kohaku_ir.dialects import plan
from kohaku_ir.dialects.tensor.state import State
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.passes.lowering.halos import halo_cycles
from kohaku_ir.passes.lowering.kinds import KINDS
from kohaku_ir.passes.lowering.streams import Pair
from kohaku_ir.passes.lowering.vector.options import moves_lanes
from kohaku_ir.passes.plan.autotune import Tuner
from kohaku_ir.passes.plan.choices import Choice, is_first_result, list_choices
from kohaku_ir.passes.plan.cost_tables import CostTable
from kohaku_ir.passes.plan.estimates import Estimates, Feed
from kohaku_ir.passes.plan.gemm_choices import Family, families_of, gemm_choices
from kohaku_ir.passes.plan.insert_relayouts import is_packed_anew
from kohaku_ir.passes.plan.selection import Outcome, cheapest
from kohaku_ir.passes.plan.senders import sending_choices
from kohaku_ir.passes.plan.twins import Site, Twins

_INCONSISTENT = 1e16
_JOINT_OPERANDS = 2
_WORTH_A_TRIAL = 0.02
"""The share of all cycles from which a fusion on the cores is timed."""
_ROLLING_CYCLES, _ROLLING_CYCLES_AN_ELEMENT = 300, 0.15
"""About a tenth of one pass of the cores over a value."""


class Search:
    def __init__(self, twins: Twins, tuner: Tuner) -> None:
        self._twins, self._tuner, self._machine = twins, tuner, tuner.machine
        self._estimates = Estimates(twins.work, tuner)
        fusions = {
            n: op for n, op in twins.first.items() if isinstance(op, plan.Fusion) and not op.is_planned
        }
        gemms = {number: op for number, op in fusions.items() if op.kind == "gemm"}
        self._families = {
            number: {
                family: gemm_choices(op, family, attrs.evolve(tuner, effort=0)) for family in families_of(op)
            }
            for number, op in gemms.items()
        }
        """Each gemm's candidates. A family is timed only once it is picked, and not if it feeds a stream."""
        for number, families in self._families.items():
            if not any(families.values()):
                message = f"no tile of this contraction fits the clusters of {self._machine.name!r}"
                raise refuse(gemms[number], "too-large", message)
        written = {number: next(itertools.chain(*each.values())) for number, each in self._families.items()}
        self._senders = sending_choices(twins, written, self._machine)
        for number, rivals in sending_choices(twins, written, tuner.plain).items() if tuner.plain else ():
            self._senders[number] = list(dict.fromkeys([*self._senders[number], *rivals]))
        self._timed: set[tuple[int, Family]] = set()
        self._choices: list[list[Choice]] = []
        self._picks: list[int] = []
        self._cycles = 0.0

    def run(self) -> None:
        self._select()
        while self._tuner.effort and self._time_picks():
            self._select()

    def choice(self, op: Op) -> Choice:
        number = self._twins.classes[op]
        return self._choices[number][self._picks[number]]

    def candidate(self, op: Op) -> Candidate:
        """Its choice, with the layouts of the operands that it reads as they come."""
        candidate = self.choice(op).candidate
        layouts = tuple(
            self.choice(value).candidate.layout if layout is None and value in self._twins.classes else layout
            for value, layout in zip(op.operands, candidate.operand_layouts, strict=True)
        )
        return attrs.evolve(candidate, operand_layouts=layouts)

    def pair(self, consumer: plan.Fusion) -> Pair | None:
        feed = self._feed(consumer)
        return feed and self._estimates.pair(feed)

    def _feed(self, op: Op) -> Feed | None:
        operand = self.choice(op).receives
        if operand is None or not isinstance(op, plan.Fusion):
            return None
        return Feed(op, self.candidate(op), operand, self.choice(op.inputs[operand]).candidate)

    def _select(self) -> None:
        gemms = {number: list(itertools.chain(*each.values())) for number, each in self._families.items()}
        self._choices = list_choices(self._twins, gemms, self._senders, self._machine)
        costs = [cost for site in self._twins.sites for cost in self._costs(site)]
        costs += [self._rolling_cost(*pair) for pair in self._twins.rivals]
        costs += self._assignment_costs()
        sizes, changed = list(map(len, self._choices)), True
        outcomes: dict[int, Outcome] = {}
        while changed:
            factors = [cost.factor() for cost in costs]
            self._picks = cheapest(sizes, factors, outcomes)
            changed = sum(cost.refine(self._picks) for cost in costs) > 0
        self._cycles = sum(each.costs[tuple(self._picks[node] for node in each.nodes)] for each in factors)

    def _time_picks(self) -> bool:
        """Run the trials that the picks still lack, and say whether there were any."""
        timed = False
        for site in self._twins.sites:
            op, choice, number = site.op, self.choice(site.op), self._twins.classes[site.op]
            if number in self._families and not choice.sends:
                timed |= self._time_gemm(site)
            elif feed := self._feed(op):
                timed |= self._estimates.time_pair(feed)
            else:
                timed |= self._time_on_the_cores(site)
        return timed

    def _time_gemm(self, site: Site) -> bool:
        number, op = self._twins.classes[site.op], site.op
        assert isinstance(op, plan.Fusion)
        family = max(self._families[number], key=lambda each: each.holds(self.choice(op).candidate))
        if (number, family) in self._timed:
            return self._time_on_the_cores(site)
        self._timed.add((number, family))
        self._families[number][family] = gemm_choices(op, family, self._tuner)
        return True

    def _time_on_the_cores(self, site: Site) -> bool:
        """The site's fusion, and the copies of its operands."""
        op, least = site.op, _WORTH_A_TRIAL * self._cycles / site.count
        timed = False
        if isinstance(op, plan.Fusion) and op.kind != "gemm":
            timed = self._estimates.time_vector(op, self.candidate(op), least)
        for value, needed in zip(op.operands, self.choice(op).candidate.operand_layouts, strict=True):
            given = self.choice(value).candidate.layout if value in self._twins.classes else needed
            if needed and given and given != needed and not is_packed_anew(value, needed):
                timed |= self._estimates.time_relayout(value, given, needed, least)
        return timed

    def _costs(self, site: Site) -> Iterator[CostTable]:
        op, number = site.op, self._twins.classes[site.op]
        stored = {operand: source for operand, source in enumerate(site.operands) if source is not None}
        for operand, source in stored.items():
            yield self._edge_cost(site, operand, source)
        if not isinstance(op, plan.Fusion):
            return
        choices = self._choices[number]
        halos = np.array([self._halo_cycles(op, choice) for choice in choices])
        if halos.any():
            yield CostTable((number,), halos, site.count)
        guesses = np.array([self._own_guess(op, choice, site) for choice in choices])
        if op.kind == "gemm":
            yield CostTable((number,), guesses, site.count)
            return
        # Streams and the largest operands are weighed with the fusion, and the others each on its own.
        by_size = sorted(
            stored, key=lambda k: (op.inputs[k] not in self._twins.senders, -op.inputs[k].tensor_type.size)
        )
        reads = {
            operand: self._read_guesses(op, operand, choices, self._choices[stored[operand]])
            for operand in stored
        }
        joint, apart = by_size[:_JOINT_OPERANDS], by_size[_JOINT_OPERANDS:]
        # A guess is far too low where lanes move, or a stream is received, and about right elsewhere.
        families = np.array([0 if choice.receives is None else 1 + choice.receives for choice in choices])
        for axes, operand in enumerate(joint):
            between = tuple(range(1, 1 + axes))
            moves = _lane_moves(op, operand, choices, self._choices[stored[operand]])
            guesses = guesses[..., None] + np.expand_dims(reads[operand], between)
            families = 2 * families[..., None] + np.expand_dims(moves, between)
        minor = [CostTable((number, stored[operand]), reads[operand], site.count) for operand in apart]
        yield from minor
        nodes = (number, *(stored[operand] for operand in joint))

        def estimate() -> float:
            feed = self._feed(op)
            if feed is None:
                return self._estimates.fusion(op, self.candidate(op))
            # The estimate of a pair knows nothing of a wasteful layout, and the guess does.
            hoped = float(guesses[tuple(self._picks[node] for node in nodes)])
            return max(self._estimates.pair_cycles(feed), hoped)

        yield CostTable(nodes, guesses, site.count, estimate, families, minor)

    def _halo_cycles(self, fusion: plan.Fusion, choice: Choice) -> float:
        if fusion.kind == "gemm" or KINDS[fusion.kind].writes_copies(choice.candidate):
            return 0
        return halo_cycles(choice.candidate.layout, fusion.shape, self._machine)

    def _own_guess(self, fusion: plan.Fusion, choice: Choice, site: Site) -> float:
        """Its cycles without reading what other fusions wrote."""
        candidate = choice.candidate
        return candidate.cycles + sum(
            KINDS[fusion.kind].read_cycles(fusion, candidate, operand, layout, self._machine)
            for operand, layout in enumerate(candidate.operand_layouts)
            if layout is not None and site.operands[operand] is None
        )

    def _read_guesses(
        self, fusion: plan.Fusion, operand: int, choices: list[Choice], sources: list[Choice]
    ) -> np.ndarray:
        def guess(choice: Choice, layout: Layout) -> float:
            if choice.receives == operand:
                return 0
            return KINDS[fusion.kind].read_cycles(fusion, choice.candidate, operand, layout, self._machine)

        return _by_layout(guess, operand, choices, sources)

    def _assignment_costs(self) -> Iterator[CostTable]:
        """A state's next value is copied into the state's layout."""
        classes = self._twins.classes
        alike: dict[tuple[int, int], list[Op]] = {}
        for state in classes:
            op = state.assignment if isinstance(state, State) else None
            if op is not None and op.value in classes and classes[op.value] != classes[state]:
                alike.setdefault((classes[state], classes[op.value]), []).append(op.value)
        for nodes, values in alike.items():

            def guess(state: Choice, writer: Choice, value: Op = values[0]) -> float:
                return self._estimates.relayout_guess(value, writer.candidate.layout, state.candidate.layout)

            yield CostTable(nodes, _table(guess, *(self._choices[node] for node in nodes)), len(values))

    def _rolling_cost(self, rare: int, usual: int) -> CostTable:
        """What it is worth that a first or last layer chooses as the others do, and so rolls with them."""
        worth = _ROLLING_CYCLES + _ROLLING_CYCLES_AN_ELEMENT * self._twins.first[rare].tensor_type.size

        def cost(first: Choice, second: Choice) -> float:
            reads_alike = (
                not first.sends or first.candidate.operand_layouts == second.candidate.operand_layouts
            )
            return 0 if first.candidate.layout == second.candidate.layout and reads_alike else worth

        return CostTable((rare, usual), _table(cost, self._choices[rare], self._choices[usual]), 1)

    def _edge_cost(self, site: Site, operand: int, source: int) -> CostTable:
        """The copy that an operand needs if it is not written as it is read."""
        op, value, number = site.op, site.op.operands[operand], self._twins.classes[site.op]

        def guess(reader: Choice, writer: Choice) -> float:
            if writer.sends != (reader.receives == operand):
                return _INCONSISTENT
            given, needed = writer.candidate.layout, reader.candidate.operand_layouts[operand]
            if needed is None or needed == given or is_packed_anew(value, needed):
                return 0
            return (
                _INCONSISTENT if is_first_result(op) else self._estimates.relayout_guess(value, given, needed)
            )

        def estimate() -> float:
            needed = self.choice(op).candidate.operand_layouts[operand]
            assert needed is not None
            return self._estimates.relayout(value, self.choice(value).candidate.layout, needed)

        return CostTable(
            (number, source),
            _table(guess, self._choices[number], self._choices[source]),
            site.count,
            estimate,
        )


def _lane_moves(
    fusion: plan.Fusion, operand: int, choices: list[Choice], sources: list[Choice]
) -> np.ndarray:
    def moves(choice: Choice, layout: Layout) -> bool:
        return moves_lanes(fusion, choice.candidate, operand, layout)

    return _by_layout(moves, operand, choices, sources).astype(int)


def _by_layout(
    cost: Callable[[Choice, Layout], float], operand: int, choices: list[Choice], sources: list[Choice]
) -> np.ndarray:
    """A table over both ends of an operand, for a cost that depends only on the layout that is read."""
    numbers: dict[Layout, int] = {}
    columns = [numbers.setdefault(source.candidate.layout, len(numbers)) for source in sources]
    table = np.zeros((len(choices), len(numbers)))
    for row, choice in zip(table, choices, strict=True):
        needed = choice.candidate.operand_layouts[operand]
        row[:] = cost(choice, needed) if needed else [cost(choice, layout) for layout in numbers]
    return table[:, columns]


def _table(cost: Callable[[Choice, Choice], float], rows: list[Choice], columns: list[Choice]) -> np.ndarray:
    return np.array([[cost(row, column) for column in columns] for row in rows], float)
