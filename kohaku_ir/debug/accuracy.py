"""Finds where a model loses precision: each layer's values on a target, against the reference."""

from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from kohaku_ir.debug.numbers import relative_error
from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.tensor.evaluation import exact_values
from kohaku_ir.manager.pipeline import Pipeline
from kohaku_ir.manager.registry import PassLike
from kohaku_ir.module import Module
from kohaku_ir.runtime.compiler import compile, make_target
from kohaku_ir.runtime.executable import Progress, check_inputs
from kohaku_ir.runtime.packing import is_masked


@attrs.frozen
class LayerError:
    """Errors are relative L2. Positions that a softmax mask rules out do not count."""

    name: str
    error: float
    """That of the last value that the layer stores, with all that it inherits."""
    own_error: float
    """The most that one of its jobs adds, against exact arithmetic on the operands that the job was given."""
    peak: float
    """The greatest magnitude among its values."""
    saturated: int = 0
    flushed: int = 0


def compare_layers(
    module: Module,
    inputs: Mapping[str, Any] | None = None,
    target: str = "tpu",
    *,
    pipeline: Iterable[PassLike] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> list[LayerError]:
    """Run a module of tensor ops with every stored value kept. The arguments are those of `compile`."""
    arrays, backend = check_inputs(module, inputs), make_target(target, **options)
    steps = list(backend.pipeline() if pipeline is None else Pipeline(pipeline))
    cut = next((at for at, step in enumerate(steps) if step.name == "choreograph"), len(steps))
    exposed = Pipeline([*steps[:cut], "expose-values"]).run(
        module, backend.hardware(), precision=backend.rounding()
    )
    result = compile(exposed, target, pipeline=steps[cut:], **options).run(arrays, progress=progress)
    given = module.outputs
    probes = {op.value: op for op in exposed.walk(tensor.Output) if op.key not in given}
    actual = {value: result[probe.key] for value, probe in probes.items()}

    layers: dict[str, LayerError] = {}
    for (op, exact), (_, own) in zip(
        exact_values(exposed, arrays), exact_values(exposed, arrays, actual), strict=True
    ):
        if op in probes:
            name, counted = probes[op].origin, ~is_masked(exact)
            stored = actual[op][counted]
            before = layers.get(name, LayerError(name, 0, 0, 0))
            layers[name] = LayerError(
                name,
                relative_error(stored, exact[counted]),
                max(before.own_error, relative_error(stored, own[counted])),
                max(before.peak, float(np.abs(stored).max(initial=0))),
            )
    for run in getattr(result.report, "layers", ()):
        if layer := layers.get(run.name):
            layers[run.name] = attrs.evolve(
                layer, saturated=layer.saturated + run.saturated, flushed=layer.flushed + run.flushed
            )
    return list(layers.values())
