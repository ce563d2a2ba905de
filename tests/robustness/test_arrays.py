"""Arrays as people pass them, on every target."""

import functools
import itertools

import numpy as np
import pytest

import kohaku_ir as kir

X = np.arange(-12, 12, dtype=np.float32).reshape(4, 6)
ON_THE_MACHINE = ("interp", "tpu")


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def tensor(array, dtype="float32", **options):
    torch = pytest.importorskip("torch")
    return torch.tensor(array.tolist(), dtype=getattr(torch, dtype), **options)


FORMS = {
    "float64": lambda x: x.astype(np.float64),
    "float16": lambda x: x.astype(np.float16),
    "int64": lambda x: x.astype(np.int64),
    "int8": lambda x: x.astype(np.int8),
    "list": lambda x: x.tolist(),
    "tuple of rows": tuple,
    "Fortran order": np.asfortranarray,
    "negative strides": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "every other": lambda x: x.repeat(2, axis=1)[:, ::2],
    "big-endian": lambda x: x.astype(">f4"),
    "read-only": read_only,
    "unaligned": unaligned,
    "torch": tensor,
    "torch with a gradient": lambda x: tensor(x, requires_grad=True),
    "torch transposed": lambda x: tensor(x.T).T,
    "torch bfloat16": lambda x: tensor(x, "bfloat16"),
}


def model(weight=X):
    b = kir.Builder()
    x, w = b.input("x", X.shape), b.constant(weight)
    outputs = {"sum": b.add(x, w), "product": b.matmul(x, b.transpose(w, 0, 1)), "x": x, "w": w}
    return b.finish(outputs | {"flat": b.reshape(x, (24,)), "again": outputs["sum"]})


@functools.cache
def compiled(target):
    return kir.compile(model(), target)


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_an_input_gives_the_same_results_and_is_left_alone(form, target):
    given = FORMS[form](X)
    result, plain = compiled(target).run({"x": given}), compiled(target).run({"x": X})
    np.testing.assert_array_equal(result["sum"], 2 * X, strict=True)
    for name in plain:
        np.testing.assert_array_equal(result[name], plain[name], strict=True)
        result[name][...] = 99
    np.testing.assert_array_equal(given.tolist() if hasattr(given, "tolist") else given, X)


@pytest.mark.parametrize("form", [form for form in FORMS if "int" not in form])
def test_any_form_of_a_constant_gives_the_same_module(form):
    assert str(model(FORMS[form](X))) == str(model())


def test_results_share_memory_with_nothing(target):
    x = X.copy()
    first, second = (compiled(target).run({"x": x}) for _ in range(2))
    for a, b in itertools.combinations([x, *first.values(), *second.values()], 2):
        assert not np.shares_memory(a, b)
    for array in first.values():
        array[...] = 99
    third = compiled(target).run({"x": x})
    for name in third:
        np.testing.assert_array_equal(third[name], second[name])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e5, -1e9])
def test_what_the_machine_cannot_hold_is_refused_by_name(value, target):
    x = X.copy()
    x[1, 2] = value
    if target in ON_THE_MACHINE:
        with pytest.raises(kir.KohakuError, match="input 'x'"):
            compiled(target).run({"x": x})
    else:
        np.testing.assert_array_equal(compiled(target).run({"x": x})["sum"], x + X)


@pytest.mark.parametrize("target", ON_THE_MACHINE)
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e5, -1e5, -1e9, -np.inf])
@pytest.mark.parametrize("op", ["matmul", "mul"])
def test_a_weight_that_the_machine_cannot_hold_is_refused_with_its_layer(op, value, target):
    b = kir.Builder()
    x = b.input("x", (2, 2))
    with b.layer("dense"):
        y = getattr(b, op)(x, b.constant(np.float32([[1, 2], [value, 4]])))
    with pytest.raises(kir.KohakuError, match="dense"):
        kir.compile(b.finish({"y": y}), target).run({"x": np.full((2, 2), 1e-3)})


@pytest.mark.parametrize("target", ON_THE_MACHINE)
def test_minus_infinity_is_a_mask_only_where_its_size_does_not_matter(target):
    def run(build):
        b = kir.Builder()
        module = b.finish({"y": build(b, b.input("x", (4,)))})
        return kir.compile(module, target).run({"x": [0, 0, -np.inf, 0]})["y"]

    np.testing.assert_allclose(run(lambda b, x: b.softmax(x, -1)), [1 / 3, 1 / 3, 0, 1 / 3], atol=1e-3)
    with pytest.raises(kir.KohakuError, match="input 'x' holds -inf"):
        run(lambda b, x: b.add(x, 1))
    with pytest.warns(kir.KohakuWarning, match=r"-1e\+09 is beyond FP16"):
        run(lambda b, x: b.where(b.lt(x, 0), -1e9, 1.0))


@pytest.mark.parametrize("target", ON_THE_MACHINE)
def test_a_result_beyond_fp16_warns_with_its_layer(target):
    b = kir.Builder()
    x = b.input("x", (4,))
    with b.layer("square"):
        y = b.mul(x, x)
    with pytest.warns(kir.KohakuWarning, match="square"):
        kir.compile(b.finish({"y": y}), target).run({"x": [1, 2, 3, 1000]})


@pytest.mark.parametrize(
    "given",
    [None, "text", X.astype(complex), X.astype(object), [[1], [2, 3]], X.T, X[0], X.astype(float) * 1e300],
    ids=["none", "text", "complex", "objects", "ragged", "transposed", "a row", "beyond float32"],
)
def test_what_is_no_such_array_is_refused_by_name(given, target):
    with pytest.raises(kir.KohakuError, match="input 'x'"):
        compiled(target).run({"x": given})


def test_masked_elements_are_not_taken_for_numbers(target):
    with pytest.raises(kir.KohakuError, match=r"input 'x'.*masked"):
        compiled(target).run({"x": np.ma.masked_less(X, 0)})
