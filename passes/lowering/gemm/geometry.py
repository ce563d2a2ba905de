"""The borders and pitches of an activation that convolutions read."""

import math
from collections.abc import Sequence
from typing import Literal

import attrs

from kohaku_ir.dialects import plan
from kohaku_ir.dialects.plan.editing import outside
from kohaku_ir.layouts.bands import Bands
from kohaku_ir.layouts.convolution import PixelOrder, Planes
from kohaku_ir.passes.analysis.host_values import is_host_packed
from kohaku_ir.passes.lowering.gemm.problems import Convolution, problem_of
from kohaku_ir.support.integers import ceil_div, round_up

_LEAST_FILLED = 0.75
"""The share of the lanes that whole or half images must fill to be worth it."""
_WIDEST_TILE = 64
"""A longer row is made divisible, so that a part of it fits a vector core."""


def neighbours(fusion: plan.Fusion) -> list[Convolution]:
    """The convolutions that should agree with this fusion's on one geometry, its own among them.

    They read one of its activations with the same step, or join a sum with one that does.
    """
    fusions, found = [fusion], []
    for each in fusions:
        for number, conv in _images_read(each).items():
            found.append(conv)
            value = outside(each.inputs[number])
            for user in () if is_host_packed(value) else value.users:
                if isinstance(user, plan.Fusion) and user.kind == "gemm" and user not in fusions:
                    read = _images_read(user).items()
                    if any(user.inputs[k] is value and step_of(other) == step_of(conv) for k, other in read):
                        fusions.append(user)
    return found


def _images_read(fusion: plan.Fusion) -> dict[int, Convolution]:
    problem = problem_of(fusion)
    return problem.images_read if isinstance(problem, Convolution) else {}


def step_of(conv: Convolution) -> tuple[int, int]:
    return conv.y.step, conv.x.step


def slack_of(rows: int) -> int:
    """The most groups that tiles may add to so many, in a layout that several schedules share."""
    return max(8, rows // 16)


def planes_for(conv: Convolution, others: Sequence[Convolution]) -> Planes:
    """One layout that serves the convolution and the others."""
    convs = [conv, *others]
    lead = _lead(convs)
    rows, pitch = max(each.y.length(lead[0]) for each in convs), max(each.x.length(lead[1]) for each in convs)
    planes = Planes(PixelOrder(rows, round_up(pitch, 4)), step_of(conv), lead, 0)
    block = math.prod(planes.step) * planes.sub_plane(conv.images) // 4
    slack = slack_of(conv.images * rows * planes.sweep.pitch // 4)
    return attrs.evolve(planes, tail=slack + 1 + block * max(each.missing_blocks for each in convs))


def bands_for(conv: Convolution, others: Sequence[Convolution]) -> Bands:
    """One layout that serves the convolution and the others, and that the machine can write."""
    convs = [conv, *others]
    lead, cuts = _lead(convs), cuts_for(conv.images)
    band = ceil_div(max(max(each.y.size, each.y.count) for each in convs), cuts)
    rows = lead[0] + band + max(max(0, *each.y.shifts) for each in convs)
    pitch = max(each.x.length(lead[1]) for each in convs)
    sweep = PixelOrder(rows, round_up(pitch, ceil_div(pitch, _WIDEST_TILE)), band, cuts=cuts)
    bands = Bands(sweep, step_of(conv), lead, 1, 0)
    plane = bands.sub_plane(conv.images)
    missing = max(math.prod(step_of(each)) * plane * each.missing_blocks for each in convs)
    return attrs.evolve(bands, tail=slack_of(plane) + sweep.pitch + missing)


def packed_bands(conv: Convolution) -> Bands:
    """The least that serves the convolution alone. Only the host packs it."""
    y, x, cuts = conv.y, conv.x, cuts_for(conv.images)
    band = ceil_div(y.count, cuts)
    sweep = PixelOrder(band + y.lead + max(0, *y.shifts), x.length(x.lead), band, cuts=cuts)
    return Bands(sweep, step_of(conv), (y.lead, x.lead), 1, 0)


def cuts_for(images: int) -> Literal[1, 2, 4]:
    """Into how many bands an image is cut. Every cut needs a halo."""
    if images >= _LEAST_FILLED * round_up(images, 4):
        return 1
    return 2 if images >= _LEAST_FILLED * round_up(images, 2) else 4


def _lead(convs: Sequence[Convolution]) -> tuple[int, int]:
    return max(conv.y.lead for conv in convs), max(conv.x.lead for conv in convs)


def serves(layout: Planes | Bands, conv: Convolution) -> bool:
    """Whether every tap that leaves the image meets a zero of the border."""
    (y_lead, x_lead), order, y = layout.lead, layout.sweep, conv.y
    if layout.step != step_of(conv) or y_lead < y.lead or x_lead < conv.x.lead or order.sideways:
        return False
    if isinstance(layout, Bands):
        is_high_enough = order.cuts * order.band >= y.count and order.rows >= y_lead + order.band + max(
            0, *y.shifts
        )
    else:
        is_high_enough = order.rows >= y.length(y_lead) and order == PixelOrder(
            order.rows, round_up(order.pitch, 4)
        )
    return is_high_enough and order.pitch >= conv.x.length(x_lead)
