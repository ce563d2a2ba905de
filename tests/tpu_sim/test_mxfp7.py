from pathlib import Path

import numpy as np
import pytest

from kohaku_ir.machine import mxfp7
from kohaku_ir.support.errors import KohakuError

RECORDED = np.load(Path(__file__).parents[1] / "data/golden/quant.npz")


def test_quantise_matches_the_rtl():
    q, scale = mxfp7.quantise(RECORDED["fp16_bits"].view(np.float16))
    np.testing.assert_array_equal(scale, RECORDED["scale"])
    np.testing.assert_array_equal(q, RECORDED["q"])


@pytest.mark.parametrize("side", "ab")
def test_packing_matches_the_rtl(side):
    packed = RECORDED[f"packed_{side}"]
    np.testing.assert_array_equal(mxfp7.pack_entries(RECORDED["q"], RECORDED["scale"], side), packed)
    q, scale = mxfp7.unpack_entries(packed, side)
    np.testing.assert_array_equal(q, RECORDED["q"])
    np.testing.assert_array_equal(scale, RECORDED["scale"])


def test_many_blocks_come_back_within_half_a_step():
    values = np.random.default_rng(0).standard_normal((2500, 4, 32)).astype(np.float16)
    q, scale = mxfp7.unpack_entries(mxfp7.pack_entries(*mxfp7.quantise(values), "b"), "b")
    steps = np.abs(mxfp7.dequantise(q, scale) - values) / mxfp7.scale_value(scale)[..., None]
    assert steps.max() < 0.52


def test_wrong_arrays_are_refused():
    with pytest.raises(KohakuError, match="float16"):
        mxfp7.quantise(np.zeros((4, 32), np.float32))
    with pytest.raises(KohakuError, match="side"):
        mxfp7.unpack_entries(np.zeros(128, np.uint8), "c")
