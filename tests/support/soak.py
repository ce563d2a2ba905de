"""One seeded random model through the default pipelines of `cpu` and `tpu`."""

import numpy as np

import kohaku_ir as kir
from support.fp32_judge import check_fp32
from support.lowering_judge import check_lowering
from support.networks import random_network, random_stem
from support.random_graphs import random_graph, relative_error

EXTENTS = (3, 7, 7, 20, 40)
FAR = 0.1
"""Rounding takes few models this far from the reference. A rewrite that is exact but ill-conditioned may."""


def _options(seed):
    machine, precision = ("6+4", "2+2")[seed // 2 % 2], ("high", "fast", "fast")[seed % 3]
    return {"machine": machine, "mover": seed // 4 % 2 == 0, "precision": precision}


def judge_built(seed):
    """A model from the builder, over all tensor ops."""
    extent = EXTENTS[seed % len(EXTENTS)]
    return _judge_by_reference(
        seed, *random_graph(seed, ops=2 + seed // 8 % 7, extent=extent, most_elements=20_000)
    )


def judge_network(seed):
    return _judge_by_reference(seed, *random_network(seed))


def judge_stem(seed):
    return _judge_by_reference(seed, *random_stem(seed))


def _judge_by_reference(seed, module, inputs):
    """Every other seed takes the gradient too."""
    if seed % 2:
        rng = np.random.default_rng(seed)
        inputs |= {f"d_{key}": rng.standard_normal(t.shape, np.float32) for key, t in module.outputs.items()}
        module = kir.grad(module)
    # Inputs that FP16 holds exactly give every target the same ties and signs to start from.
    inputs = {key: x.astype(np.float16).astype(x.dtype) for key, x in inputs.items()}
    return _judge(module, inputs, dict(kir.compile(module, "reference").run(inputs)), _options(seed))


def judge_torch(seed):
    """A model from torch, held to torch's results. So it finds the front end's mistakes too."""
    from support.torch_models import torch_case

    return _judge_by_torch(seed, *torch_case(seed, gradient=seed % 2 == 1))


def judge_transformer(seed):
    """One in five takes the gradient, with which few of the rewrites apply."""
    from support.torch_models import torch_case
    from support.transformer_models import random_transformer

    return _judge_by_torch(seed, *torch_case(seed, seed % 5 == 4, random_transformer))


def _judge_by_torch(seed, module, inputs, expected):
    check_fp32(module, inputs, dict(kir.compile(module, "reference").run(inputs)), expected, "reference")
    return _judge(module, inputs, expected, _options(seed))


def _judge(module, inputs, expected, options):
    """Raise `AssertionError` if a target is wrong. Else give how far rounding takes `tpu`, in relative L2."""
    check_fp32(module, inputs, dict(kir.compile(module, "cpu", threads=1).run(inputs)), expected, "cpu")
    on_tpu = check_lowering(module, inputs, **options)
    assert on_tpu.report.crossings == 0, "a burst crosses 4 KB"
    return max(relative_error(on_tpu[key], expected[key]) for key in expected)
