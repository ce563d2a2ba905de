"""Judges a compilation for `tpu`: every element of every stored value, against the operands that it had."""

import warnings
from unittest import mock

import numpy as np

import kohaku_ir as kir
from kohaku_ir.dialects import choreo, plan, tensor
from kohaku_ir.ir.diagnostics import describe
from kohaku_ir.manager.pipeline import Pipeline
from kohaku_ir.passes.lowering.gemm.bodies import sum_of
from kohaku_ir.passes.lowering.selector.schedule import SelectorSchedule
from kohaku_ir.passes.lowering.turn.kind import TurnSchedule
from kohaku_ir.runtime import packing
from kohaku_ir.runtime.compiler import make_target
from support.contraction_bounds import selected, sum_bounds, turned
from support.fp32_judge import check_fp32
from support.intervals import Interval, vector_bounds

LEAST_NORMAL = 2.0**-14
"""Of FP16. A cluster flushes smaller results to zero."""


def check_lowering(module, inputs, pipeline=None, **options):
    """Raise `AssertionError` unless the module is compiled rightly for `tpu`. Else give the outputs.

    The pipeline must plan before its `choreograph`, and all values must fit FP16: there can be no masks.
    """
    target = make_target("tpu", **options)
    steps = list(target.pipeline() if pipeline is None else Pipeline(pipeline))
    cut = [step.name for step in steps].index("choreograph")
    # The bounds say which small results may be flushed, so a warning about those adds nothing.
    with warnings.catch_warnings(action="ignore", category=kir.KohakuWarning):
        planned = Pipeline(steps[:cut]).run(
            module, target.hardware(), cost_model=target.cost_model(), precision=target.precision
        )
        exposed = Pipeline("expose-values").run(planned, target.hardware())
        executable = kir.compile(exposed, "tpu", pipeline=steps[cut:], **options)
        with mock.patch.object(packing, "unpack", wraps=packing.unpack) as unpack:
            stored = executable.run(inputs)
        images = {op.key: np.frombuffer(raw, np.float16) for (op, raw, _), _ in unpack.call_args_list}
        ordinary = kir.compile(planned, "tpu", pipeline=steps[cut:], **options).run(inputs)
    expected, exact = (dict(kir.compile(each, "reference").run(inputs)) for each in (module, planned))
    check_fp32(module, inputs, exact, expected, "the plan")
    seeds = {op.key for op in executable.module.body if isinstance(op, choreo.Input) and op.gradient}
    _check_stored_values(exposed, inputs, stored, images, dict.fromkeys(seeds, stored.report.scale))
    assert ordinary.keys() == expected.keys(), f"the outputs are {list(ordinary)}, not {list(expected)}"
    for key, array in ordinary.items():
        assert array.dtype == expected[key].dtype, f"{key} is {array.dtype}, not {expected[key].dtype}"
        assert np.array_equal(array, stored[key]), f"{key} changes when the values before it are exposed"
    return ordinary


def _check_stored_values(exposed, inputs, stored, images, input_scales):
    """Values are in the model's units. The machine holds each times its scale, a power of two."""
    values, scales, scaled_peaks = {}, {}, []
    for op in exposed.body:
        if isinstance(op, tensor.Input):
            values[op], scales[op] = np.asarray(inputs[op.key]), input_scales.get(op.key)
            scaled_peaks += [scales[op] * abs(values[op]).max(initial=0)] if scales[op] else []
            continue
        if op in values:
            continue
        scales[op] = next((scales[used] for used in op.operands if scales[used]), None)
        if isinstance(op, plan.Fusion | plan.Group):
            given = [(values[used], scales[used]) for used in op.inputs]
            if isinstance(op, plan.Group):
                all_bounds = _group_bounds(op, given)
            elif isinstance(op.schedule, SelectorSchedule):
                all_bounds = [_selector_bounds(op, values, images, scales[op] or 1)]
            elif isinstance(op.schedule, TurnSchedule):
                scale = scales[op] or 1
                kept = turned(given[0][0] * scale, op.tensor_type.layout)
                all_bounds = [Interval.point(_as_drained(kept) / scale)]
            else:
                all_bounds = _fusion_bounds(op, given)
            for result, bounds in zip(op.results, all_bounds, strict=True):
                values[result], scales[result] = stored[_key_of(result)], scales[op]
                _require_within(values[result], bounds, describe(result))
                scaled_peaks += [scales[op] * bounds.magnitude.max(initial=0)] if scales[op] else []
        elif isinstance(op, tensor.Output):
            packed = _fp16(values[op.value], scales[op])
            _require_within(stored[op.key], Interval.point(packed), f"the output {op.key!r}")
        else:
            values[op] = op.compute(*(values[used] for used in op.operands))
    # Too small a scale would let the bounds excuse any result as flushed.
    assert not 0 < max(scaled_peaks, default=0) < 1, "the gradient's scale wastes FP16's range"


def _key_of(value):
    return next(user.key for user in value.users if isinstance(user, tensor.Output))


def _selector_bounds(fusion, values, images, scale):
    """The mask comes from the sum before it is stored, so a sign that was flushed may have been either."""
    gate = fusion.root
    source = gate.value.given
    kept = _as_drained(selected(source, images[_key_of(source)]) * gate.factor) / scale
    sign = np.ones(fusion.shape) if gate.sign is None else values[gate.sign.given]
    surely, possibly = np.where(sign > 0, kept, 0), np.where(sign >= 0, kept, 0)
    return Interval(np.minimum(surely, possibly), np.maximum(surely, possibly))


def _as_drained(array):
    halves = _fp16(array)
    return np.where(abs(halves) < LEAST_NORMAL, 0, halves)


def _group_bounds(group, given):
    """A stream is never in memory, so the fusion that reads it starts from an interval."""
    known = dict(zip(group.arguments, given, strict=True))
    producer, consumer = group.fusions
    operands = [known[used] for used in producer.inputs]
    known[producer.stream] = *_fusion_bounds(producer, operands), _scale_of(operands)
    return _fusion_bounds(consumer, [known[used] for used in consumer.inputs])


def _fusion_bounds(fusion, given):
    """`given` has each input's array or interval, with its scale. There is an interval for each result."""
    scale = _scale_of(given) or 1
    operands = [_as_read(argument, *each) for argument, each in zip(fusion.arguments, given, strict=True)]
    if fusion.kind == "gemm":
        # MXFP7 rounds what the machine holds, and has a least step.
        factors = [operand.low * (each or 1) for operand, (_, each) in zip(operands, given, strict=True)]
        if sum_of(fusion).bias is not None:
            factors[-1] = given[-1][0] * (given[-1][1] or 1)  # it never goes through FP16
        return [Interval(*(_as_drained(end) / scale for end in sum_bounds(fusion, factors)))]
    bounds = dict(zip(fusion.arguments, operands, strict=True))
    for op in fusion.ops:
        bounds[op] = vector_bounds(op, *(bounds[used] for used in op.operands))
    return [Interval(*(_fp16(end, scale) for end in bounds[value])) for value in fusion.yielded]


def _scale_of(given):
    return next((scale for _, scale in given if scale), None)


def _as_read(argument, value, scale):
    if isinstance(value, Interval):
        return value
    is_index = any(isinstance(user, tensor.Gather) and user.indices is argument for user in argument.users)
    return Interval.point(value if is_index else _fp16(value, scale))


def _fp16(array, scale=None):
    with np.errstate(over="ignore"):
        halves = (np.asarray(array, np.float64) * (scale or 1)).astype(np.float16)
    return halves.astype(np.float64) / (scale or 1)


def _require_within(actual, bounds, name):
    assert actual.shape == bounds.low.shape, f"{name} has the shape {actual.shape}, not {bounds.low.shape}"
    wrong = ~(np.isfinite(actual) & (bounds.low <= actual) & (actual <= bounds.high))
    if wrong.any():
        at = tuple(map(int, np.argwhere(wrong)[0]))
        raise AssertionError(
            f"{name} is out of bounds in {wrong.sum()} of {wrong.size} elements: "
            f"at {at}, {actual[at]:.6g} is not in [{bounds.low[at]:.6g}, {bounds.high[at]:.6g}]"
        )
