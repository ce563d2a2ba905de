"""Puts ops into a region, and takes them out again."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from kohaku_ir.dialects.gating import Gate
from kohaku_ir.dialects.plan.fusions import Fusion, Kind
from kohaku_ir.dialects.plan.regions import Argument, Region, Result, Yield
from kohaku_ir.dialects.prefix_attention import PrefixAttention
from kohaku_ir.dialects.tensor import Movement
from kohaku_ir.dialects.tensor.contraction import Contraction
from kohaku_ir.dialects.windows import WindowOp
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.support.errors import KohakuError

RegionT = TypeVar("RegionT", bound=Region)


def fill(region: RegionT, members: Sequence[Op], results: Sequence[Op]) -> RegionT:
    """Give a new region copies of the members as its body."""
    arguments = [region.body.append(Argument(type=v.tensor_type.with_layout(None))) for v in region.inputs]
    copies: dict[Op, Op] = dict(zip(region.inputs, arguments, strict=True))
    for member in members:
        copies[member] = region.body.append(member.copy({used: copies[used] for used in member.operands}))
    region.body.append(Yield(tuple(copies[value] for value in results)))
    return region


def outer_operands(members: Sequence[Op]) -> list[Op]:
    """What the members use of the rest of the module, each once."""
    inside = set(members)
    return list(dict.fromkeys(used for member in members for used in member.operands if used not in inside))


def outline(
    rewriter: Rewriter, members: Sequence[Op], make: Callable[..., RegionT], results: Sequence[Op] = ()
) -> RegionT:
    """Replace the members by one region. It stands where the last stood, and by default gives its value."""
    last, results = members[-1], results or members[-1:]
    kind, first = last.type if len(results) == 1 else None, results[0]
    region = make(outer_operands(members), type=kind, origin=first.origin, location=first.location)
    rewriter.insert(fill(region, members, results), after=last)
    for index, value in reversed(list(enumerate(results))):
        picked: Op = region
        if len(results) > 1:
            picked = rewriter.insert(Result(region, index, type=value.type), after=region)
        for user in [user for user in value.users if user not in members]:
            rewriter.replace_operand(user, value, picked)
    for member in reversed(members):
        rewriter.erase(member)
    return region


def dissolve(rewriter: Rewriter, region: Region) -> list[Op]:
    """Replace a region by the ops in its body, which it returns."""
    copies: dict[Op, Op] = dict(zip(region.arguments, region.inputs, strict=True))
    for inner in region.ops:
        copy = inner.copy({used: copies[used] for used in inner.operands})
        copies[inner] = rewriter.insert(copy, before=region)
    inlined, results = [copies[inner] for inner in region.ops], [copies[value] for value in region.yielded]
    if region.type is not None:
        rewriter.replace(region, results[0])
        return inlined
    for user in region.users:
        assert isinstance(user, Result)
        rewriter.replace(user, results[user.index])
    rewriter.erase(region)
    return inlined


def outside(value: Op) -> Op:
    """What a value is outside any region: itself, or what an argument is given."""
    while isinstance(value, Argument):
        value = value.given
    return value


def fuse(rewriter: Rewriter, ops: Sequence[Op], results: Sequence[Op] = ()) -> Fusion:
    """Replace the ops, given in order, by a fusion. Its results are by default the last alone."""
    inside, results = set(ops), results or ops[-1:]
    if not ops or not all(op in results or inside.issuperset(op.users) for op in ops):
        raise KohakuError("a fusion takes one or more ops, of which only its results are used by others")
    fusion = outline(rewriter, ops, functools.partial(Fusion, kind=_kind_of(ops)), results)
    for value in fusion.yielded:
        rewriter.update(value, type=value.tensor_type.with_layout(None))
    if fusion.kind == "gemm" and len(fusion.inputs) == 1:
        # A value that is multiplied by itself is still read twice, in two layouts.
        (first,) = fusion.arguments
        second = rewriter.insert(first.copy(), after=first)
        rewriter.update(fusion, inputs=fusion.inputs * 2)
        for user in first.users:
            rewriter.update(user, **{user.operand_fields[1]: second})
    return fusion


def _kind_of(ops: Sequence[Op]) -> Kind:
    if any(isinstance(op, Contraction) for op in ops):
        return "gemm"
    if isinstance(ops[0], WindowOp):
        return "window"
    if isinstance(ops[0], PrefixAttention):
        return "attention"
    moves = isinstance(ops[0], Gate) or (isinstance(ops[0], Movement) and ops[0].index_map(0) is not None)
    return "copy" if len(ops) == 1 and moves else "vector"
