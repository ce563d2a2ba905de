"""Every valid pool and its gradient compile, however large the window."""

import numpy as np
import pytest

import kohaku_ir as kir


def pooled(kind, shape, size, stride, pad, dilation=1, ceil=False, count_pad=True):
    """The module with its gradient, inputs full of ties, and what torch makes of them."""
    torch = pytest.importorskip("torch")
    options = (size, stride, pad, dilation, ceil) if kind == "max" else (size, stride, pad, ceil, count_pad)
    b, rng = kir.Builder(), np.random.default_rng(0)
    module = kir.grad(b.finish({"y": getattr(b, f"{kind}_pool2d")(b.input("x", shape), *options)}))
    inputs = {
        name: rng.integers(-3, 4, each.shape).astype(np.float32) for name, each in module.inputs.items()
    }
    x = torch.tensor(inputs["x"], requires_grad=True)
    y = getattr(torch.nn.functional, f"{kind}_pool2d")(x, *options)
    y.backward(torch.tensor(inputs["d_y"]))
    return module, inputs, {"y": y.detach().numpy(), "d_x": x.grad.numpy()}


@pytest.mark.parametrize("seed", range(120))
def test_split_pools_equal_torchs(seed):
    rng = np.random.default_rng(seed)
    kind = ("max", "avg")[seed % 2]
    size = [int(rng.integers(1, 6)), int(rng.integers(4, 90))][:: rng.choice([1, -1])]
    dilation = int(rng.integers(1, 3)) if kind == "max" else 1
    pad = [int(rng.integers(each // 2 + 1)) for each in size]
    plane = [
        max(dilation, (k - 1) * dilation + 1 - 2 * p) + int(rng.integers(20))
        for k, p in zip(size, pad, strict=True)
    ]
    stride = rng.integers(1, 5, 2).tolist()
    module, inputs, expected = pooled(
        kind, (1, 2, *plane), size, stride, pad, dilation, *rng.integers(2, size=2).astype(bool).tolist()
    )
    legal = kir.Pipeline("legalize").run(module)
    assert (
        max(
            np.prod([w.size for w in op.windows])
            for op in legal.walk()
            if "argmax" in op.name or op.name.endswith("pool")
        )
        <= 32
    )
    actual = kir.compile(legal, "reference").run(inputs)
    for key in expected:
        np.testing.assert_allclose(actual[key], expected[key], atol=1e-5)


@pytest.mark.parametrize(
    "case",
    [
        ("max", (1, 12, 58, 46), 4, 1, 1),
        ("max", (1, 20, 70, 5), (40, 1), (3, 1), (7, 0)),
        ("max", (1, 1, 3, 300), (1, 151), 1, 0),
        ("avg", (1, 3, 4, 700), (2, 601), (1, 3), (0, 20)),
    ],
)
def test_large_pools_and_their_gradients_run(case):
    module, inputs, expected = pooled(*case)
    actual = kir.compile(module).run(inputs)
    for key in expected:
        np.testing.assert_allclose(actual[key], expected[key], atol=0.002 * np.abs(expected[key]).max())


@pytest.mark.parametrize("target", ["reference", "cpu", "interp", "tpu"])
def test_an_image_of_bytes_is_pooled(target):
    b, image = kir.Builder(), np.random.default_rng(0).integers(256, size=(1, 3, 8, 8), dtype=np.uint8)
    module = b.finish({"y": b.max_pool2d(b.cast(b.input("x", image.shape, dtype="int32"), float), 2, 2)})
    expected = image.reshape(1, 3, 4, 2, 4, 2).max((3, 5))
    np.testing.assert_array_equal(kir.compile(module, target).run({"x": image})["y"], expected)
