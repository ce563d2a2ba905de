"""A small dialect for testing the core, declared as a user would."""

from typing import Any

import numpy as np

from kohaku_ir import KohakuError, Module, Pass, register_pass
from kohaku_ir.ir.affine import Index
from kohaku_ir.ir.data import Data
from kohaku_ir.ir.op import Op, op, operand
from kohaku_ir.ir.records import record
from kohaku_ir.ir.signature import ModuleInput, ModuleOutput
from kohaku_ir.ir.types import TensorType

VECTOR = TensorType((4,))


@op("toy.input")
class Input(ModuleInput):
    pass


@op("toy.output")
class Output(ModuleOutput):
    value: Op = operand()

    def infer(self):
        return self.value.type


@op("toy.constant")
class Constant(Op):
    data: Data

    def infer(self):
        return TensorType(self.data.array.shape)


@op("toy.scale")
class Scale(Op):
    x: Op = operand()
    by: float = 1.0

    def infer(self):
        return self.x.type


@op("toy.add")
class Add(Op):
    a: Op = operand()
    b: Op = operand()

    def infer(self):
        if self.a.shape != self.b.shape:
            raise KohakuError(f"cannot add {self.a.type} and {self.b.type}")
        return self.a.type


@op("toy.loop")
class Loop(Op):
    has_body = True
    prefix = "i"
    count: int


@record
class ToyRef:
    source: Op
    at: Index = 0


@op("toy.touch")
class Touch(Op):
    window: ToyRef = operand()


@op("toy.note")
class Note(Op):
    value: Any = None


def chain(length):
    ops = [Input("x", type=VECTOR)]
    for _ in range(length):
        ops.append(Scale(ops[-1], 2.0))
    return Module([*ops, Output("y", ops[-1])])


def with_weights(size=100):
    weights = Constant(Data(np.arange(size, dtype=np.float32)))
    x = Input("x", type=weights.type)
    return Module([Output("y", Add(x, weights))])


SAMPLE = """\
kir 1
%input0 = toy.input key="x" : float32[4]
%constant0 = toy.constant data=Data(float32[4], [0.1, -0.0, inf, 3e+38]) : float32[4]
%add0 = toy.add a=%input0 b=%constant0 : float32[4] @"layer \\"1\\" // é"
%i0 = toy.loop count=3 {
  %i1 = toy.loop count=2 {
    toy.touch window=ToyRef(source=%add0, at=8+4*%i0-1*%i1)
  }
  %scale0 = toy.scale x=%add0 by=0.5 : float32[4]
  toy.touch window=ToyRef(source=%scale0)
}
toy.note value=[1, -2.5, "a", true, none, [], [[3]], int32[2,0]]
toy.output key="y" value=%add0 : float32[4]
"""


@register_pass("toy-multiply")
class Multiply(Pass):
    """Multiply every factor."""

    by: float = 2.0
    note: str = ""
    sizes: tuple[int, ...] = ()

    def run(self, module, ctx):
        for scale in module.walk(Scale):
            ctx.rewriter.update(scale, by=scale.by * self.by)


@register_pass("toy-merge-one")
def merge_one(module, ctx):
    """Merge the first two scalings."""
    for scale in module.walk(Scale):
        if isinstance(inner := scale.x, Scale):
            ctx.rewriter.update(scale, x=inner.x, by=scale.by * inner.by)
            ctx.rewriter.erase(inner)
            return
