"""Keeps gradients within FP16, and finds the steps in which that failed.

The machine saturates without a sign. So a step measures its gradients, and one that comes near the limit
counts as an overflow. The scale is a power of two, so it changes no result on a target with float32.
"""

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.training import FINITE, InRange
from kohaku_ir.formula import Term
from kohaku_ir.ir.op import Op
from kohaku_ir.training.writer import Writer

_FIRST, _LEAST, _GREATEST = 2.0**8, 2.0**-14, 2.0**15
_FAR_BELOW, _BELOW, _ABOVE = 2.0**6, 2.0**10, 2.0**12
"""The scale follows the peak of the scaled gradients, which should lie between the last two."""
_ONE_CORE = 1 << 14
"""One core finds a maximum alone, so that of more elements is found in two steps."""


class LossScaling:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self.scale = writer.state("loss_scale", _FIRST, "plain")
        self._peak: Op | None = None
        self._watched: set[Op] = set()

    def watch(self, gradient: Op) -> None:
        while isinstance(gradient, tensor.TensorOp) and gradient.is_view:
            gradient = gradient.operands[0]
        if gradient in self._watched or not gradient.tensor_type.size:
            return
        self._watched.add(gradient)
        w = self._writer
        # A maximum may ignore a NaN.
        peak = w.formula(lambda g: (abs(g) < FINITE).select(abs(g), FINITE), gradient)
        if peak.tensor_type.size > _ONE_CORE and len(peak.shape) > 1:
            kept = peak.shape.index(max(peak.shape))
            peak = w.add(
                tensor.ReduceMax(peak, tuple(axis for axis in range(len(peak.shape)) if axis != kept))
            )
        if peak.shape:
            peak = w.add(tensor.ReduceMax(peak, tuple(range(len(peak.shape)))))
        self._peak = peak if self._peak is None else w.formula(Term.max, peak, self._peak)

    def finish(self) -> Op:
        """Adapt the scale. The result is the scale of this step, or zero if it overflowed."""
        assert self._peak is not None
        fits = self._writer.add(InRange(self._peak))
        self._writer.assign(self.scale, _next_scale, fits, self._peak)
        return self._writer.formula(lambda fits, scale: fits.select(scale, 0), fits, self.scale)


def _next_scale(scale: Term, fits: Term, peak: Term) -> Term:
    rise = (peak < _FAR_BELOW).select(8, (peak < _BELOW).select(2, 1))
    factor = fits.select((peak > _ABOVE).select(1 / 2, rise), 1 / 16)
    return (scale * factor).max(_LEAST).min(_GREATEST)
