"""The few candidates of a gemm that the search over the whole graph weighs."""

from typing import NamedTuple

import attrs

from kohaku_ir.dialects import plan
from kohaku_ir.dialects.gating import Gate
from kohaku_ir.dialects.plan.editing import outside
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.passes.analysis.host_values import is_host_packed, is_read_by_host, is_view
from kohaku_ir.passes.analysis.layouts import is_regular, is_writable, unviewed, viewed
from kohaku_ir.passes.lowering.gemm.kind import Gemm
from kohaku_ir.passes.lowering.gemm.schedule import GemmSchedule, output_of
from kohaku_ir.passes.lowering.gemm.tiling import BLOCK_DEPTH
from kohaku_ir.passes.lowering.gemm.weights.mappings import is_turned
from kohaku_ir.passes.lowering.interface import Output, Setting
from kohaku_ir.passes.plan.autotune import Tuner

_GEMM = Gemm()


class Family(NamedTuple):
    """Candidates whose results are in one form."""

    output: Output
    is_narrow: bool = False
    """A tile has 32 channels, so that a selector reads long runs of entries."""

    def holds(self, candidate: Candidate) -> bool:
        assert isinstance(candidate.schedule, GemmSchedule)
        is_narrow = self.output != "plain" and candidate.schedule.tile_n == BLOCK_DEPTH
        return self == (output_of(candidate.layout), is_narrow)


def families_of(fusion: plan.Fusion) -> list[Family]:
    """Only a gate has a use for anything but a plain result."""
    gates = [user for user in fusion.users if isinstance(user, plan.Fusion) and isinstance(user.root, Gate)]
    if (pinned := fusion.tensor_type.layout) is not None:
        return [Family(output_of(pinned)), Family(output_of(pinned), is_narrow=True)]
    if not gates:
        return [Family("plain")]
    signs = [outside(sign) for gate in gates if isinstance(gate.root, Gate) and (sign := gate.root.sign)]
    output: Output = "signed" if fusion in signs else "shuffled"
    return [Family("plain"), Family(output), Family(output, is_narrow=True)]


def gemm_choices(fusion: plan.Fusion, family: Family, tuner: Tuner) -> list[Candidate]:
    """The family's fastest, and the best of those whose layouts would spare its neighbours something."""
    setting = Setting((), (), fusion.schedule, fusion.tensor_type.layout, family.output)
    ranked = list(filter(family.holds, _GEMM.candidates(fusion, setting, tuner.machine)))
    if not ranked:
        return []
    best = tuner.best(fusion, setting, family.holds)

    def result_passes(candidate: Candidate) -> bool:
        return _passes_forward(fusion, candidate.layout)

    def operands_pass(candidate: Candidate) -> bool:
        return all(map(_passes_back, fusion.inputs, candidate.operand_layouts))

    others: dict[object, Candidate] = {}
    for candidate in ranked:
        others.setdefault(_mapping(candidate), candidate)
    others.pop(_mapping(best), None)
    if setting.schedule is None and setting.layout is None and family.output == "plain":
        for suits in (result_passes, operands_pass, lambda each: result_passes(each) and operands_pass(each)):
            if not any(map(suits, (best, *others.values()))):
                others.update(
                    (suits, each) for each in _GEMM.candidates_by_tile(fusion, tuner.machine, suits)[:1]
                )
    return [best, *(in_proportion(each, best, ranked[0]) for each in others.values())]


def in_proportion(candidate: Candidate, fastest: Candidate, hoped: Candidate) -> Candidate:
    """Its estimate on the scale of the fastest trial, where `hoped` had the best estimate of all."""
    return attrs.evolve(candidate, cycles=1 + candidate.cycles * fastest.cycles / hoped.cycles)


def _mapping(candidate: Candidate) -> str:
    assert isinstance(candidate.schedule, GemmSchedule)
    return candidate.schedule.mapping


def _passes_forward(value: Op, layout: Layout) -> bool:
    """Whether the cores can walk the layout under every view of the value."""
    pending = [(value, layout)]
    while pending:
        op, own = pending.pop()
        if not is_read_by_host(op) and not is_regular(own, op.shape):
            return False
        pending += [(user, viewed(user, own)) for user in op.users if is_view(user)]
    return True


def _passes_back(value: Op, layout: Layout | None) -> bool:
    """Whether the value's producer could write the layout, through any views between them."""
    if layout is None or is_host_packed(value) or is_turned(value):
        return True
    while is_view(value):
        value, layout = value.operands[0], unviewed(value, layout)
    return not isinstance(value, plan.Fusion) or value.kind == "gemm" or is_writable(layout, value.shape)
