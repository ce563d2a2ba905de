"""`grad`: the walk from the outputs back to the inputs."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import TypeVar

from kohaku_ir.autodiff import windows  # noqa: F401
from kohaku_ir.autodiff.batch_norm import batch_norm_gradients
from kohaku_ir.autodiff.rules import composite_gradient, gradient, has_gradient
from kohaku_ir.dialects.tensor import Add, BroadcastTo, Input, Output, constant, dtype_of
from kohaku_ir.dialects.tensor.gradient_marks import StopGradient, SurrogateGradient
from kohaku_ir.ir.diagnostics import describe
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.ir.signature import Boundary
from kohaku_ir.ir.types import TensorType
from kohaku_ir.module import Module
from kohaku_ir.safety.verification import verify
from kohaku_ir.support.errors import KohakuError, unknown

BoundaryT = TypeVar("BoundaryT", bound=Boundary)


def grad(module: Module, wrt: Sequence[str] | None = None, *, of: Sequence[str] | None = None) -> Module:
    """A copy of the module that also computes the gradients of the inputs and states `wrt`.

    It takes a gradient `d_<name>` for each output in `of`, and gives `d_<name>` for each name in `wrt`.
    They default to all inputs and outputs that hold floats. The original outputs stay.
    """
    verify(module)
    module = module.copy()
    named = {name: op for op in module.walk(Input) for name in (op.key, *getattr(op, "aliases", ()))}
    inputs = _chosen("input", named, wrt)
    outputs = _chosen("output", {op.key: op for op in module.walk(Output) if not op.is_state}, of)
    _require_free(outputs, named, "input")
    _require_free(inputs, module.outputs, "output")
    rewriter = Rewriter(module)
    seeds = [
        (output.value, rewriter.insert(Input(f"d_{name}", seed=True, type=TensorType(output.shape))))
        for name, output in outputs.items()
    ]
    gradients = backpropagate(module, seeds, list(inputs.values()))
    for name, value in inputs.items():
        rewriter.insert(Output(f"d_{name}", gradients.get(value) or BroadcastTo(constant(0), value.shape)))
    verify(module)
    return module


def backpropagate(
    module: Module,
    seeds: Sequence[tuple[Op, Op]],
    sources: Sequence[Op],
    before_rule: Callable[[Op, Op], None] = lambda op, gradient: None,
) -> dict[Op, Op]:
    """Append the gradients of all that leads from the sources to some values. `seeds` gives theirs."""
    forward = list(module.body)
    active = _active(forward, sources, [value for value, _ in seeds])
    tape = _Tape(module)
    for value, seed in seeds:
        tape.add(value, seed, value)
    for op in reversed(forward):
        if op in active and op in tape.gradients and not isinstance(op, Input):
            before_rule(op, tape.gradients[op])
            _propagate(op, tape, active)
    return tape.gradients


class _Tape:
    """The gradient of each value so far."""

    def __init__(self, module: Module) -> None:
        self.rewriter = Rewriter(module)
        self.gradients: dict[Op, Op] = {}

    def add(self, value: Op, share: Op, source: Op) -> None:
        total = Add(self.gradients[value], share) if value in self.gradients else share
        # New ops take their origin from the op that they are placed by.
        origin = f"{source.origin}.grad" if source.origin else "grad"
        marker = self.rewriter.insert(Output("", value, origin=origin, location=source.location))
        self.rewriter.update(marker, value=total)
        self.rewriter.erase(marker)
        self.gradients[value] = total


def _propagate(op: Op, tape: _Tape, active: set[Op]) -> None:
    d = tape.gradients[op]
    shares: Sequence[tuple[Op, Op | None]]
    if both := batch_norm_gradients(op, d):
        shares = [(value, share) for value, share in both if value in active]
    elif composite := composite_gradient(op, d):
        shares = [composite]
    else:
        shares = [(x, gradient(op, d, i)) for i, x in enumerate(op.operands) if x in active]
    for value, share in shares:
        if share is not None:
            if share.shape != value.shape:
                raise KohakuError(f"the gradient rule of {describe(op)} gave {share.type} for {value.type}")
            tape.add(value, share, op)


def _chosen(side: str, known: dict[str, BoundaryT], names: Sequence[str] | None) -> dict[str, BoundaryT]:
    if names is None:
        names = [name for name, op in known.items() if dtype_of(op) == "float32" and not op.is_state]
    names = list(dict.fromkeys([names] if isinstance(names, str) else names))
    for name in names:
        if name not in known:
            raise unknown(side, name, known)
        if dtype_of(known[name]) != "float32":
            raise KohakuError(f"the {side} {name!r} is {known[name].type}, and only floats have gradients")
    if not names:
        raise KohakuError(f"there is no {side} of floats to differentiate; grad takes a module of tensor ops")
    return {name: known[name] for name in names}


def _require_free(names: Iterable[str], taken: Container[str], side: str) -> None:
    for name in names:
        if f"d_{name}" in taken:
            raise KohakuError(f"the module already has an {side} named 'd_{name}'; choose with wrt= and of=")


def _differentiated_operands(op: Op) -> list[Op]:
    if isinstance(op, SurrogateGradient):
        return [op.surrogate]
    return [] if isinstance(op, StopGradient) else op.operands


def _active(forward: list[Op], inputs: Sequence[Op], outputs: Sequence[Op]) -> set[Op]:
    """The floats that lie on a path from the inputs to the outputs."""
    varying = set(inputs)
    for op in forward:
        holds_floats = op.type is not None and op.type.dtype == "float32" and op.type.size
        if holds_floats and any(value in varying for value in _differentiated_operands(op)):
            varying.add(op)
    active = {value for value in outputs if value in varying and value.tensor_type.size}
    for op in reversed(forward):
        if op in active:
            used = _differentiated_operands(op)
            active.update(value for value in used if value in varying and value.tensor_type.size)
    missing = {
        op.name: op for op in forward if op in active and not (isinstance(op, Boundary) or has_gradient(op))
    }
    if missing:
        raise KohakuError(
            f"cannot differentiate {', '.join(map(describe, missing.values()))}; "
            "call grad before lowering, or add a rule with @kohaku_ir.autodiff.gradient.register"
        )
    return active
