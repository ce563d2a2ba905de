"""Masks whose truth values share numbers."""

import numpy as np
import pytest

from kohaku_ir.layouts import LayoutError
from kohaku_ir.layouts.bits import Bits, Fold
from kohaku_ir.layouts.matrices import Lanes


def test_indices_that_are_a_spacing_apart_share_a_number():
    mask = np.array([[1, 0, 0, 1, 1, 1]], bool)
    raw = Bits(Lanes(1, 1), (Fold(), Fold(3, 2))).pack(mask)
    assert np.frombuffer(raw, "<f2").tolist() == [0b101, 0b110] + [0] * 14


@pytest.mark.parametrize("seed", range(8))
def test_any_mask_comes_back(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(1, 20, 3)) < 0.5
    folds = tuple(Fold(int(rng.integers(1, 3)), int(rng.integers(1, 6))) for _ in range(3))
    layout = Bits(Lanes(1, 1), folds)
    np.testing.assert_array_equal(layout.unpack(layout.pack(mask), mask.shape), mask)


def test_more_bits_than_fp16_holds_are_refused():
    with pytest.raises(LayoutError, match="limit of 11"):
        Bits(Lanes(0, 0), (Fold(12),)).pack(np.ones(24, bool))
