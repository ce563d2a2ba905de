"""Holds each element of a result to what FP32's rounding can explain for that element."""

import numpy as np

from kohaku_ir.dialects import tensor
from support.intervals import is_selection

NOISE = 2.0**-20
"""The most by which a trial moves a value: 16 roundings of FP32."""
MARGIN, TRIALS = 4, 24
_EXACT_STEPS = ("arg", "const", "neg", "abs", "max", "min", "lt", "eq", "select")


def check_fp32(module, inputs, actual, expected, who):
    """Raise `AssertionError` unless `actual` is `expected`, both being the module's outputs for the inputs.

    An element's tolerance is how far it moves when the reference is run with noise on every value. So it
    grows where a sum cancels or a comparison is near a tie, and `actual` has no part in it.
    """
    assert actual.keys() == expected.keys(), f"{who} gives the outputs {list(actual)}, not {list(expected)}"
    errors, tolerances = {}, {}
    for key, wanted in expected.items():
        found = actual[key]
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), f"{who} changes the type of {key}"
        assert np.isfinite(wanted).all(), f"{key} is not finite, so it cannot be judged"
        errors[key] = abs(found.astype(np.float64) - wanted)
        tolerances[key] = MARGIN * NOISE * abs(wanted.astype(np.float64)) + np.finfo(np.float32).tiny
    exact = None
    # Trials only widen the tolerances, so they can stop once all is explained.
    for trial in range(TRIALS):
        if all((errors[key] <= tolerances[key]).all() for key in expected):
            return
        exact = exact or _outputs(module, inputs, lambda array: array)
        noisy = _outputs(module, inputs, lambda array, trial=trial: _with_noise(array, trial))
        for key in expected:
            tolerances[key] = np.fmax(tolerances[key], MARGIN * abs(noisy[key] - exact[key]))
    for key in expected:
        wrong = ~(errors[key] <= tolerances[key])
        if wrong.any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            raise AssertionError(
                f"{who} is wrong in {wrong.sum()} of {wrong.size} elements of {key}: at {at}, "
                f"{actual[key][at]:.8g} is not within {tolerances[key][at]:.2g} of {expected[key][at]:.8g}"
            )


def _outputs(module, inputs, disturb):
    values, outputs = {}, {}
    for op in module.body:
        if isinstance(op, tensor.Output):
            outputs[op.key] = values[op.value].astype(np.float64)
            continue
        is_input = isinstance(op, tensor.Input)
        value = inputs[op.key] if is_input else op.compute(*(values[used] for used in op.operands))
        values[op] = disturb(value.astype(np.float64)) if _may_round(op) else value
    return outputs


def _may_round(op):
    if op.type is None or op.type.dtype != "float32" or is_selection(op):
        return False
    return not isinstance(op, tensor.Elementwise) or any(s.kind not in _EXACT_STEPS for s in op.formula.steps)


def _with_noise(array, trial):
    """The noise is a hash of the value, so that equal values stay tied as they do under rounding."""
    bits = array.flatten().view(np.uint64) + np.uint64(trial)
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        bits = (bits ^ bits >> np.uint64(31)) * np.uint64(multiplier)
    return array * (1 + NOISE * (bits.view(np.int64) / 2.0**63).reshape(array.shape))
