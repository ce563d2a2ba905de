"""A kernel's formula as the operations that a vector core has."""

from collections import Counter
from typing import NamedTuple

from kohaku_ir.formula import Formula, Term
from kohaku_ir.formula.functions import rounded_to_half
from kohaku_ir.targets.tpu.isa import Format, vector

_EXP2_LIMIT = 126.0
"""Beyond it the exponent of EXP2's result wraps."""
_WHOLE_FROM = 2.0**15
"""From here on, E8M15 has only whole numbers."""
_PLAIN = {
    "add": vector.ADD,
    "sub": vector.SUB,
    "mul": vector.MUL,
    "neg": vector.NEG,
    "abs": vector.ABS,
    "max": vector.MAX,
    "min": vector.MIN,
    "log2": vector.LOG2,
    "rsqrt": vector.RSQRT,
}


class Node(NamedTuple):
    """An instruction. An operand is the number of an earlier node if it is an int, and else a scalar."""

    form: Format | None
    """None for an accumulator, which is in its register already."""
    operands: tuple[int | float, ...] = ()
    detail: int | tuple[float, ...] = 0
    """Which load, store or accumulator; the lanes of a constant word; or the distance of a rotation."""

    @property
    def values(self) -> list[int]:
        return [operand for operand in self.operands if type(operand) is int]


def lower(formula: Formula, loads: int, stores: int) -> tuple[list[Node], list[int | float]]:
    """The nodes, each store soon after its value, and the new values of the accumulators."""
    roundings = {"round": _rounded, "half": lambda x: rounded_to_half(x, bits=16)}
    return _Lowering(formula.expanded().expanded(instead=roundings), loads, stores).run()


def _rounded(x: Term) -> Term:
    """A sum that has no room for a fraction rounds it away, with ties to even."""
    shifter = (abs(x) < _WHOLE_FROM).select(x.min(0).select(-_WHOLE_FROM, _WHOLE_FROM), 0)
    return (x + shifter) - shifter


class _Lowering:
    def __init__(self, formula: Formula, loads: int, stores: int) -> None:
        self.formula, self.loads, self.stores = formula, loads, stores
        self.nodes: dict[tuple[Node, tuple[type, ...]], int] = {}
        self.values: list[int | float] = []
        self.uses = Counter([*(use for step in formula.steps for use in step.args), *formula.results])

    def run(self) -> tuple[list[Node], list[int | float]]:
        stored = list(enumerate(self.formula.results[: self.stores]))
        for number in range(len(self.formula.steps)):
            self.values.append(self._step(number))
            for store, result in stored:
                if result == number:
                    self._add(vector.ST, self._in_register(self.values[-1]), detail=store)
        return [node for node, _ in self.nodes], [
            self.values[result] for result in self.formula.results[self.stores :]
        ]

    def _add(self, form: Format | None, *operands: int | float, detail: int | tuple[float, ...] = 0) -> int:
        # Node 1 and the scalar 1.0 are equal, so the key also holds the types.
        key = (Node(form, operands, detail), tuple(map(type, operands)))
        return self.nodes.setdefault(key, len(self.nodes))

    def _in_register(self, value: int | float) -> int:
        return value if type(value) is int else self._add(vector.MOV, value)

    def _step(self, number: int) -> int | float:
        kind, uses, numbers = self.formula.steps[number]
        args = [self.values[use] for use in uses]
        if kind == "const":
            return float(numbers[0])
        if kind == "arg":
            index = int(numbers[0])
            return (
                self._add(vector.LD, detail=index)
                if index < self.loads
                else self._add(None, detail=index - self.loads)
            )
        if kind == "lanes":
            return self._add(vector.LD, detail=numbers)
        if kind == "rotate":
            return (
                self._add(vector.SHUF, args[0], detail=int(numbers[0])) if type(args[0]) is int else args[0]
            )
        if kind == "div":
            return self._add(vector.MUL, args[0], self._add(vector.INV, args[1]))
        if kind == "exp2":
            clamped = self._add(vector.MIN, self._add(vector.MAX, args[0], -_EXP2_LIMIT), _EXP2_LIMIT)
            return self._add(vector.EXP2, clamped)
        if kind in ("lt", "eq"):
            return self._select(number, 1.0, 0.0)
        if kind == "select":
            return self._select(uses[0], args[1], args[2])
        if kind == "add":
            for product, addend in (uses, uses[::-1]):
                step = self.formula.steps[product]
                if step.kind == "mul" and self.uses[product] == 1:
                    return self._add(vector.FMA, *(self.values[use] for use in (*step.args, addend)))
        return self._add(_PLAIN[kind], *args)

    def _select(self, test: int, where_true: int | float, where_false: int | float) -> int:
        """Comparisons go by differences: predicates would need padding against a hazard."""
        kind, uses, _ = self.formula.steps[test]
        if kind not in ("lt", "eq"):
            return self._add(vector.SEL, where_true, where_false, self.values[test])
        a, b = (self.values[use] for use in uses)
        difference = b if type(a) is float and a == 0 else self._add(vector.SUB, b, a)
        # Equal infinities differ by a NaN, which MAX ignores in its second operand.
        if kind == "lt":
            return self._add(vector.SEL, where_true, where_false, self._add(vector.MAX, 0.0, difference))
        apart = self._add(vector.MAX, 0.0, self._add(vector.ABS, difference))
        return self._add(vector.SEL, where_false, where_true, apart)
