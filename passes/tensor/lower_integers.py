"""Rewrites the integers that the machine computes, such as positions and counts, as digits in floats."""

import numpy as np

from kohaku_ir.dialects import host, tensor
from kohaku_ir.dialects.tensor import dtype_of
from kohaku_ir.dialects.tensor.discrete import Discrete, FloorDivide, Remainder
from kohaku_ir.dialects.tensor.editing import unplanned
from kohaku_ir.dialects.tensor.indexing import ArgSort
from kohaku_ir.formula import Term
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.layouts.numerals import BASE
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import host_values
from kohaku_ir.passes.analysis.integer_spans import UNBOUNDED, Span, integer_spans, is_integer, span_of
from kohaku_ir.passes.tensor.eliminate_dead_code import eliminate_dead_code
from kohaku_ir.passes.tensor.fold_constants import fold_constants
from kohaku_ir.passes.tensor.integers import numerals
from kohaku_ir.passes.tensor.integers.formulas import Formulas
from kohaku_ir.passes.tensor.integers.numerals import InexactError, Numeral
from kohaku_ir.passes.tensor.integers.ranking import MOST_RANKS, Key, extremes, ranked_positions
from kohaku_ir.passes.tensor.simplify import simplify

_ELSEWHERE = "the reference and cpu targets run it"


@register_pass("lower-integers")
def lower_integers(module: Module, ctx: Context) -> None:
    """Hold the integers that do not follow from integer inputs alone as digits in base 2048.

    Positions come from maxima and masks. The host joins the digits of an output.
    """
    if not any(is_integer(op) or isinstance(op, Discrete) for op in module.body):
        return
    version = module.version
    _Lowering(module, ctx.rewriter).run()
    if module.version != version:
        eliminate_dead_code(module, ctx)
        fold_constants(module, ctx)
        simplify(module, ctx)


class _Lowering:
    def __init__(self, module: Module, rewriter: Rewriter) -> None:
        self.module, self.rewriter = module, rewriter
        self.on_host, self.spans = host_values(module), integer_spans(module)
        self.computed: dict[Op, list[Op]] = {}
        """The digits of each integer of the machine, the lowest first."""

    def run(self) -> None:
        for op in list(unplanned(self.module, tensor.TensorOp)):
            if op in self.on_host or isinstance(op, tensor.Constant):
                continue
            try:
                if is_integer(op):
                    self.computed[op] = [self._placed(digit, op) for digit in self._spelled(op)]
                elif isinstance(op, Discrete) or any(value in self.computed for value in op.operands):
                    self.rewriter.replace(op, self._in_floats(op))
            except InexactError as error:
                raise refuse(
                    op, "unsupported", f"the machine cannot compute {error} exactly", _ELSEWHERE
                ) from None
        for output in list(self.module.walk(tensor.Output)):
            if output.is_state and output.value in self.computed:
                message = (
                    "the host keeps integer state, so it must follow from integer inputs and state alone"
                )
                raise refuse(output, "unsupported", message, "keep it in float32")
            if is_integer(output.value) and not output.is_state:
                self._give_digits(output)
        for integer in reversed(self.computed):
            self.rewriter.erase(integer)

    def _placed(self, new: Op, beside: Op) -> Op:
        return self.rewriter.insert(new, before=beside) if self.rewriter.missing(new) else new

    def _digits(self, value: Op) -> list[Op]:
        """The host splits its own integers. A float or a truth value is its one digit."""
        if value in self.computed:
            return self.computed[value]
        digits, base = [], tensor.constant(BASE, dtype_of(value))
        for _ in range(numerals.digit_count(span_of(value, self.spans)) - 1):
            digits.append(Remainder(value, base))
            value = FloorDivide(value, base)
        return [tensor.Cast(each, "float32") if is_integer(each) else each for each in (*digits, value)]

    def _numeral(self, value: Op, formulas: Formulas) -> Numeral:
        if isinstance(value, tensor.Constant) and is_integer(value) and value.tensor_type.size == 1:
            return numerals.whole_number(int(value.data.array.item()))
        return Numeral([formulas.term(digit) for digit in self._digits(value)], span_of(value, self.spans))

    def _fitted(self, value: Op, span: Span) -> list[Op]:
        formulas = Formulas()
        number = numerals.fitted(self._numeral(value, formulas), span)
        return [formulas.op(digit, value.shape) for digit in number.digits]

    def _spelled(self, op: tensor.TensorOp) -> list[Op]:
        span = self.spans[op]
        if not op.tensor_type.size:
            return [tensor.constant(np.zeros(op.shape))] * numerals.digit_count(span)
        if isinstance(op, ArgSort):
            return self._positions(op)
        if isinstance(op, tensor.Elementwise | FloorDivide | Remainder):
            formulas = Formulas()
            number = numerals.fitted(self._arithmetic(op, formulas), span)
            return [formulas.op(digit, op.shape) for digit in number.digits]
        if isinstance(op, tensor.Gather):
            return [op.copy(table=digit, type=None) for digit in self._digits(op.table)]
        if isinstance(op, tensor.Movement):
            places = zip(*(self._fitted(value, span) for value in op.operands), strict=True)
            return [op.copy(dict(zip(op.operands, digits, strict=True)), type=None) for digits in places]
        if isinstance(op, tensor.ReduceMax):
            keys = [Key(digit, descending=True) for digit in reversed(self._digits(op.value))]
            return [tensor.Reshape(digit, op.shape) for digit in reversed(extremes(keys, op.axes))]
        if isinstance(op, tensor.ReduceSum):
            return self._sum(op)
        raise refuse(op, "unsupported", "the machine cannot compute this of integers", _ELSEWHERE)

    def _positions(self, op: ArgSort) -> list[Op]:
        if op.count > MOST_RANKS:
            message = (
                f"the machine cannot sort: it finds the first {MOST_RANKS} elements at most, not {op.count}"
            )
            raise refuse(op, "unsupported", message, _ELSEWHERE)
        digits = self._digits(op.value)
        return ranked_positions(
            op, [tensor.Cast(x, "float32") if dtype_of(x) == "bool" else x for x in digits]
        )

    def _sum(self, op: tensor.ReduceSum) -> list[Op]:
        span = self.spans[op]
        if numerals.digit_count(span) > 1:
            # As a float it may round.
            if not all(isinstance(user, tensor.Cast) and dtype_of(user) == "float32" for user in op.users):
                raise InexactError(f"a sum that may reach {span.peak:,}")
            self.spans[op] = UNBOUNDED
        (terms,) = self._fitted(op.value, UNBOUNDED)
        return [op.copy(value=terms, type=None)]

    def _arithmetic(self, op: tensor.TensorOp, formulas: Formulas) -> Numeral:
        args = [self._numeral(value, formulas) for value in op.operands]
        if isinstance(op, FloorDivide | Remainder):
            return numerals.carried([_division(op, *map(numerals.dividend, args))], self.spans[op])
        assert isinstance(op, tensor.Elementwise)
        tests = op.operands[:1] if isinstance(op, tensor.Where) else []
        if any(dtype_of(value) == "float32" for value in op.operands[len(tests) :]):
            (term,) = op.formula.apply(*(arg.value for arg in args))
            return numerals.carried([term.trunc() if is_integer(op) else term], span_of(op, self.spans))
        return numerals.applied(op.formula, args)

    def _in_floats(self, op: tensor.TensorOp) -> Op:
        """An op that gives floats or truth values, without its integer operands."""
        formulas = Formulas()
        values = [self._numeral(value, formulas).value for value in op.operands]
        if isinstance(op, FloorDivide | Remainder):
            return formulas.op(_division(op, *values), op.shape)
        if not isinstance(op, tensor.Elementwise):
            raise refuse(op, "unsupported", "it reads integers that the machine computes", _ELSEWHERE)
        if dtype_of(op) == "bool":
            return formulas.op(self._arithmetic(op, formulas).value, op.shape, "bool")
        return formulas.op(op.formula.apply(*values)[0], op.shape)

    def _give_digits(self, op: tensor.Output) -> None:
        if not self.spans[op.value].is_bounded:
            message = f"{op.key!r} is an integer made from a float, and the machine cannot hold it exactly"
            raise refuse(op, "unsupported", message, "clamp it, or cast it to float32")
        digits = tuple(tensor.Reshape(digit, (1, *op.shape)) for digit in self._digits(op.value))
        self.rewriter.replace(op, host.IntegerOutput(op.key, tensor.Concat(digits, 0), dtype_of(op)))


def _division(op: FloorDivide | Remainder, a: Term, b: Term) -> Term:
    if isinstance(op, FloorDivide):
        return numerals.divided(a, b)[0]
    return (numerals.divided if op.sign_of == "divisor" else numerals.divided_toward_zero)(a, b)[1]
