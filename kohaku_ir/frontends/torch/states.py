"""Makes states of the buffers that a model changes, and of its parameters if it is to be trained."""

from typing import Any

from torch.export.graph_signature import InputKind, OutputKind

from kohaku_ir.dialects.tensor import constant
from kohaku_ir.dialects.tensor.state import State
from kohaku_ir.frontends.builder.core import numbers_of
from kohaku_ir.frontends.importing import ImportBuilder
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError

# A run works on its own copy of each input, so a change to one is not handed back.
_NO_CHANGE = (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION, OutputKind.TOKEN)


def changed_buffers(program: Any) -> dict[Any, Any]:
    """For each placeholder that the program changes, the node of its next value."""
    placeholders = {spec.target: node for node, spec in _placeholders(program)}
    changes = {}
    for spec, source in zip(
        program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True
    ):
        if spec.kind not in _NO_CHANGE:
            if spec.kind != OutputKind.BUFFER_MUTATION:
                raise KohakuError(f"the model changes {spec.target!r} as it runs; make it a buffer")
            changes[placeholders[spec.target]] = source
    return changes


def add_states(b: ImportBuilder, program: Any, changes: dict[Any, Any], trainable: bool) -> dict[Any, Op]:
    """By placeholder. Tied parameters are one state, under the first of their names."""
    weights = {**program.state_dict, **program.constants}
    tied: dict[int, dict[str, Any]] = {}
    for node, spec in _placeholders(program):
        if node in changes or (trainable and spec.kind == InputKind.PARAMETER):
            tied.setdefault(id(weights[spec.target]), {})[spec.target] = node
    states: dict[Any, Op] = {}
    for nodes in tied.values():
        name, *aliases = nodes
        data = constant(*numbers_of(weights[name], None, f"the state {name!r}")).data
        state = State(name, data=data, frozen=not weights[name].requires_grad, aliases=tuple(aliases))
        states |= dict.fromkeys(nodes.values(), b._declare(state, "a parameter or a buffer"))
    return states


def _placeholders(program: Any) -> list[tuple[Any, Any]]:
    return list(
        zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    )
