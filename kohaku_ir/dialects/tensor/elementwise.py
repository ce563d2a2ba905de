"""Ops that apply a formula to each element of their broadcast operands."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

import attrs
import numpy as np

from kohaku_ir.dialects.tensor.base import TensorOp, broadcast_shapes, dtype_of
from kohaku_ir.formula import Formula, Term, argument
from kohaku_ir.ir.op import Op, op, op_family, operand
from kohaku_ir.ir.types import DTYPES, TensorType
from kohaku_ir.support.errors import KohakuError, unknown


@op_family
class Elementwise(TensorOp):
    """A subclass defines `trace`; its meaning, derivative and code for every target follow from that.

    A formula sees truth values as 1 and 0. An integer result is the formula's, rounded toward zero.
    """

    gives: ClassVar[str | None] = "float32"
    """The dtype of the result; None for that of the widest operand."""

    def trace(self, *args: Any, **kwargs: Any) -> Term:
        """The result for one element, given a `Term` for each of `operands`."""
        raise KohakuError(f"{self.name} must define trace(self, ...), with one argument for each operand")

    @property
    def formula(self) -> Formula:
        """Argument `i` is `operands[i]`. Use `formula.expanded()` for the machine's primitives alone."""
        key = (self.__class__, len(self.operands), repr(self.attributes))
        if key not in _TRACED:
            _TRACED[key] = Formula.of(self.trace(*map(argument, range(len(self.operands)))))
        return _TRACED[key]

    def infer(self) -> TensorType:
        operands = self.operands
        first = operands[0].type if operands else None
        if first and first.layout is None and self.gives in (None, first.dtype):
            # Most operands share one type, which is then the result's.
            for value in operands:
                if value.type is not first and value.type != first:
                    break
            else:
                return first
        shape = broadcast_shapes(*(value.shape for value in operands))
        return TensorType(shape, self.gives or widest_dtype(map(dtype_of, operands)))

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        if dtype_of(self) == "float32":
            result = self.formula.evaluate(*(array.astype(np.float64, copy=False) for array in arrays))[0]
        else:
            result = self._discrete_result(*map(as_stored, arrays))
        return np.broadcast_to(result, self.shape)

    def _discrete_result(self, *arrays: np.ndarray) -> np.ndarray:
        """Integers or truth values, from operands in int64 or float64."""
        return np.asarray(self.formula.evaluate(*arrays)[0])


_TRACED: dict[tuple[type, int, str], Formula] = {}


def as_stored(array: np.ndarray) -> np.ndarray:
    """In int64, or in float64 with the values of float32: a step in a function magnifies any further bits."""
    if array.dtype.kind == "f":
        return array.astype(np.float32).astype(np.float64)
    return array.astype(np.int64, copy=False)


def require_divisors(array: np.ndarray) -> None:
    if array.dtype.kind != "f" and not array.all():
        raise KohakuError("an integer is divided by zero")


def widest_dtype(dtypes: Iterable[str]) -> str:
    return max(dtypes, key=("bool", "int32", "int64", "float32").index)


@op_family
class Unary(Elementwise):
    value: Op = operand()


@op_family
class Binary(Elementwise):
    a: Op = operand()
    b: Op = operand()


@op("tensor.fused")
class Fused(Elementwise):
    """Any formula of the inputs. `type=` may give a larger shape than they broadcast to, or another dtype."""

    inputs: tuple[Op, ...] = operand(converter=tuple)
    formula: Formula = attrs.field()

    @property
    def since(self) -> int:  # type: ignore[override]
        return self.formula.since

    def infer(self) -> TensorType:
        shape = broadcast_shapes(*(value.shape for value in self.inputs))
        if self.type is not None and broadcast_shapes(shape, self.shape) != self.shape:
            raise KohakuError(f"inputs of shape {shape} do not broadcast to {self.shape}")
        return self.type or TensorType(shape)

    def check(self) -> None:
        formula = self.formula
        if len(formula.results) != 1 or not formula.is_elementwise or formula.arity > len(self.inputs):
            raise KohakuError(f"the formula must give one element from at most {len(self.inputs)} arguments")


@op("tensor.add")
class Add(Binary):
    """a + b"""

    gives = None

    def trace(self, a: Term, b: Term) -> Term:
        return a + b


@op("tensor.sub")
class Sub(Binary):
    """a - b"""

    gives = None

    def trace(self, a: Term, b: Term) -> Term:
        return a - b


@op("tensor.mul")
class Mul(Binary):
    """a * b"""

    gives = None

    def trace(self, a: Term, b: Term) -> Term:
        return a * b


@op("tensor.div")
class Div(Binary):
    """a / b, rounded toward zero if both are integers."""

    gives = None

    def trace(self, a: Term, b: Term) -> Term:
        return a / b

    def _discrete_result(self, *arrays: np.ndarray) -> np.ndarray:
        a, b = arrays
        require_divisors(b)
        return np.asarray((a - np.fmod(a, b)) // b)


@op("tensor.pow")
class Pow(Binary):
    """a to the power b."""

    gives = None

    def trace(self, a: Term, b: Term) -> Term:
        return a**b

    def _discrete_result(self, *arrays: np.ndarray) -> np.ndarray:
        a, b = arrays
        # Of the negative powers, only those of 1 and -1 are not rounded to zero.
        return np.where((b < 0) & (abs(a) != 1), 0, a ** np.where(b < 0, b % 2, b))


@op("tensor.maximum")
class Maximum(Binary):
    """The larger of a and b; of truth values, `or`."""

    gives = None

    def trace(self, a: Term, b: Term) -> Term:
        return a.max(b)


@op("tensor.minimum")
class Minimum(Binary):
    """The smaller of a and b; of truth values, `and`."""

    gives = None

    def trace(self, a: Term, b: Term) -> Term:
        return a.min(b)


@op("tensor.clamp_min")
class ClampMin(Binary):
    """a, but at least b. Unlike in `tensor.maximum`, a has all of the gradient where the two are equal."""

    since = 2
    gives = None

    def trace(self, a: Term, b: Term) -> Term:
        return a.max(b)


@op("tensor.clamp_max")
class ClampMax(Binary):
    """a, but at most b. Unlike in `tensor.minimum`, a has all of the gradient where the two are equal."""

    since = 2
    gives = None

    def trace(self, a: Term, b: Term) -> Term:
        return a.min(b)


@op("tensor.compare")
class Compare(Binary):
    """Whether a stands in the relation to b."""

    gives = "bool"
    relation: Literal["lt", "le", "gt", "ge", "eq", "ne"]

    def trace(self, a: Term, b: Term) -> Term:
        if self.relation in ("eq", "ne"):
            return a.equals(b) if self.relation == "eq" else 1 - a.equals(b)
        strictly = a < b if self.relation in ("lt", "le") else a > b
        return strictly if self.relation in ("lt", "gt") else strictly + a.equals(b)


@op("tensor.where")
class Where(Elementwise):
    """a where the test is not zero, and b elsewhere."""

    test: Op = operand()
    a: Op = operand()
    b: Op = operand()

    def trace(self, test: Term, a: Term, b: Term) -> Term:
        return test.select(a, b)

    def infer(self) -> TensorType:
        shape = broadcast_shapes(self.test.shape, self.a.shape, self.b.shape)
        return TensorType(shape, widest_dtype(map(dtype_of, (self.a, self.b))))


@op("tensor.cast")
class Cast(Unary):
    """The value in another dtype."""

    dtype: str

    def trace(self, x: Term) -> Term:
        return x.select(1, 0) if self.dtype == "bool" else x

    def infer(self) -> TensorType:
        if self.dtype not in DTYPES:
            raise unknown("dtype", self.dtype, DTYPES)
        return TensorType(self.value.shape, self.dtype)


@op("tensor.neg")
class Neg(Unary):
    """-x"""

    gives = None

    def trace(self, x: Term) -> Term:
        return -x


@op("tensor.abs")
class Abs(Unary):
    """The magnitude of x."""

    gives = None

    def trace(self, x: Term) -> Term:
        return abs(x)


@op("tensor.relu")
class Relu(Unary):
    """max(x, 0)"""

    gives = None

    def trace(self, x: Term) -> Term:
        return x.max(0)


@op("tensor.leaky_relu")
class LeakyRelu(Unary):
    """x where it is positive, and slope * x elsewhere."""

    slope: float = 0.01

    def trace(self, x: Term) -> Term:
        return (x > 0).select(x, x * self.slope)


@op("tensor.exp")
class Exp(Unary):
    """e to the power x."""

    def trace(self, x: Term) -> Term:
        return x.exp()


@op("tensor.log")
class Log(Unary):
    """The natural logarithm."""

    def trace(self, x: Term) -> Term:
        return x.log()


@op("tensor.sqrt")
class Sqrt(Unary):
    """The square root."""

    def trace(self, x: Term) -> Term:
        return x.sqrt()


@op("tensor.rsqrt")
class Rsqrt(Unary):
    """1 / sqrt(x)"""

    def trace(self, x: Term) -> Term:
        return x.rsqrt()


@op("tensor.sigmoid")
class Sigmoid(Unary):
    """1 / (1 + exp(-x))"""

    def trace(self, x: Term) -> Term:
        return x.sigmoid()


@op("tensor.silu")
class Silu(Unary):
    """x * sigmoid(x)"""

    def trace(self, x: Term) -> Term:
        return x * x.sigmoid()


@op("tensor.tanh")
class Tanh(Unary):
    """The hyperbolic tangent."""

    def trace(self, x: Term) -> Term:
        return x.tanh()


@op("tensor.erf")
class Erf(Unary):
    """The error function."""

    def trace(self, x: Term) -> Term:
        return x.erf()


@op("tensor.gelu")
class Gelu(Unary):
    """x times the standard normal distribution function of x, or its usual approximation by tanh."""

    approximate: Literal["none", "tanh"] = "none"

    def trace(self, x: Term) -> Term:
        if self.approximate == "none":
            return x * x.normal_cdf()
        # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
        scale = 2 * math.sqrt(2 / math.pi)
        return x * (x * (x * x * (0.044715 * scale) + scale)).sigmoid()
