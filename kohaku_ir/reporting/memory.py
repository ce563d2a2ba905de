"""Where each tensor of a choreography is in DRAM, and from which call to which it is needed."""

from typing import Any

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.sections import invocations
from kohaku_ir.draw.sheet import type_text
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.signature import Boundary
from kohaku_ir.machine import WORD_BYTES
from kohaku_ir.module import Module
from kohaku_ir.runtime.summary import layer_name
from kohaku_ir.text.printer import name_ops


def memory_map(module: Module) -> dict[str, Any]:
    """Only activations share their words, so every other tensor is there from the start to the end."""
    calls = list(invocations(module))
    layers = [layer_name(call.origin) for call in calls]
    uses: dict[Op, list[int]] = {}
    for at, call in enumerate(calls):
        for tensor, _ in call.bindings:
            uses.setdefault(tensor, []).append(at)
    names = name_ops(module)
    tensors = []
    for tensor in module.walk(choreo.Tensor):
        if tensor.address is None or tensor not in uses:
            continue
        outputs = [user for user in tensor.users if isinstance(user, choreo.Output)]
        keys = [tensor.key, *(op.key for op in (tensor.source, *outputs) if isinstance(op, Boundary))]
        is_temporary = tensor.role == "activation"
        tensors.append(
            {
                "name": " ".join([names[tensor], *map(repr, filter(None, keys))]),
                "type": type_text(tensor.tensor_type),
                "layer": layers[uses[tensor][0]],
                "role": "output" if outputs and is_temporary else tensor.role,
                "address": tensor.address * WORD_BYTES,
                "bytes": tensor.words * WORD_BYTES,
                "first": uses[tensor][0] if is_temporary else 0,
                "last": uses[tensor][-1] if is_temporary and not outputs else len(calls) - 1,
            }
        )
    return {"calls": layers, "tensors": tensors}
