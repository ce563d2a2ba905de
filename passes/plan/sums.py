"""Builds the gemm that holds a contraction and what is added to it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kohaku_ir.dialects import phase, plan, tensor
from kohaku_ir.dialects.gating import Saturate
from kohaku_ir.dialects.tensor.contraction import Contraction
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.types import TensorType


def sum_fusion(
    main: Contraction, addends: Sequence[Op], biases: Sequence[Op], shift: int | None = None
) -> plan.Fusion:
    """Every use of a value gets an argument of its own, since it may need a layout of its own.

    Several biases must be constants.
    """
    inputs: list[Op] = []
    arguments: list[Op] = []
    body: list[Op] = []

    def given(value: Op) -> Op:
        inputs.append(value)
        arguments.append(plan.Argument(type=value.tensor_type.with_layout(None)))
        return arguments[-1]

    def computed(term: Op) -> Op:
        if not isinstance(term, Contraction):
            return given(term)
        jobs = term.jobs if isinstance(term, phase.Interleave) else ()
        factors: dict[str, Any] = dict(
            zip((jobs or [term])[0].operand_fields, map(given, term.factors), strict=True)
        )
        body.extend(job.copy(**factors) for job in jobs)
        body.append(term.copy(jobs=body[-len(jobs) :]) if jobs else term.copy(**factors))
        return body[-1]

    terms = [computed(term) for term in (main, *addends)]
    if len(biases) > 1:
        constants = (bias.data.array for bias in biases if isinstance(bias, tensor.Constant))
        biases = [tensor.constant(np.asarray(sum(array.astype(np.float64) for array in constants)))]
    terms += map(given, biases)
    total = terms[0]
    for term in terms[1:]:
        body.append(total := tensor.Add(total, term, origin=main.origin))
    if shift is not None:
        body.append(total := Saturate(total, shift, origin=main.origin))
    fusion = plan.Fusion(
        tuple(inputs), "gemm", type=TensorType(main.shape), origin=main.origin, location=main.location
    )
    for op in (*arguments, *body, plan.Yield((total,))):
        fusion.body.append(op)
    return fusion
