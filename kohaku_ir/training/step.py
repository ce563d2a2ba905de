"""`training_step`: the forward pass, the backward pass and the update as one module."""

from kohaku_ir.autodiff.backward import backpropagate
from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.tensor.contraction import Contraction
from kohaku_ir.dialects.tensor.editing import broadcast_to
from kohaku_ir.dialects.tensor.state import Assign, State, is_kept_by_machine
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.module import Module
from kohaku_ir.safety.verification import verify
from kohaku_ir.support.errors import KohakuError, unknown
from kohaku_ir.training.loss_scaling import LossScaling
from kohaku_ir.training.optimizers import Optimizer, Step
from kohaku_ir.training.writer import PREFIX, Writer


def training_step(module: Module, loss: str = "output", *, optimizer: Optimizer) -> Module:
    """A copy of the module whose every run also moves the parameters down the gradient of an output.

    The parameters are the states of floats that are neither frozen nor assigned. Inputs and outputs stay.
    """
    verify(module)
    if not isinstance(optimizer, Optimizer):
        raise KohakuError(
            f"the optimizer is one of kir.optim, such as kir.optim.Adam(), not {optimizer!r:.80}"
        )
    module = module.copy()
    value, parameters = _loss(module, loss), _parameters(module)
    buffers = [op for op in module.walk(Assign) if is_kept_by_machine(op)]
    rewriter = Rewriter(module)
    shared = Writer(rewriter, "optimizer")
    scaling = LossScaling(shared)

    def watch_factors(op: Op, gradient: Op) -> None:
        if isinstance(op, Contraction):
            scaling.watch(gradient)

    gradients = backpropagate(
        module, [(value, broadcast_to(scaling.scale, value.shape))], parameters, watch_factors
    )
    trained = [parameter for parameter in parameters if parameter in gradients]
    if not trained:
        raise KohakuError(f"the loss {loss!r} depends on no parameter")
    for parameter in trained:
        scaling.watch(gradients[parameter])
    step = _begin(shared, optimizer, scaling.finish())
    for parameter in trained:
        rewriter.update(parameter, encoding="compensated")
        optimizer._update(Writer(rewriter, parameter.key), parameter, gradients[parameter], step)
    for op in buffers:
        kept = Writer(rewriter, op.key).formula(
            lambda scale, new, old: scale.select(new, old), step.scale, op.value, op.state
        )
        rewriter.move(op, after=kept)
        rewriter.update(op, value=kept, origin=kept.origin)
    verify(module)
    return module


def _loss(module: Module, name: str) -> Op:
    outputs = {op.key: op.value for op in module.walk(tensor.Output) if not op.is_state}
    if not isinstance(name, str) or name not in outputs:
        raise unknown("output", name, outputs)
    value = outputs[name]
    if value.tensor_type.size != 1 or tensor.dtype_of(value) != "float32":
        raise KohakuError(f"a loss is one float, and the output {name!r} is {value.type}; take its mean")
    return value


def _parameters(module: Module) -> list[State]:
    for op in module.walk(tensor.Input):
        if op.key.startswith(PREFIX):
            raise KohakuError(
                f"{op.key!r} has a name that an optimizer needs; is this a training step already?"
            )
    floats = [op for op in module.walk(State) if tensor.dtype_of(op) == "float32"]
    parameters = [op for op in floats if not op.frozen and op.assignment is None]
    if not parameters:
        raise KohakuError("the module has no parameter to train; import the model with trainable=True")
    return parameters


def _begin(w: Writer, optimizer: Optimizer, scale: Op) -> Step:
    count = w.state("step", 0, "compensated")
    number = w.formula(lambda count: count + 1, count)
    w.increase(count, lambda scale: scale.select(1, 0), scale)
    lr, applied = w.state("lr", optimizer.lr, "root"), w.state("applied_lr", 0, "root")
    return Step(w.assign(applied, lambda _, scale, lr: scale.select(lr, 0), scale, lr), scale, number)
