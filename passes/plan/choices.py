"""Lists what each class of twins could do. Wishes for layouts travel up the graph, and offers travel down."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from kohaku_ir.dialects import plan, tensor
from kohaku_ir.dialects.tensor.state import is_written_by_machine
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.op import Op
from kohaku_ir.machine import Machine
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.passes.analysis.host_values import is_read_by_host, is_view
from kohaku_ir.passes.analysis.layouts import SPREAD, compact, is_regular, is_writable, unviewed, viewed
from kohaku_ir.passes.lowering.interface import Setting, chosen
from kohaku_ir.passes.lowering.kinds import KINDS
from kohaku_ir.passes.plan.twins import Site, Twins

_UNSCHEDULED = plan.Schedule()
"""For a value that takes no work: a view, or what the host packs in a pinned layout."""
_MOST_WISHES = 8


class Choice(NamedTuple):
    candidate: Candidate
    sends: bool = False
    """Its result goes on a stream. The candidate then says only how it reads stored operands. Its user's
    choice decides its schedule, and counts its cycles."""
    receives: int | None = None
    """The operand that comes on a stream."""


def list_choices(
    twins: Twins,
    gemms: Mapping[int, list[Candidate]],
    senders: Mapping[int, list[Candidate]],
    machine: Machine,
) -> list[list[Choice]]:
    """By class. Those of gemms are given, since they follow from the gemm alone."""
    choices: list[dict[Choice, None]] = [{} for _ in twins.first]
    for number, op in twins.first.items():
        if isinstance(op, plan.Fusion) and op.is_planned:
            choices[number] = {Choice(chosen(op)): None}
        elif number in gemms:
            sending = (Choice(each, sends=True) for each in senders.get(number, ()))
            choices[number] = dict.fromkeys((*sending, *map(Choice, gemms[number])))
    fixed = {number for number, found in enumerate(choices) if found}
    wishes: list[dict[Layout, None]] = [{} for _ in choices]
    for site in reversed(twins.sites):
        number = twins.classes[site.op]
        for operand, source in enumerate(site.operands):
            if source is not None:
                wishes[source].update(
                    dict.fromkeys(_wishes(site.op, operand, choices[number], wishes[number]))
                )

    def offer(site: Site, most: int | None) -> None:
        number = twins.classes[site.op]
        if number not in fixed:
            offered = tuple(() if source is None else _layouts(choices[source]) for source in site.operands)
            setting = Setting(offered, tuple(wishes[number])[:most], None, site.op.tensor_type.layout)
            choices[number].update(dict.fromkeys(_choices(site, setting, twins, machine)))

    for site in twins.sites:
        offer(site, _MOST_WISHES)
    first_sites = {twins.classes[site.op]: site for site in reversed(twins.sites)}
    for rare, usual in twins.rivals:
        wishes[rare] = dict.fromkeys(_layouts(choices[usual]))
        offer(first_sites[rare], None)
    return [list(found) for found in choices]


def is_first_result(op: Op) -> bool:
    """It has the layout that its fusion chooses."""
    return isinstance(op, plan.Result) and isinstance(op.of, plan.Fusion) and op.index == 0


def _layouts(choices: Iterable[Choice]) -> tuple[Layout, ...]:
    return tuple(dict.fromkeys(choice.candidate.layout for choice in choices))


def _wishes(op: Op, operand: int, choices: Collection[Choice], wishes: Iterable[Layout]) -> list[Layout]:
    """The layouts in which the op would like that operand."""
    if (
        isinstance(op, plan.Fusion)
        and op.kind == "copy"
        and isinstance(op.root, tensor.Concat | tensor.Slice)
        and not choices
    ):
        # In the result's own layout, the mover can copy it.
        return [layout for layout in wishes if is_writable(layout, op.inputs[operand].shape)]
    if isinstance(op, plan.Fusion):
        needed = [choice.candidate.operand_layouts[operand] for choice in choices]
        return [layout for layout in needed if layout is not None] or KINDS[op.kind].wishes(
            op, operand, [*wishes]
        )
    pinned = op.tensor_type.layout
    if isinstance(op, plan.Result):
        return [] if op.index else list(wishes)
    layouts = [pinned] if pinned else [] if is_read_by_host(op) else [*wishes, compact(op.shape)]
    return [
        layout
        for layout in (unviewed(op, each) for each in layouts)
        if is_writable(layout, op.operands[0].shape)
    ]


def _choices(site: Site, setting: Setting, twins: Twins, machine: Machine) -> list[Choice]:
    op = site.op
    if isinstance(op, plan.Fusion):
        candidates = KINDS[op.kind].candidates(op, setting._replace(schedule=op.schedule), machine)
        streams = [operand for operand, value in enumerate(op.inputs) if value in twins.senders]
        return [
            Choice(candidate, receives=operand)
            for operand in (None, *streams)
            for candidate in candidates
            if operand is None or candidate.operand_layouts[operand] is None
        ]
    if is_view(op):
        return [
            Choice(Candidate(_UNSCHEDULED, each, (unviewed(op, each),)))
            for each in _view_layouts(op, setting)
        ]
    if is_first_result(op):
        return [Choice(Candidate(_UNSCHEDULED, each, (each,))) for each in setting.offered[0]]
    if is_written_by_machine(op) and setting.layout is None:
        layouts = [*(each for each in setting.wanted if is_writable(each, op.shape)), compact(op.shape)]
        return [Choice(Candidate(_UNSCHEDULED, each, ())) for each in layouts]
    assert setting.layout is not None
    return [Choice(Candidate(_UNSCHEDULED, setting.layout, (None,) * len(op.operands)))]


def _view_layouts(view: Op, setting: Setting) -> list[Layout]:
    """Those that its operand offers, or that a copy of its operand could have."""
    if setting.layout is not None:
        return [setting.layout]
    offered, shape = [viewed(view, layout) for layout in setting.offered[0]], view.operands[0].shape
    if _only_the_host_reads(view):
        return offered
    copies = [*setting.wanted, compact(view.shape), viewed(view, compact(shape)), viewed(view, SPREAD)]
    layouts = [*offered, *(layout for layout in copies if is_writable(unviewed(view, layout), shape))]
    return [layout for layout in layouts if is_regular(layout, view.shape)]


def _only_the_host_reads(view: Op) -> bool:
    """Whether it reaches nothing but outputs, through views. The host unpacks any layout."""
    pending = [view]
    while pending:
        op = pending.pop()
        if not is_read_by_host(op):
            if not all(is_view(user) and user.tensor_type.layout is None for user in op.users):
                return False
            pending += op.users
    return True
