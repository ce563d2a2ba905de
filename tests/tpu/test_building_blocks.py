"""Seeded properties of the pieces that programs are made from."""

import itertools

import numpy as np
import pytest
from support.lowered import model

import kohaku_ir as kir
from kohaku_ir.formula import Formula, argument
from kohaku_ir.passes.lowering.progressions import progressions
from kohaku_ir.passes.lowering.vector.lanes import gather


@pytest.mark.parametrize("seed", range(30))
def test_progressions_visit_their_vectors_in_order(seed):
    rng = np.random.default_rng(seed)
    nest = np.array(list(np.ndindex(*rng.integers(1, 6, 3)))) @ rng.integers(-50, 50, (3, 2))
    vectors = [tuple(vector) for vector in nest.tolist()]
    for _ in range(seed % 3):
        vectors.insert(rng.integers(len(vectors)), (1000, seed))
    found = progressions(vectors)
    visited = [tuple(one.at(index)) for one in found for index in itertools.product(*map(range, one.counts))]
    assert visited == vectors
    assert seed % 3 or len(found) == 1


def gathered(wanted_words):
    formula = Formula.of(*(gather(wanted, argument) for wanted in wanted_words))
    results = formula.evaluate(*np.arange(256.0).reshape(16, 16))
    for wanted, result in zip(wanted_words, results, strict=True):
        assert {lane: divmod(int(result[lane]), 16) for lane in wanted} == wanted
    return [step.kind for step in formula.steps]


@pytest.mark.parametrize("seed", range(60))
def test_any_lanes_can_be_gathered(seed):
    rng = np.random.default_rng(seed)
    words, lanes = rng.integers(0, (2, 4, 16)[seed % 3], 16), rng.integers(0, 16, 16)
    # A digit that is the same in all lanes is what calls for an exchange.
    lanes = (lanes, lanes & 12 | seed % 4, lanes & 3 | 4 * (seed % 4), lanes * 0 + seed % 16)[seed // 3 % 4]
    kept = rng.permutation(16)[: rng.integers(1, 17)].tolist()
    gathered([{lane: (int(words[lane]), int(lanes[lane])) for lane in kept}])


def test_four_sub_tiles_become_rows_in_six_rotations_and_eight_selections():
    kinds = gathered([{lane: (lane // 4, 4 * row + lane % 4) for lane in range(16)} for row in range(4)])
    assert (kinds.count("rotate"), kinds.count("select")) == (6, 8)


@pytest.mark.parametrize("with_gradient", [False, True])
def test_hoisting_a_pool_changes_no_number(with_gradient):
    def build(b, weights, x):
        return b.max_pool2d(b.relu(b.add(b.conv2d(x, weights(4, 3, 3, 3)), weights(4, 1, 1))), 3, 2, 1)

    module, inputs = model(build, x=(2, 3, 11, 12))
    if with_gradient:
        module = kir.grad(module, wrt=["x"])
        inputs["d_y"] = np.random.default_rng(1).standard_normal(module.outputs["y"].shape)
    before, after = (
        kir.default_pipeline().until(name).run(module) for name in ("fuse-elementwise", "hoist-max-pools")
    )

    def elementwise_size(module):
        return sum(op.type.size for op in module.walk("tensor.fused"))

    assert elementwise_size(after) < elementwise_size(before)
    expected, actual = (kir.compile(each, "reference").run(inputs) for each in (module, after))
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-6)


def test_a_falling_function_stays_before_the_pool():
    module, _ = model(lambda b, w, x: b.max_pool2d(b.mul(x, w(3, 1, 1)), 2), x=(1, 3, 4, 4))
    hoisted = kir.default_pipeline().until("hoist-max-pools").run(module)
    assert next(hoisted.walk("tensor.output")).value.name == "tensor.max_pool"
