"""Integers that the machine computes, against numpy."""

import numpy as np
import pytest

import kohaku_ir as kir
from kohaku_ir.layouts import Flat
from kohaku_ir.layouts.numerals import Numerals

RNG = np.random.default_rng(0)


def compiled(outputs, target="tpu", **inputs):
    b = kir.Builder()
    values = [b.input(name, x.shape, x.dtype) for name, x in inputs.items()]
    return kir.compile(kir.parse(str(b.finish(outputs(b, *values)))), target)


def check(result, **expected):
    for name, array in expected.items():
        np.testing.assert_array_equal(result[name], np.asarray(array), name, strict=True)


@pytest.mark.parametrize("shape, axis", [((3, 7), 1), ((2500, 2), 0)])
def test_the_first_extreme_wins(shape, axis):
    x = RNG.integers(-200, 200, shape).astype(np.float32) // (1 if shape[axis] > 400 else 200)
    exe = compiled(lambda b, x: {"most": b.argmax(x, axis), "least": b.argmin(x, axis, keepdim=True)}, x=x)
    check(exe.run({"x": x}), most=x.argmax(axis), least=x.argmin(axis, keepdims=True))


def test_a_vocabulary_takes_one_pass(tmp_path):
    x = np.full((1, 50257), -65504, np.float32)
    compiled(lambda b, x: {"token": b.argmax(x, -1)}, x=x).save(tmp_path / "argmax.kexe")
    exe = kir.load_executable(tmp_path / "argmax.kexe")
    for place in (50256, 49151, 4097, 0):
        x[0, place] = -3
        result = exe.run({"x": x})
        check(result, token=[place])
    assert result.report.total_cycles < 70_000


def test_top_k_keeps_the_order_of_equals():
    x = RNG.choice([-65504, -1, 0.5], (4, 6)).astype(np.float32)
    result = compiled(lambda b, x: dict(zip("vi", b.topk(x, 3), strict=True)), x=x).run({"x": x})
    order = np.argsort(-x, 1, "stable")[:, :3]
    check(result, i=order, v=np.take_along_axis(x, order, 1))


def test_a_nan_is_the_largest():
    x = np.float32([4, -1, 9, 0])
    exe = compiled(lambda b, x: {"first": b.argmax(b.sqrt(x)), "order": b.sort(b.sqrt(x))[1]}, x=x)
    check(exe.run({"x": x}), first=1, order=[3, 0, 2, 1])


@pytest.mark.parametrize("target", ["tpu", "interp"])
def test_arithmetic_on_positions_is_exact(target):
    places, given = np.array([2999, 2048, 2047, 5]), np.array([2999, 0, -(2**40) - 1, 2**62 + 5])
    x = np.eye(3000, dtype=np.float32)[places]

    def outputs(b, x, given):
        at = b.argmax(x, 1)
        return {
            "right": b.sum(b.eq(at, given)),
            "apart": b.abs(b.sub(given, b.mul(at, 3))),
            "cell": b.stack([b.floor_divide(at, 55), b.remainder(b.neg(at), 55)]),
            "last": b.amax(at),
        }

    result = compiled(outputs, target, x=x, given=given).run({"x": x, "given": given})
    check(result, right=1, apart=abs(given - 3 * places), cell=[places // 55, -places % 55], last=2999)


def test_clamped_floats_name_rows():
    x, table = np.float32([-3.5, 0.9, 2.5, 70]), RNG.integers(-99, 99, (4, 3)).astype(np.float32)

    def outputs(b, x):
        rows = b.clamp(b.cast(x, "int64"), 0, 3)
        return {"rows": b.index_select(table, 0, rows), "hot": b.one_hot(rows, 4)}

    check(
        compiled(outputs, x=x).run({"x": x}), rows=table[[0, 0, 2, 3]], hot=np.eye(4, dtype=int)[[0, 0, 2, 3]]
    )


@pytest.mark.parametrize(
    "output, message",
    [
        (lambda b, x: b.sort(x)[0], "cannot sort"),
        (lambda b, x: b.cast(x, "int64"), "made from a float"),
        (lambda b, x: b.scatter(x, 0, b.cast(x, "int64"), x), "indices come from floats"),
        (lambda b, x: b.sum(b.gt(x, 0)), "a sum that may reach 3,000"),
        (lambda b, x: b.mul(b.argmax(x), b.argmin(x)), "a product of numbers up to 2,999"),
    ],
)
def test_what_would_be_inexact_is_refused(output, message):
    x = np.ones(3000, np.float32)
    with pytest.raises(kir.KohakuError, match=message):
        compiled(lambda b, x: {"y": output(b, x)}, x=x)
    assert "y" in compiled(lambda b, x: {"y": output(b, x)}, "reference", x=x).run({"x": x})


def test_numerals_hold_any_integer():
    array, layout = np.array([-(2**63), -2049, -1, 0, 2048, 2**63 - 1]), Numerals(Flat(), 6)
    np.testing.assert_array_equal(layout.unpack(layout.pack(array), array.shape), array)
