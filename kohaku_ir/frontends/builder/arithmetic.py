"""Elementwise arithmetic and reductions."""

from collections.abc import Callable
from typing import Any

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.tensor import dtype_of
from kohaku_ir.dialects.tensor.discrete import FloorDivide, Remainder
from kohaku_ir.dialects.tensor.elementwise import ClampMax, ClampMin, widest_dtype
from kohaku_ir.dialects.tensor.known import scalar_of
from kohaku_ir.formula import Formula, Term, argument
from kohaku_ir.frontends.builder.core import Axes, CoreBuilder, Operand, axes_of, dtype_name
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import unknown


def _unary(kind: type[tensor.Unary]) -> Callable[["ArithmeticBuilder", Operand], Op]:
    def method(self: "ArithmeticBuilder", x: Operand) -> Op:
        return self.emit(kind(self.cast(x, kind.gives) if kind.gives else self._value(x)))

    method.__doc__ = kind.__doc__
    return method


def _binary(kind: type[tensor.Binary], *fields: Any) -> Callable[["ArithmeticBuilder", Operand, Operand], Op]:
    def method(self: "ArithmeticBuilder", a: Operand, b: Operand) -> Op:
        return self.emit(kind(*self._promoted(a, b), *fields))

    method.__doc__ = kind.__doc__
    return method


def _function(function: Callable[[Term], Term]) -> Callable[["ArithmeticBuilder", Operand], Op]:
    def method(self: "ArithmeticBuilder", x: Operand) -> Op:
        return self.elementwise(function, x)

    method.__doc__ = function.__doc__
    return method


def _rounding(function: Callable[[Term], Term]) -> Callable[["ArithmeticBuilder", Operand], Op]:
    def method(self: "ArithmeticBuilder", x: Operand) -> Op:
        x = self._value(x)
        return self.elementwise(function, x) if dtype_of(x) == "float32" else x

    method.__doc__ = function.__doc__
    return method


def elu_term(x: Term, alpha: float, input_scale: float = 1) -> Term:
    # Zero belongs to the curved side, and a large x must not overflow there.
    negative = (x > 0).select(0, x if input_scale == 1 else x * input_scale)
    return (x > 0).select(x, negative.expm1() * alpha)


class ArithmeticBuilder(CoreBuilder):
    add = _binary(tensor.Add)
    sub = _binary(tensor.Sub)
    mul = _binary(tensor.Mul)
    maximum = _binary(tensor.Maximum)
    minimum = _binary(tensor.Minimum)
    lt = _binary(tensor.Compare, "lt")
    le = _binary(tensor.Compare, "le")
    gt = _binary(tensor.Compare, "gt")
    ge = _binary(tensor.Compare, "ge")
    eq = _binary(tensor.Compare, "eq")
    ne = _binary(tensor.Compare, "ne")
    neg = _unary(tensor.Neg)
    abs = _unary(tensor.Abs)
    relu = _unary(tensor.Relu)
    exp = _unary(tensor.Exp)
    log = _unary(tensor.Log)
    sqrt = _unary(tensor.Sqrt)
    rsqrt = _unary(tensor.Rsqrt)
    sigmoid = _unary(tensor.Sigmoid)
    silu = _unary(tensor.Silu)
    tanh = _unary(tensor.Tanh)
    erf = _unary(tensor.Erf)
    detach = _unary(tensor.StopGradient)
    exp2 = _function(Term.exp2)
    expm1 = _function(Term.expm1)
    log2 = _function(Term.log2)
    log10 = _function(Term.log10)
    log1p = _function(Term.log1p)
    sin = _function(Term.sin)
    cos = _function(Term.cos)
    tan = _function(Term.tan)
    asin = _function(Term.asin)
    acos = _function(Term.acos)
    atan = _function(Term.atan)
    sinh = _function(Term.sinh)
    cosh = _function(Term.cosh)
    asinh = _function(Term.asinh)
    acosh = _function(Term.acosh)
    atanh = _function(Term.atanh)
    round = _rounding(Term.round)
    floor = _rounding(Term.floor)
    ceil = _rounding(Term.ceil)
    trunc = _rounding(Term.trunc)

    def cast(self, x: Operand, dtype: Any) -> Op:
        if not isinstance(x, Op):
            return self.constant(x, dtype)
        name = dtype_name(dtype)
        return self._own(x) if dtype_of(x) == name else self.emit(tensor.Cast(x, name))

    def elementwise(self, function: Callable[..., Term], *operands: Operand) -> Op:
        """Any formula, in float32: `b.elementwise(lambda x, y: (x * y).tanh(), x, y)`."""
        formula = Formula.of(function(*map(argument, range(len(operands)))))
        return self.emit(tensor.Fused(tuple(self.cast(x, "float32") for x in operands), formula))

    def div(self, a: Operand, b: Operand) -> Op:
        """True division, of integers too."""
        return self.emit(tensor.Div(self.cast(a, "float32"), self.cast(b, "float32")))

    def pow(self, base: Operand, exponent: Operand) -> Op:
        base, exponent = self._promoted(base, exponent)
        power = scalar_of(exponent) if len(exponent.shape) <= len(base.shape) else None
        if power in (1, 2, 3):
            return base if power == 1 else self.mul(self.mul(base, base) if power == 3 else base, base)
        if power is None or dtype_of(base) != "float32":
            return self.emit(tensor.Pow(base, exponent))
        if power in (0.5, -0.5):
            return self.sqrt(base) if power > 0 else self.rsqrt(base)
        return self.elementwise(lambda x: x**power, base)

    def atan2(self, y: Operand, x: Operand) -> Op:
        return self.elementwise(Term.atan2, y, x)

    def floor_divide(self, a: Operand, b: Operand) -> Op:
        return self.emit(FloorDivide(*self._promoted(a, b)))

    def remainder(self, a: Operand, b: Operand) -> Op:
        """It has the sign of b."""
        return self.emit(Remainder(*self._promoted(a, b)))

    def fmod(self, a: Operand, b: Operand) -> Op:
        """The remainder with the sign of a."""
        return self.emit(Remainder(*self._promoted(a, b), "dividend"))

    def where(self, condition: Operand, a: Operand, b: Operand) -> Op:
        return self.emit(tensor.Where(self._value(condition), *self._promoted(a, b)))

    def clamp(self, x: Operand, min: Operand = None, max: Operand = None) -> Op:
        raised = self._value(x) if min is None else self.emit(ClampMin(*self._promoted(x, min)))
        return raised if max is None else self.emit(ClampMax(*self._promoted(raised, max)))

    def logical_not(self, x: Operand) -> Op:
        return self.eq(x, False)

    def logical_and(self, a: Operand, b: Operand) -> Op:
        return self.minimum(self.cast(a, bool), self.cast(b, bool))

    def logical_or(self, a: Operand, b: Operand) -> Op:
        return self.maximum(self.cast(a, bool), self.cast(b, bool))

    def leaky_relu(self, x: Operand, negative_slope: float = 0.01) -> Op:
        return self.emit(tensor.LeakyRelu(self.cast(x, "float32"), float(negative_slope)))

    def gelu(self, x: Operand, approximate: Any = "none") -> Op:
        if approximate not in ("none", "tanh"):
            raise unknown("approximation of GELU", approximate, ("none", "tanh"))
        return self.emit(tensor.Gelu(self.cast(x, "float32"), approximate))

    def elu(self, x: Operand, alpha: float = 1.0) -> Op:
        return self.elementwise(lambda x: elu_term(x, alpha), x)

    def softplus(self, x: Operand) -> Op:
        return self.elementwise(lambda x: Term("softplus", x), x)

    def sum(self, x: Operand, dim: Axes | None = None, keepdim: bool = False) -> Op:
        return self._reduce(tensor.ReduceSum, self._summand(x), dim, keepdim)

    def mean(self, x: Operand, dim: Axes | None = None, keepdim: bool = False) -> Op:
        return self._reduce(tensor.ReduceMean, self.cast(x, "float32"), dim, keepdim)

    def amax(self, x: Operand, dim: Axes | None = None, keepdim: bool = False) -> Op:
        return self._reduce(tensor.ReduceMax, self._value(x), dim, keepdim)

    def amin(self, x: Operand, dim: Axes | None = None, keepdim: bool = False) -> Op:
        return self._in_reverse_order(self.amax(self._in_reverse_order(self._value(x)), dim, keepdim))

    def softmax(self, x: Operand, dim: Axes = -1) -> Op:
        x = self._float(x)
        weights = self.exp(self.sub(x, self.amax(x, dim, True)))
        return self.div(weights, self.sum(weights, dim, True))

    def log_softmax(self, x: Operand, dim: Axes = -1) -> Op:
        x = self._float(x)
        shifted = self.sub(x, self.amax(x, dim, True))
        return self.sub(shifted, self.log(self.sum(self.exp(shifted), dim, True)))

    def _summand(self, x: Operand) -> Op:
        x = self._value(x)
        return x if dtype_of(x) == "float32" else self.cast(x, "int64")

    def _in_reverse_order(self, x: Op) -> Op:
        if dtype_of(x) == "bool":
            return self.logical_not(x)
        return self.neg(x) if dtype_of(x) == "float32" else self.sub(-1, x)  # negation would overflow

    def _reduce(self, kind: type[tensor.Reduction], x: Op, dim: Axes | None, keepdim: bool) -> Op:
        # As in PyTorch, a scalar has the axes 0 and -1.
        axes = axes_of(dim, len(x.shape) or 1)
        return self.emit(kind(x, axes if x.shape else (), bool(keepdim)))

    def _promoted(self, a: Operand, b: Operand) -> tuple[Op, Op]:
        """Both in the wider dtype. A Python integer takes that of the other operand if it can."""
        if isinstance(a, Op) and isinstance(b, Op) and dtype_of(a) == dtype_of(b):
            return a, b
        a, b = (x if type(x) is int else self._value(x) for x in (a, b))
        dtypes = [dtype_of(x) if isinstance(x, Op) else "bool" for x in (a, b)]
        dtype = widest_dtype(dtypes)
        if dtype == "bool" and int in (type(a), type(b)):
            dtype = "int64"
        return self.cast(a, dtype), self.cast(b, dtype)
