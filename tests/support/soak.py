"""One seeded random model through the default pipelines of `cpu` and `tpu`, judged against `reference`."""

import warnings

import numpy as np

import kohaku_ir as kir
from kohaku_ir.debug import compare_layers
from kohaku_ir.dialects import tensor
from kohaku_ir.runtime.compiler import make_target
from support.random_graphs import random_graph, relative_error

PRODUCTS = ("tensor.matmul", "tensor.conv2d", "tensor.conv2d_input_grad", "phase.interleave")
EXTENTS = (3, 7, 7, 20, 40)
# A vector job rounds to FP16 once. A product rounds both its operands to seven bits.
VECTOR_TOLERANCE, PRODUCT_TOLERANCE = 0.004, 0.05


def case(seed):
    """A module, its inputs and the options of `tpu`. Every other seed takes the gradient too."""
    extent = EXTENTS[seed % len(EXTENTS)]
    module, inputs = random_graph(seed, ops=2 + seed // 8 % 7, extent=extent, most_elements=20_000)
    if seed % 2:
        rng = np.random.default_rng(seed)
        inputs |= {f"d_{key}": rng.standard_normal(t.shape, np.float32) for key, t in module.outputs.items()}
        module = kir.grad(module)
    # Inputs that FP16 holds exactly give every target the same ties and signs to start from.
    inputs = {key: x.astype(np.float16).astype(x.dtype) for key, x in inputs.items()}
    return module, inputs, {"machine": ("6+4", "2+2")[seed // 2 % 2], "mover": seed // 4 % 2 == 0}


def worst_error(actual, expected):
    """The largest error over the largest element, so that one wrong element among many shows."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return np.abs(actual - expected.astype(float)).max(initial=0) / np.abs(expected).max(initial=1e-3)


def judge(module, inputs, options):
    """Gives "agrees", or "agrees job by job" where rounding adds up or flips a comparison. Else it raises."""
    expected = kir.compile(module, "reference").run(inputs)
    on_cpu = kir.compile(module, "cpu", threads=1).run(inputs)
    for key in expected:
        assert relative_error(on_cpu[key], expected[key]) < 2e-3, f"cpu differs in {key}"
    with warnings.catch_warnings(action="ignore", category=kir.KohakuWarning):
        on_tpu = kir.compile(module, "tpu", **options).run(inputs)
        has_products = any(op.name in PRODUCTS for op in module.body)
        tolerance = PRODUCT_TOLERANCE if has_products else VECTOR_TOLERANCE
        if all(worst_error(on_tpu[key], expected[key]) < tolerance for key in expected):
            return "agrees"
        _judge_jobs(module, inputs, options, expected, on_tpu)
    return "agrees job by job"


def _round_constants(module, ctx):
    """As the host does when it packs them. That can flip a comparison, through no fault of the job."""
    for op in module.walk(tensor.Constant):
        if op.tensor_type.dtype == "float32":
            ctx.rewriter.update(op, data=tensor.constant(op.data.array.astype(np.float16)).data)


def _cancellation(product, values):
    """How much larger a product's terms are than their sums, in L2. Its rounding goes by the terms."""
    parts = product.jobs if product.name == "phase.interleave" else [product]
    squares = sum(part.compute(*(values[used] ** 2 for used in part.operands)).sum() for part in parts)
    return max(1, np.sqrt(squares) / (np.linalg.norm(values[product]) or 1))


def _judge_jobs(module, inputs, options, expected, on_tpu):
    """The passes keep the exact results, each job is right for its operands, and those jobs are what ran."""
    pipeline = kir.default_pipeline("tpu").insert_before("choreograph", "expose-values")
    laid_out = pipeline.until("expose-values").run(module, make_target("tpu", **options).hardware())
    reference = kir.compile(laid_out, "reference")
    exact, values = reference.run(inputs), dict(reference.values(inputs))
    cancelled = {op.origin: _cancellation(op, values) for op in values if op.name in PRODUCTS}
    stored = kir.compile(module, pipeline=pipeline, **options).run(inputs)
    for key in expected:
        assert relative_error(exact[key], expected[key]) < 1e-3, f"the passes change {key}"
        assert np.array_equal(stored[key], on_tpu[key]), f"{key} depends on where tensors lie"
    rounded = kir.default_pipeline("tpu").insert_before("choreograph", _round_constants)
    for layer in compare_layers(module, inputs, pipeline=rounded, **options):
        tolerance = PRODUCT_TOLERANCE * cancelled[layer.name] if layer.name in cancelled else VECTOR_TOLERANCE
        # Operands are near 1, so a result far below that is a sum that cancelled, and keeps their rounding.
        assert layer.own_error * min(1, layer.peak / 0.1 or 1) < tolerance, layer
