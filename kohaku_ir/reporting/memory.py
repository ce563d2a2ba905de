"""Where each tensor of a choreography is in DRAM, and from which call to which it is needed."""

from typing import Any

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.sections import invocations
from kohaku_ir.draw.sheet import type_text
from kohaku_ir.ir.op import Op
from kohaku_ir.machine import WORD_BYTES
from kohaku_ir.module import Module
from kohaku_ir.text.printer import name_ops


def memory_map(module: Module) -> dict[str, Any]:
    calls = list(invocations(module))
    uses: dict[Op, list[int]] = {}
    for at, call in enumerate(calls):
        for tensor, _ in call.bindings:
            uses.setdefault(tensor, []).append(at)
    names = name_ops(module)
    tensors = []
    for tensor in module.walk(choreo.Tensor):
        if tensor.address is None or tensor not in uses:
            continue
        is_output = any(isinstance(user, choreo.Output) for user in tensor.users)
        tensors.append(
            {
                "name": f"{names[tensor]} {type_text(tensor.tensor_type)}",
                "role": "output" if is_output else tensor.role,
                "address": tensor.address * WORD_BYTES,
                "bytes": tensor.words * WORD_BYTES,
                "first": uses[tensor][0] if tensor.role == "activation" else 0,
                "last": len(calls) - 1 if is_output or tensor.role == "constant" else uses[tensor][-1],
            }
        )
    return {"calls": [call.origin or names[call.section] for call in calls], "tensors": tensors}
