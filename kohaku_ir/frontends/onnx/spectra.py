"""ONNX's Fourier transforms, as products with a constant matrix. A last axis of two holds complex numbers."""

import numpy as np

from kohaku_ir.frontends.builder.core import Operand, axis_of
from kohaku_ir.frontends.onnx.building import OnnxBuilder as B
from kohaku_ir.frontends.onnx.registry import register_converter
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.limits import limits


@register_converter("DFT")
def _dft(
    b: B, x: Op, length: Op | None = None, axis: Operand = None, *, inverse: int = 0, onesided: int = 0
) -> Op:
    default = -2 if b.opset >= 20 else 1
    at = axis_of(default if axis is None else b.known_ints(axis, "the axis")[0], len(x.shape))
    if at == len(x.shape) - 1:
        raise KohakuError("the last axis holds the parts of each number, and cannot be transformed")
    whole = 2 * (x.shape[at] - 1) if inverse and onesided else x.shape[at]
    count = whole if length is None else b.known_ints(length, "the length")[0]
    return b.transpose(_transformed(b, b.transpose(x, at, -2), count, bool(inverse), bool(onesided)), at, -2)


@register_converter("STFT")
def _stft(
    b: B, x: Op, step: Op, window: Op | None = None, length: Op | None = None, *, onesided: int = 1
) -> Op:
    if window is None and length is None:
        raise KohakuError("it needs a window or the length of a frame")
    (count,) = window.shape if window is not None else b.known_ints(length, "the length of a frame")
    frames = b.transpose(b.unfold(x, 1, count, *b.known_ints(step, "the step")), 2, 3)
    frames = frames if window is None else b.mul(frames, b.unsqueeze(window, 1))
    return _transformed(b, frames, count, False, bool(onesided))


def _transformed(b: B, x: Op, count: int, inverse: bool, onesided: bool) -> Op:
    """Along the last axis but one, which is cut or filled with zeros to the transform's length."""
    *outer, given, parts = x.shape
    if parts not in (1, 2) or count < 1:
        raise KohakuError(f"cannot take a transform of length {count} of {x.shape}")
    limits.require("file_bytes", 32 * given * count, f"the matrix of a transform of length {count}")
    # Each row is what numpy makes of one part of one element.
    units = np.kron(np.eye(given), np.array([[1], [1j]])[:parts])
    if inverse and onesided:
        matrix = np.fft.irfft(units, count)[..., None]
    else:
        rows = (np.fft.ifft if inverse else np.fft.fft)(units, count)[
            :, : count // 2 + 1 if onesided else count
        ]
        matrix = np.stack([rows.real, rows.imag], -1)
    return b.reshape(
        b.matmul(b.flatten(x, -2), matrix.reshape(given * parts, -1)), (*outer, *matrix.shape[1:])
    )
