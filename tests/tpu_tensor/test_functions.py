"""Rounding and the circular, hyperbolic and logarithmic functions, against numpy over the range of FP16."""

import numpy as np
import pytest

import kohaku_ir as kir
from kohaku_ir.formula import Term

EVERY_HALF = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(float)
# Ties, the neighbours of 1, and whole numbers that are close to multiples of pi.
DELICATE = [0.5, 1.5, 2.5, 1023.5, 1 - 2**-11, 1, 1 + 2**-10, 22, 355, 710, 2047, 65504]
SIZES = np.concatenate([EVERY_HALF[::127], DELICATE])
X = np.concatenate([SIZES, -SIZES])
EXACT = {"round": np.rint, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc}
SMOOTH = {
    name: getattr(np, name)
    for name in ["sin", "cos", "tan", "sinh", "cosh", "exp2", "expm1", "log2", "log10", "log1p"]
}
SMOOTH |= {f"a{name}": getattr(np, f"arc{name}") for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]}
DIVISIONS = {"floor_divide": np.floor_divide, "remainder": np.remainder, "fmod": np.fmod}


def run(target, outputs, **inputs):
    b = kir.Builder()
    module = b.finish(outputs(b, *(b.input(name, x.shape) for name, x in inputs.items())))
    return kir.compile(module, target).run(inputs)


@pytest.mark.filterwarnings("ignore::kohaku_ir.KohakuWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("target, relative, absolute", [("tpu", 7e-4, 2e-7), ("cpu", 5e-7, 0)])
def test_functions_are_good_to_the_last_place(target, relative, absolute):
    y = np.roll(X, 100) + 0.0  # the machine has no use for the sign of a zero

    def outputs(b, x, y):
        return {name: getattr(b, name)(x) for name in EXACT | SMOOTH} | {"atan2": b.atan2(y, x)}

    result = run(target, outputs, x=X, y=y)
    for name, function in EXACT.items():
        np.testing.assert_array_equal(result[name], function(X), name)
    for name, expected in ({name: f(X) for name, f in SMOOTH.items()} | {"atan2": np.arctan2(y, X)}).items():
        fits = (abs(expected) < 6e4) & ((abs(expected) > 1e-30) | (expected == 0)) & (X != 0)
        # The second part of pi has 16 bits too, so each turn of an angle adds a little.
        turns = abs(X) * 1e-10 * (1 + expected**2) if name in ("sin", "cos", "tan") else 0
        is_close = abs(result[name] - expected) <= relative * abs(expected) + absolute + turns
        assert is_close[fits].all(), (name, X[fits & ~is_close], result[name][fits & ~is_close])
        assert np.isnan(result[name][np.isnan(expected)]).all(), name


@pytest.mark.parametrize("target", ["tpu", "interp", "cpu"])
def test_values_round_before_they_are_stored(target):
    """A core keeps 16 bits, so these products have halves and odd numbers that FP16 would lose."""
    x = np.arange(-2047.0, 2048, 89)

    def outputs(b, x):
        return {
            "rounded": b.elementwise(lambda x: (x * 15.5).round() - x * 15.5, x),
            "whole": b.elementwise(lambda x: (x * 31).floor() - x * 31, x),
            "half": b.elementwise(lambda x: Term("half", x * 27) - x * 27, x),
        }

    result = run(target, outputs, x=x)
    np.testing.assert_array_equal(result["rounded"], np.rint(x * 15.5) - x * 15.5)
    np.testing.assert_array_equal(result["whole"], 0)
    np.testing.assert_array_equal(abs(result["half"]), abs((x * 27).astype(np.float16) - x * 27))


def test_whole_quotients_and_remainders_on_the_machine():
    a, divisor = np.meshgrid(np.arange(-50, 50, 1.5), [-7, -3, -0.25, 0.75, 3, 7, 49])
    result = run("tpu", lambda b, a, d: {name: getattr(b, name)(a, d) for name in DIVISIONS}, a=a, d=divisor)
    for name, function in DIVISIONS.items():
        np.testing.assert_array_equal(result[name], function(a, divisor), name)
