"""Programs of many like calls, written by hand or lowered from layers, and ways to compare them."""

import numpy as np

import kohaku_ir as kir
from kohaku_ir.dialects import choreo as c
from kohaku_ir.dialects.choreo.builder import SectionBuilder, read
from kohaku_ir.formula import Formula, argument
from kohaku_ir.ir.data import Data
from kohaku_ir.layouts import Flat

WORDS = 2


def blend(weight=0.5, stride=1, site="core0", depth=1, shuffle=None):
    """A section with the parameters a, b and out: `out = weight * a + b / 4`. It reads a with a stride.

    With `shuffle`, a seed, it is declared in another order. Also returns where each parameter went.
    """
    a, b, out = params = [c.Param() for _ in range(3)]
    left, right, result = buffers = [c.Fifo(site, depth, WORDS) for _ in range(3)]
    declarations = [*params, *buffers]
    if shuffle is not None:
        np.random.default_rng(shuffle).shuffle(declarations)
    s = SectionBuilder()
    for declaration in declarations:
        s.declare(declaration)
    whole = c.Pattern.run(0, WORDS)
    s.program(site, "read").add(
        *read(a, c.Pattern(0, ((WORDS, stride),)), left), c.Push(left), *read(b, whole, right), c.Push(right)
    )
    formula = Formula.of(argument(0) * weight + argument(1) * 0.25)
    kernel = c.Kernel(
        formula, (WORDS,), (c.Access(0, 0, (1,)), c.Access(1, 0, (1,))), (c.Access(0, 0, (1,)),)
    )
    compute = c.Compute(kernel, (c.View(left), c.View(right)), (result,))
    s.program(site, "compute").add(
        c.Wait(left), c.Wait(right), c.Reserve(result), compute, c.Push(result), c.Pop(left), c.Pop(right)
    )
    s.program(site, "write").add(
        c.Wait(result), c.WriteTiles(result, out, whole), c.WriteBarrier(), c.Pop(result)
    )
    section = s.finish()
    return section, [params.index(param) for param in section.params]


class Stack:
    """Calls of `blend`, each with a section of its own. `expected` is what numpy makes of them."""

    def __init__(self):
        self._rng = np.random.default_rng(0)
        self._ops, self._calls, self.values = [], 0, {}
        self.top = self.call(self.weights(), self.weights(), weight=1.0)

    def _tensor(self, values, role, **fields):
        tensor = c.Tensor(role, type=kir.TensorType((values.size,), layout=Flat()), **fields)
        self._ops.append(tensor)
        self.values[tensor] = values
        return tensor

    def weights(self, words=WORDS):
        values = self._rng.normal(size=(words, 16)).astype(np.float32)
        return self._tensor(values, "constant", data=Data(values.ravel()))

    def call(self, a, b, out=None, base=0, **kind):
        section, order = blend(**kind)
        values = self.values[a][np.arange(WORDS) * kind.get("stride", 1)] * kind.get("weight", 0.5)
        values = values + self.values[b][base : base + WORDS] / 4
        out = out or self._tensor(values, "activation")
        self.values[out] = values
        bindings = [[(a, 0), (b, base), (out, 0)][number] for number in order]
        tensors, bases = zip(*bindings, strict=True)
        self._ops += [section, c.Call(section, tensors, bases * bool(base), origin=f"call{self._calls}")]
        self._calls += 1
        self.top = out
        return out

    def layer(self, **kind):
        return self.call(self.top, self.weights(), **kind)

    def finish(self, *more):
        outputs = {f"y{number}": tensor for number, tensor in enumerate([self.top, *more])}
        self.expected = {key: self.values[tensor].ravel() for key, tensor in outputs.items()}
        return kir.Module([*self._ops, *(c.Output(key, t, type=t.type) for key, t in outputs.items())])


def residual_mlp(layers, inputs=1, width=32):
    b = kir.Builder()
    weights = [[b.input(f"{name}{n}", (width, width)) for name in ("up", "down")] for n in range(layers)]
    outputs = {}
    for k in range(inputs):
        x = b.input(f"x{k}", (8, width))
        for n, (up, down) in enumerate(weights):
            with b.layer(f"layer{n}"):
                x = b.add(x, b.matmul(b.relu(b.matmul(x, up)), down))
        outputs[f"y{k}"] = x
    return b.finish(outputs)


def arrays_for(module, seed=0):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=kind.shape) / 8 for name, kind in module.inputs.items()}


def apply(module, *passes):
    return kir.Pipeline(passes).run(module)


def unrolled(module, target="tpu", **options):
    return kir.compile(module, target, pipeline=kir.default_pipeline(target).without("roll-loops"), **options)


def outline(owner):
    """Each top-level call as 1, and each repeat as its count and the outline of its body."""
    return [
        1 if isinstance(op, c.Call) else (op.count, outline(op))
        for op in owner.body
        if isinstance(op, c.Call | c.Repeat)
    ]


def bits(result):
    return {name: array.tobytes() for name, array in result.items()}
