"""Passes that steer a plan at random, as a user's search might."""

import re

import numpy as np

import kohaku_ir as kir
from kohaku_ir.layouts import ConvEntry, Entry, Flat, Tile
from kohaku_ir.layouts.matrices import Lanes
from support.lowering_judge import check_lowering
from support.random_graphs import random_graph, relative_error

_CONTRACTIONS = ("conv", "conv_transpose", "matmul")
_REFUSAL = re.compile(r"(tile_[mnk]|halo|resident)=.*(must|limit)")
_OTHERS = ("unary", "binary", "pool", "reduce", "softmax", "norm", "transpose", "slice", "pad", "concat")


def model(seed):
    """A random model in which about half of the ops are contractions."""
    kinds = (*_CONTRACTIONS * 3, *_OTHERS, "reshape", "embedding")
    return random_graph(
        seed, ops=2 + seed % 3, kinds=kinds, extent=(9, 20, 70)[seed % 3], most_elements=12_000
    )


def _pick(rng, options):
    return options[rng.integers(len(options))]


def with_random_candidates(seed):
    def pin_candidates(module, ctx):
        rng = np.random.default_rng(seed)
        for fusion in module.walk("plan.fusion"):
            if rng.random() < 0.8:
                ctx.rewriter.update(fusion, schedule=_pick(rng, kir.candidates(fusion, ctx)).schedule)

    return kir.default_pipeline().insert_after("form-fusions", pin_candidates)


def _edited(rng, schedule):
    fields = {}
    for name, unit in (("tile_m", 4), ("tile_n", 4), ("tile_k", 32)):
        size = getattr(schedule, name)
        sizes = [size, 2 * size, max(unit, size // 2 // unit * unit), unit * int(rng.integers(1, 12))]
        fields[name] = _pick(rng, [0, size + 1, 4096] if rng.random() < 0.03 else sizes)
    if rng.random() < 0.2:
        fields["resident"] = _pick(rng, ["none", "a", "b"])
    if rng.random() < 0.2:
        fields["halo"] = 4 * int(rng.integers(20))
    return schedule.replace(**fields)


def with_random_tiles(seed):
    def edit_tiles(module, ctx):
        rng = np.random.default_rng(seed)
        for fusion in module.walk("plan.fusion"):
            if fusion.kind == "gemm":
                schedule = _pick(rng, kir.candidates(fusion, ctx)).schedule
                ctx.rewriter.update(fusion, schedule=_edited(rng, schedule))

    return kir.default_pipeline().insert_after("form-fusions", edit_tiles)


def _layouts(rng, shape):
    groups, blocks = rng.integers(1, 6, 2).tolist()
    axes = [None, *range(len(shape))]
    found = [Flat(), Lanes(_pick(rng, axes), _pick(rng, axes))]
    if len(shape) == 2:
        grid = -(-shape[0] // (4 * groups)), -(-shape[1] // (4 * blocks))
        found += [Entry(groups, blocks), Tile(grid, groups, blocks)]
    if len(shape) == 3:
        found.append(ConvEntry())
    return found


def with_random_layouts(seed):
    def pin_layouts(module, ctx):
        rng = np.random.default_rng(seed)
        for op in list(module.body):
            if op.name != "tensor.output" and op.type.dtype == "float32" and rng.random() < 0.4:
                layout = _pick(rng, _layouts(rng, op.shape))
                ctx.rewriter.update(op, type=op.type.with_layout(layout))

    return kir.default_pipeline().insert_before("form-fusions", pin_layouts)


STEERINGS = {"candidates": with_random_candidates, "tiles": with_random_tiles, "layouts": with_random_layouts}


def judge(seed, how):
    """Raise unless the seed's model is right when steered. Else give how far rounding takes it."""
    module, inputs = model(seed)
    result = check_lowering(module, inputs, STEERINGS[how](seed), machine=("6+4", "2+2")[seed // 3 % 2])
    expected = kir.compile(module, "reference").run(inputs)
    return max(relative_error(result[key], expected[key]) for key in expected)


def names_field_and_limit(error):
    """Whether it is the refusal of an edited schedule."""
    return isinstance(error, kir.VerifyError) and bool(_REFUSAL.match(error.diagnostics[0].message))
