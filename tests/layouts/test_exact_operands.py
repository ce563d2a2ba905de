import numpy as np
import pytest

from kohaku_ir.layouts import LayoutError
from kohaku_ir.layouts.digits import Digits, Exact


@pytest.mark.parametrize("side", "ab")
def test_small_integers_times_a_power_of_two_are_held_exactly(side):
    rng = np.random.default_rng(0)
    array = np.ldexp(rng.integers(-63, 64, (9, 4, 32)), rng.integers(-20, 12, (9, 4, 1)))
    np.testing.assert_array_equal(Exact(side).unpack(Exact(side).pack(array), array.shape), array)


def test_what_would_be_rounded_is_refused():
    with pytest.raises(LayoutError, match="exactly"):
        Exact("a").pack(np.full((1, 4, 32), 65.0))


@pytest.mark.parametrize("layout", [Digits(3, 50), Digits(8, 25, shuffled=True)])
def test_digits_keep_14_bits(layout):
    rng = np.random.default_rng(0)
    bias = rng.choice([-1, 1], 50) * np.exp(rng.uniform(-3, 11, 50))
    np.testing.assert_allclose(layout.unpack(layout.pack(bias), bias.shape), bias, rtol=2.0**-14)
