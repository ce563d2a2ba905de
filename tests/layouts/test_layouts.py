import hashlib
import json
import re
from pathlib import Path

import numpy as np
import pytest

from kohaku_ir import KohakuError
from kohaku_ir.layouts import ChannelBias, ConvEntry, Entry, Flat, LayoutError, Tile
from kohaku_ir.layouts.matrices import Lanes
from kohaku_ir.layouts.views import Permuted, Quantised, Reshaped, Stacked

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "layouts.json").read_text())


def from_key(key):
    numbers = [int(number) for number in re.findall(r"\d+", key)]
    kind = key.split(":")[0]
    if kind == "tile":
        return Tile(numbers[:2], *numbers[2:])
    return {"entry": Entry, "conv": ConvEntry, "bias": ChannelBias, "flat": Flat}[kind](*numbers)


def counting(shape):
    return ((np.arange(np.prod(shape, dtype=int)) * 7) % 2039 + 1).reshape(shape)


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: f"{case['key']}-{case['shape']}")
def test_recorded_bytes(case):
    layout, shape = from_key(case["key"]), tuple(case["shape"])
    raw = layout.pack(counting(shape))
    assert layout.key == case["key"]
    assert len(raw) == layout.nbytes(shape) == case["nbytes"]
    assert hashlib.sha256(raw).hexdigest() == case["sha256"]
    assert np.array_equal(layout.unpack(raw, shape), counting(shape))
    if "geometry" in case:
        assert list(layout.geometry(shape)) == case["geometry"]


def test_layouts_are_values():
    assert len({Entry(2, 3), Entry(2, 3), Tile([1, 2], 1, 1), Tile((1, 2), 1, 1), Flat(), Flat()}) == 3
    with pytest.raises(AttributeError):
        Entry(1, 1).groups = 2


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: Entry(1, 1).pack(np.ones(4)), "rank 2"),
        (lambda: ConvEntry().nbytes((4, 4)), "rank 3"),
        (lambda: Tile((1, 1), 1, 1).pack(np.ones((5, 4))), "larger"),
        (lambda: Entry(1, 1).unpack(bytes(10), (4, 32)), "needs 256 bytes"),
        (lambda: Flat().pack(np.array([1e5])), "beyond FP16"),
        (lambda: Entry(0, 1), "at least 1"),
        (lambda: Lanes(2, 0).nbytes((3, 3)), "axis"),
    ],
)
def test_refusals_say_why(attempt, cause):
    with pytest.raises(LayoutError, match=cause) as raised:
        attempt()
    assert isinstance(raised.value, ValueError) and isinstance(raised.value, KohakuError)


@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        (Lanes(1, 1), (2, 19, 3)),
        (Lanes(2, 0), (5, 2, 6)),
        (Lanes(None, None), (3, 2)),
        (Permuted(Stacked(Entry(2, 1)), (1, 2, 0)), (40, 3, 9)),
        (Reshaped(Entry(2, 2), (16, 128)), (1, 2, 8, 4, 32)),
        (Reshaped(Lanes(1, 1), (3, 20, 2, 2)), (3, 80)),
    ],
    ids=lambda value: getattr(value, "key", ""),
)
def test_offsets_agree_with_packing(layout, shape):
    raw = layout.pack(counting(shape))
    assert np.array_equal(layout.unpack(raw, shape), counting(shape))
    for repeat in layout.repeats:
        assert np.array_equal(np.frombuffer(raw, "<f2")[layout.places(shape) + repeat], counting(shape))


def test_a_split_across_words_has_no_offsets():
    with pytest.raises(LayoutError, match="only the host"):
        Reshaped(Lanes(0, 0), (30,)).offsets((5, 6))


@pytest.mark.parametrize("side", ["a", "b"])
def test_quantised_entries_take_half_the_bytes(side):
    array = np.random.default_rng(0).standard_normal((9, 70))
    layout = Quantised(Entry(2, 1), side)
    raw = layout.pack(array)
    assert 2 * len(raw) == layout.inner.nbytes(array.shape)
    assert np.abs(layout.unpack(raw, array.shape) - array).max() < np.abs(array).max() / 100
