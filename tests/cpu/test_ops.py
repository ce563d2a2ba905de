import os
import pickle

import numpy as np
import pytest
from support import hub
from support.cpu import ORDERS, assert_close, gradient_module, in_order, layer
from support.random_graphs import random_graph, relative_error
from support.scatter import scatter

import kohaku_ir as kir
from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.phase import Interleave, Job
from kohaku_ir.targets.cpu.kernel import compiled

SEEDS = int(os.environ.get("KOHAKU_CPU_SEEDS", "60"))


def both(module, inputs, **options):
    return kir.compile(module, "cpu", **options).run(inputs), kir.compile(module, "reference").run(inputs)


@pytest.mark.usefixtures("guards")
@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_random_graphs_and_their_gradients_match_the_reference(seed):
    module, inputs = random_graph(seed)
    rng = np.random.default_rng(seed)
    inputs |= {
        f"d_{name}": rng.standard_normal(kind.shape, np.float32) for name, kind in module.outputs.items()
    }
    inputs = {name: in_order(np.asarray(array), ORDERS[seed % 5]) for name, array in inputs.items()}
    actual, expected = both(kir.grad(module), inputs, pipeline=[] if seed % 3 == 0 else None)
    for name in expected:
        assert actual[name].dtype == expected[name].dtype
        assert relative_error(actual[name], expected[name]) < 1e-3, name


@pytest.mark.parametrize(
    "name", ["exp", "log", "sqrt", "rsqrt", "sigmoid", "silu", "tanh", "erf", "gelu", "relu", "abs", "neg"]
)
def test_functions_over_the_whole_range(name):
    sizes = np.concatenate([np.logspace(-30, 38, 500), np.linspace(0, 110, 2000), [np.inf, np.nan]])
    x, b = np.concatenate([sizes, -sizes]).astype(np.float32), kir.Builder()
    actual, expected = both(b.finish({"y": getattr(b, name)(b.input("x", x.shape))}), {"x": x})
    np.testing.assert_allclose(actual["y"], expected["y"], rtol=1e-5, atol=2e-7 if name == "gelu" else 1e-35)


@pytest.mark.parametrize("name", ["pow", "div", "maximum", "minimum", "lt", "ge", "eq", "ne", "logical_and"])
def test_special_values_in_pairs(name):
    x, b = np.array([0, 0.5, -0.5, 1, -1, 2, -3, 7.25, np.inf, -np.inf, np.nan], np.float32), kir.Builder()
    module = b.finish({"y": getattr(b, name)(b.input("a", (x.size, 1)), b.input("b", x.shape))})
    actual, expected = both(module, {"a": x[:, None], "b": x})
    assert actual["y"].dtype == expected["y"].dtype
    np.testing.assert_allclose(actual["y"], expected["y"], rtol=1e-6)


def test_integers_stay_exact():
    b = kir.Builder()
    module = b.finish({"y": b.add(b.input("x", (2,), "int64"), 1)})
    assert kir.compile(module, "cpu").run({"x": [2**60, -3]})["y"].tolist() == [2**60 + 1, -2]


@kir.op("test_cpu.softsign")
class Softsign(tensor.Unary):
    def trace(self, x):
        return x / (abs(x) + 1)


@kir.op("test_cpu.running_sum")
class RunningSum(tensor.TensorOp):
    value: kir.Op = kir.operand()

    def infer(self):
        return self.value.type

    def evaluate(self, x):
        return x.cumsum(-1)


@pytest.mark.usefixtures("guards")
def test_ops_of_a_user_run():
    x, b = np.random.default_rng(0).standard_normal((3, 50_001), np.float32), kir.Builder()
    module = b.finish({"y": b.emit(RunningSum(b.emit(Softsign(b.input("x", x.shape)))))})
    assert_close(kir.compile(module, "cpu").run({"x": x})["y"], (x / (abs(x) + 1.0)).cumsum(-1, np.float64))


@pytest.mark.parametrize("order", ORDERS[:2])
@pytest.mark.parametrize("pool", ["max_pool2d", "avg_pool2d"])
def test_pools_and_their_gradients_with_ties_and_infinities(pool, order):
    rng, b = np.random.default_rng(0), kir.Builder()
    x = rng.choice(np.float32([0, 1, 2, -np.inf, np.nan]), (2, 19, 11, 14), p=[0.4, 0.3, 0.26, 0.02, 0.02])
    module = b.finish({"y": getattr(b, pool)(b.input("x", x.shape), (3, 4), 2, 1, ceil_mode=True)})
    d = rng.standard_normal(module.outputs["y"].shape, np.float32)
    d[0, 0, 2, 2] = np.inf
    actual, expected = both(kir.grad(module), {"x": in_order(x, order), "d_y": in_order(d, order)})
    for name in expected:
        assert_close(actual[name], expected[name])


def test_results_share_no_memory():
    x, b = np.ones((4, 6), np.float32), kir.Builder()
    given = b.input("x", x.shape)
    y = b.relu(given)
    outputs = {"x": given, "y": y, "again": y, "flat": b.reshape(y, (24,)), "constant": b.constant(x)}
    exe = kir.compile(b.finish(outputs), "cpu")
    for array in [*exe.run({"x": x}).values(), *exe.run({"x": x}).values(), x]:
        assert array.flags.c_contiguous and (array == 1).all()
        array[...] = 0


def test_results_follow_the_memory_order_of_the_input():
    d, w, geometry = layer(2, 24, 8, 9, 3, 2, 1)
    exe = kir.compile(gradient_module(d, w, geometry), "cpu")
    misaligned = np.zeros(d.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(d.shape)
    misaligned[...] = d
    for given in (d, in_order(d, "reversed"), misaligned, d.astype(">f8"), np.broadcast_to(d[:1], d.shape)):
        dx = exe.run({"d": given})["dx"]
        assert dx.flags.c_contiguous
        assert_close(dx, scatter(given, w, *geometry))
    assert exe.run({"d": in_order(d, "channels-last")})["dx"].transpose(0, 2, 3, 1).flags.c_contiguous


@pytest.mark.parametrize("kept", [(0, 1), (0, 3), (1, 2, 3), ()])
def test_edited_phase_jobs_run_as_written(kept):
    d, w, geometry = layer(1, 5, 4, 9, 3, 2, 1)
    module = kir.default_pipeline("cpu").run(gradient_module(d, w, geometry))
    (interleave,), rewriter = module.walk(Interleave), kir.Rewriter(module)
    rewriter.update(interleave, jobs=tuple(interleave.jobs[at] for at in kept))
    rewriter.insert(tensor.Output("plane", next(module.walk(Job))))
    actual, expected = both(module, {"d": d})
    for name in ("dx", "plane"):
        assert_close(actual[name], expected[name])


def test_kernels_are_reused_and_executables_pickle():
    d, w, geometry = layer(1, 8, 8, 6, 3)
    exe = kir.compile(gradient_module(d, w, geometry), "cpu")
    before = compiled.cache_info().misses
    doubled = pickle.loads(pickle.dumps(kir.compile(gradient_module(d, 2 * w, geometry), "cpu")))
    assert compiled.cache_info().misses == before
    np.testing.assert_array_equal(doubled.run({"d": d})["dx"], 2 * exe.run({"d": d})["dx"])


def test_a_saved_executable_gives_the_same_bits(tmp_path):
    d, w, geometry = layer(1, 8, 8, 6, 3)
    exe = kir.compile(gradient_module(d, w, geometry), "cpu", threads=3)
    exe.save(tmp_path / "model.kexe")
    loaded = kir.load_executable(tmp_path / "model.kexe")
    assert loaded.threads == 3
    np.testing.assert_array_equal(loaded.run({"d": d})["dx"], exe.run({"d": d})["dx"])


def test_an_index_outside_its_table_names_the_op():
    b = kir.Builder()
    exe = kir.compile(b.finish({"y": b.embedding(b.input("i", (1,), "int64"), np.eye(3))}), "cpu")
    with pytest.raises(kir.KohakuError, match=r"gather.*index 7"):
        exe.run({"i": [7]})


def test_a_tensor_beyond_memory_is_refused_at_once():
    b = kir.Builder()
    module = b.finish({"y": b.conv2d(b.input("x", (1, 1, 10**6, 10**6)), np.ones((1, 1, 3, 3)))})
    with pytest.raises(kir.KohakuError, match="larger than this computer's memory"):
        kir.compile(module, "cpu")


def test_the_input_gradient_of_resnet18_matches_torch():
    torch = pytest.importorskip("torch")
    resnets = hub.resnets()
    x, seed = resnets.photograph(), np.eye(1, 1000, 285, np.float32)
    result = kir.compile(kir.grad(kir.load(resnets.onnx_file()), wrt=["x"]), "cpu").run(
        {"x": x, "d_logits": seed}
    )
    image = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    logits = resnets.pretrained().double()(image)
    logits.backward(torch.tensor(seed))
    assert relative_error(result["logits"], logits.detach().numpy()) < 1e-5
    assert relative_error(result["d_x"], image.grad.numpy()) < 1e-4
