import numpy as np
import pytest
from support.random_graphs import random_graph, relative_error

import kohaku_ir as kir
from kohaku_ir.dialects import tensor
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.passes.pipelines import TENSOR_PASSES


def with_gradient(seed):
    module, inputs = random_graph(seed)
    rng = np.random.default_rng(seed)
    seeds = {
        f"d_{name}": rng.standard_normal(kind.shape, np.float32) for name, kind in module.outputs.items()
    }
    return kir.grad(module), inputs | seeds


def exact_outputs(module, inputs):
    values = kir.compile(module, "reference").values(inputs)
    return {op.key: value for op, value in values if isinstance(op, tensor.Output)}


@pytest.mark.parametrize("seed", range(120))
def test_passes_and_text_keep_the_results(seed):
    module, inputs = with_gradient(seed)
    lowered = kir.Pipeline([*TENSOR_PASSES, "conv-grad-to-phases"]).run(module)
    expected = kir.compile(module, "reference").run(inputs)
    actual = kir.compile(kir.parse(str(lowered)), "reference").run(inputs)
    for name in expected:
        assert relative_error(actual[name], expected[name]) < 1e-3, name
    assert all(op.user_count for op in lowered.walk(tensor.TensorOp))


def assert_matches_finite_differences(module, inputs, seed):
    rng = np.random.default_rng(seed + 1000)
    floats = [name for name, kind in module.inputs.items() if kind.dtype == "float32"]
    # Primes keep a second derivative's names apart from the first's.
    module = module.copy()
    for op in module.walk(tensor.Output):
        Rewriter(module).update(op, key=op.key + "'")
    seeds = {name: rng.standard_normal(kind.shape, np.float32) for name, kind in module.outputs.items()}
    gradients = exact_outputs(kir.grad(module), inputs | {f"d_{name}": d for name, d in seeds.items()})
    directions = {name: rng.standard_normal(inputs[name].shape) for name in floats}

    def loss(step):
        values = {}
        for op in module.body:
            if isinstance(op, tensor.Input):
                values[op] = (
                    inputs[op.key] + step * directions[op.key] if op.key in floats else inputs[op.key]
                )
            elif isinstance(op, tensor.TensorOp):
                values[op] = op.compute(*(values[used] for used in op.operands))
        return sum((values[op.value] * seeds[op.key]).sum() for op in module.walk(tensor.Output))

    predicted = sum((gradients[f"d_{name}"] * directions[name]).sum() for name in floats)
    assert predicted == pytest.approx((loss(1e-7) - loss(-1e-7)) / 2e-7, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("seed", range(120))
def test_gradients_match_finite_differences(seed):
    assert_matches_finite_differences(*random_graph(seed), seed)


@pytest.mark.parametrize("seed", range(30))
def test_gradients_of_gradients_match_finite_differences(seed):
    assert_matches_finite_differences(*with_gradient(seed), seed)
