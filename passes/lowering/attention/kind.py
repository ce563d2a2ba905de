"""An attention as four sections for each of a few lengths. Guards pick those of the present length."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from kohaku_ir.dialects import choreo, plan, tensor
from kohaku_ir.dialects.choreo.builder import SectionBuilder
from kohaku_ir.dialects.choreo.resources import Guard
from kohaku_ir.dialects.plan.editing import fill
from kohaku_ir.dialects.plan.fusions import Kind as KindName
from kohaku_ir.dialects.prefix_attention import KEY_BLOCK, PrefixAttention
from kohaku_ir.formula import Formula, argument
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.records import record
from kohaku_ir.ir.types import TensorType
from kohaku_ir.layouts.matrices import Lanes
from kohaku_ir.machine import Machine
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.passes.lowering.attention.geometry import SCORES, WEIGHTS, Geometry
from kohaku_ir.passes.lowering.attention.products import ONES, write_scores, write_sums
from kohaku_ir.passes.lowering.interface import Kind, LookedUp, Scratch, Setting, Source, Stage, chosen
from kohaku_ir.passes.lowering.vector.kind import Vector
from kohaku_ir.passes.lowering.vector.schedule import VectorSchedule
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.integers import ceil_div

_MOST_CASES = 16
"""Each is compiled and proved, so a longer cache is read in larger steps."""
_LARGEST_HEAD = 256
_LOWEST = -65504.0
_GREATEST = Lanes(SCORES.high, None)


@record
class AttentionSchedule(plan.Schedule):
    """There is nothing to choose: the shapes decide the layouts."""

    kind: ClassVar[KindName] = "attention"

    def check(self, fusion: plan.Fusion) -> None:
        if len(fusion.ops) > 1 or not isinstance(fusion.root, PrefixAttention):
            raise KohakuError("an attention fusion holds one tensor.prefix_attention")
        if fusion.is_planned and chosen(fusion) != _candidate(fusion):
            raise KohakuError("an attention has only the layouts that kir.candidates gives")


class Attention(Kind):
    def candidates(self, fusion: plan.Fusion, setting: Setting, machine: Machine) -> list[Candidate]:
        op, candidate = _op(fusion), _candidate(fusion)
        if max(op.keys.shape[3], op.values.shape[3]) > _LARGEST_HEAD:
            raise refuse(fusion, "too-large", f"a head of a cache has at most {_LARGEST_HEAD} columns")
        return [candidate] if setting.layout in (None, candidate.layout) else []

    def preferred(self, fusion: plan.Fusion, operand: int) -> list[Layout]:
        layout = _candidate(fusion).operand_layouts[operand]
        return [] if layout is None else [layout]

    def stages(self, fusion: plan.Fusion, candidate: Candidate, machine: Machine) -> Iterator[Stage]:
        op = _op(fusion)
        g = Geometry.of(op)
        each = ceil_div(g.blocks, _MOST_CASES)
        cases = ceil_div(g.blocks, each)
        selector = LookedUp(
            op.length, np.maximum(np.arange(-1, g.blocks * KEY_BLOCK), 0) // (each * KEY_BLOCK)
        )
        for case in range(cases):
            for section, sources, macs in _steps(op, min(g.blocks, (case + 1) * each), machine):
                section.declare(Guard(section.declare(choreo.Param("index")), case, cases))
                yield Stage(section.finish(), [*sources, selector], macs)


def _op(fusion: plan.Fusion) -> PrefixAttention:
    assert isinstance(fusion.root, PrefixAttention)
    return fusion.root


def _candidate(fusion: plan.Fusion) -> Candidate:
    op = _op(fusion)
    g = Geometry.of(op)
    layouts = dict(zip(op.operands, g.operand_layouts, strict=True))
    return Candidate(AttentionSchedule(), g.result_layout, tuple(map(layouts.get, fusion.arguments)))


def _steps(
    op: PrefixAttention, blocks: int, machine: Machine
) -> Iterator[tuple[SectionBuilder, Sequence[Source], int]]:
    g = Geometry.of(op)
    shape = g.scores_shape(blocks)
    scores, weights = (Scratch(TensorType(shape, layout=layout)) for layout in (SCORES, WEIGHTS))
    greatest = Scratch(TensorType((1, *shape[1:4], 1), layout=_GREATEST))
    count = scores.type.size

    write_scores(section := SectionBuilder(), g, blocks, machine)
    yield section, [op.queries, op.keys, scores], count * op.keys.shape[3]

    score, is_visible, top = map(argument, range(3))
    s, v, t = (
        tensor.Input("", type=each)
        for each in (scores.type, TensorType((blocks, g.batch, 1, *shape[3:]), "bool", SCORES), greatest.type)
    )
    stored: dict[Op, Source] = {s: scores, v: op.visible, t: greatest}
    masked = tensor.Fused((s, v), Formula.of(is_visible.select(score, _LOWEST)))
    maximum = [masked, tensor.ReduceMax(masked, (0, 4), True)]
    exponentials = [tensor.Fused((s, v, t), Formula.of(is_visible.select((score - top).exp(), 0)))]
    for ops, lanes, result in ((maximum, (3, 4), greatest), (exponentials, (4, 4), weights)):
        inputs = ops[0].operands
        fusion = fill(plan.Fusion(tuple(inputs), "vector", type=result.type), ops, ops[-1:])
        assert result.type.layout is not None
        layouts = tuple(value.tensor_type.layout for value in inputs)
        candidate = Candidate(VectorSchedule(lanes), result.type.layout, layouts)
        reads = Vector().emit(section := SectionBuilder(), fusion, candidate, machine)
        given: dict[object, Op] = dict(zip(fusion.arguments, inputs, strict=True))
        yield section, [*(stored[given[each]] for each in reads), result], 0

    write_sums(section := SectionBuilder(), g, blocks, machine)
    yield section, [weights, op.values, ONES, op], count * op.values.shape[3]
