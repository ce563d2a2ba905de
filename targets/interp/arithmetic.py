"""The machine's number formats, each rounded correctly. The simulator has the hardware's last bits too."""

from collections.abc import Sequence

import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.access import walk
from kohaku_ir.formula import LANES
from kohaku_ir.machine import mxfp7

_SIGNIFICANT_BITS = {"fp22": 15, "e8m15": 16}
FP16_MAX = 65504.0


def to_fp16(values: np.ndarray) -> np.ndarray:
    """A finite overflow saturates."""
    return np.where(np.isinf(values), values, np.clip(values, -FP16_MAX, FP16_MAX)).astype(np.float16)


def rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    """To nearest, ties to even, as float64."""
    if dtype == "fp16":
        return to_fp16(values).astype(np.float64)
    dropped = 53 - _SIGNIFICANT_BITS[dtype]
    bits = np.ascontiguousarray(values, np.float64).view(np.int64)
    result = bits >> dropped
    result &= 1
    result += bits
    result += (1 << dropped - 1) - 1
    result &= -1 << dropped
    return result.view(np.float64)


def entries(words: np.ndarray, dtype: str, side: mxfp7.Side) -> np.ndarray:
    """Words of memory as a cluster holds them: the values of MXFP7 entries, `[entries, 128]`."""
    if dtype == "mxfp7":
        blocks = mxfp7.unpack_entries(words.view(np.uint8).reshape(-1, mxfp7.ENTRY_BYTES), side)
    else:
        blocks = mxfp7.quantise(words.reshape(-1, mxfp7.LANES, mxfp7.BLOCK))
    return mxfp7.dequantise(*blocks).reshape(-1, mxfp7.LANES * mxfp7.BLOCK)


def sweep(gemm: choreo.Gemm, a: np.ndarray, b: np.ndarray, accumulator: np.ndarray) -> None:
    left = a[: gemm.rows * gemm.blocks].reshape(gemm.rows, gemm.blocks, 4, -1)
    right = b[: gemm.columns * gemm.blocks].reshape(gemm.columns, gemm.blocks, 4, -1)
    tiles = accumulator[: gemm.acc_tiles].reshape(gemm.rows, gemm.columns, 4, 4).transpose(0, 2, 1, 3)
    total = tiles.reshape(4 * gemm.rows, 4 * gemm.columns)
    for block in range(gemm.blocks):
        term = left[:, block].reshape(4 * gemm.rows, -1) @ right[:, block].reshape(4 * gemm.columns, -1).T
        total = rounded(total + rounded(np.ldexp(term, gemm.shift), "fp22"), "fp22")
    tiles[...] = total.reshape(tiles.shape)


def run_kernel(
    kernel: choreo.Kernel,
    ins: Sequence[tuple[np.ndarray, int]],
    outs: Sequence[tuple[np.ndarray, str]],
    accumulator: np.ndarray,
) -> None:
    sums = accumulator[: kernel.acc_tiles].reshape(kernel.accumulators, kernel.points, LANES)
    loaded = []
    for load in kernel.loads:
        page, offset = ins[load.view]
        loaded.append(page[offset + load.offset + walk(kernel.dims(load))])
    results = [
        rounded(np.broadcast_to(result, (kernel.points, LANES)), "e8m15")
        for result in kernel.formula.evaluate(*loaded, *sums)
    ]
    for store, result in zip(kernel.stores, results, strict=False):
        page, dtype = outs[store.view]
        page[store.offset + walk(kernel.dims(store))] = rounded(result, dtype)
    for total, result in zip(sums, results[len(kernel.stores) :], strict=True):
        total[...] = result
