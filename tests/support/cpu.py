"""Arrays in every memory order, and one-op modules, for the tests of the `cpu` target."""

import ctypes
import mmap

import numpy as np

import kohaku_ir as kir

ORDERS = ("row-major", "channels-last", "column-major", "reversed", "every other")


def fenced(array, at_end):
    """A row-major copy that touches a page which cannot be read, so that a stray load is a crash."""
    pages = -(-array.nbytes // mmap.PAGESIZE)
    block = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        start = ctypes.c_void_p(block.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(start, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = (pages + 1) * mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    copy = block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    copy.flags.writeable = False
    return copy


def in_order(array, order, at_end=True):
    """The same values in another memory order, read-only and fenced."""
    if order == "channels-last" and array.ndim == 4:
        return fenced(array.transpose(0, 2, 3, 1), at_end).transpose(0, 3, 1, 2)
    if order == "column-major":
        return fenced(array.T, at_end).T
    if order == "reversed" and array.ndim:
        return np.flip(fenced(np.flip(array), at_end))
    if order == "every other" and array.ndim:
        return fenced(np.repeat(array, 2, -1), at_end)[..., ::2]
    return fenced(array, at_end)


def gradient_module(d, w, geometry, constant=True):
    """From the input "d", and "w" unless the weights are constant, to "dx"."""
    b = kir.Builder()
    weights = b.constant(w) if constant else b.input("w", w.shape)
    return b.finish({"dx": b.conv2d_input_grad(b.input("d", d.shape), weights, *geometry)})


def layer(batch, channels, filters, size, kernel, stride=1, padding=0, groups=1, seed=0):
    """d, w and the geometry of a square convolution's gradient."""
    rng, side = np.random.default_rng(seed), (size + 2 * padding - kernel) // stride + 1
    d = rng.standard_normal((batch, filters, side, side), np.float32)
    w = rng.standard_normal((filters, channels // groups, kernel, kernel), np.float32)
    return d, w, ((batch, channels, size, size), (stride,) * 2, (padding,) * 4, (1, 1), groups)


def assert_close(actual, expected, tolerance=1e-5):
    """Infinities and NaNs in the same places, and the rest within the tolerance of the largest value."""
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
