"""Tensor ops on the simulated TPU, at sizes and values that need care."""

import numpy as np
import pytest
from support.onnx_models import node_cases
from support.onnx_nodes import check_node_cases
from support.random_graphs import relative_error

import kohaku_ir as kir
from kohaku_ir.debug import compare_layers

pytestmark = pytest.mark.filterwarnings("error::kohaku_ir.support.errors.KohakuWarning")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def built(function, inputs):
    b = kir.Builder()
    return b.finish({"y": function(b, *(b.input(key, x.shape, x.dtype) for key, x in inputs.items()))})


def check(function, tolerance, grad=False, **inputs):
    module = built(function, inputs)
    if grad:
        module, inputs = kir.grad(module), inputs | {"d_y": normal(1, *module.outputs["y"].shape)[0]}
    actual, expected = (kir.compile(module, target).run(inputs) for target in ("tpu", "reference"))
    for key in expected:
        assert relative_error(actual[key], expected[key]) < tolerance, key


def stored_like(module, shape):
    """How many values of that shape the cores and clusters write."""
    exposed = kir.default_pipeline().until("assign-layouts").insert_after("assign-layouts", "expose-values")
    return sum(kind.shape == shape for key, kind in exposed.run(module).outputs.items() if key != "y")


@pytest.mark.parametrize("width", [1, 17, 197, 4099])
def test_softmax_and_norms_at_any_width(width):
    check(lambda b, x: b.softmax(x), 0.003, x=3 * normal(3, width))
    # The squares are far beyond FP16.
    check(lambda b, x: b.layer_norm(x, width, normal(width), normal(width)), 0.002, x=3000 * normal(5, width))
    check(lambda b, x: b.rms_norm(x, width, normal(width)), 0.002, width > 1, x=3000 * normal(5, width))


def test_a_long_sum_keeps_its_small_terms():
    check(lambda b, x: b.mean(b.abs(x)), 0.001, x=normal(1000, 1000))


@pytest.mark.parametrize("as_floats", [False, True])
def test_a_query_without_keys_gives_zeros(as_floats):
    keep = np.tri(20, dtype=bool) & (np.arange(20) >= 5)
    mask = np.where(keep, 0, -np.inf).astype(np.float32) if as_floats else keep
    check(lambda b, q, m: b.scaled_dot_product_attention(q, q, q, m), 0.03, q=normal(2, 3, 20, 24), m=mask)


def test_a_mask_made_on_the_machine_does_not_saturate():
    keep = np.tri(20, dtype=np.float32)
    check(lambda b, x, m: b.softmax(b.add(x, b.mul(b.sub(1, m), -1e9))), 0.003, x=normal(3, 20, 20), m=keep)


def test_attention_stores_neither_its_scores_nor_its_packed_projections():
    def attention(b, x):
        packed = b.add(b.matmul(x, normal(32, 192) / 6), normal(192))
        q, k, v = (
            b.transpose(b.reshape(b.slice(packed, 2, at, at + 64), (1, 20, 2, 32)), 1, 2)
            for at in (0, 64, 128)
        )
        return b.matmul(b.softmax(b.add(b.div(b.matmul(q, b.transpose(k, 2, 3)), 6), normal(20, 20))), v)

    x = normal(1, 20, 32)
    check(attention, 0.04, x=x)
    module = built(attention, {"x": x})
    assert [stored_like(module, shape) for shape in ((1, 2, 20, 20), (1, 20, 192))] == [1, 0]


@pytest.mark.parametrize("batch", [(8, 13), (8, 1), (3, 5, 6), (3, 1, 7)])
def test_a_batch_shares_one_reading_of_the_weights(batch):
    def linear(b, x):
        return b.matmul(x, normal(512, 512))

    check(lambda b, x: b.relu(linear(b, b.tanh(x))), 0.025, x=normal(*batch, 512))
    batched, flat = (
        kir.compile(built(linear, {"x": normal(*rows, 512)})).estimate().total_cycles
        for rows in (batch, (np.prod(batch),))
    )
    assert batched < 1.5 * flat


def test_many_narrow_inputs_concatenate():
    check(lambda b, x: b.cat([b.mul(x, 2.0 + i) for i in range(40)], 1), 0.001, x=normal(5, 1))


def test_a_large_max_pool_routes_its_gradient_to_the_first_maximum():
    check(lambda b, x: b.max_pool2d(b.relu(x), 7, 2, 3), 0.001, True, x=normal(1, 16, 9, 9).round())


def test_indices_beyond_fp16_are_compared_exactly():
    indices = np.random.default_rng(0).integers(0, 2500, 2500)
    check(lambda b, x: b.index_select(b.tanh(x), 0, indices), 0.025, True, x=normal(2500, 4))


def test_compare_finds_the_layer_that_saturates():
    def model(b, x):
        for name, scale in (("fine", 0.1), ("loud", 1e4), ("after", 1e-3)):
            with b.layer(name):
                x = b.relu(b.matmul(x, normal(64, 64) * scale))
        return x

    inputs = {"x": normal(8, 64)}
    with pytest.warns(kir.KohakuWarning, match="loud"):
        fine, loud, after = compare_layers(built(model, inputs), inputs)
    assert [layer.name for layer in (fine, loud, after)] == ["fine", "loud", "after"]
    assert max(fine.error, after.own_error) < 0.03 < 0.1 < min(loud.own_error, after.error)
    assert (fine.saturated, loud.saturated > 0, loud.peak) == (0, True, 65504)


def test_a_share_of_onnx_node_tests_pass_or_are_refused(tmp_path):
    passed, refused = check_node_cases(list(node_cases())[::4], tmp_path)
    assert passed > 110 and refused < 6
