"""A thin layer over llvmlite's builder: index arithmetic by operators, loops by `for`, and vectors.

No optimiser runs over the result, only LLVM's code generator, so what is emitted is what executes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import attrs
from llvmlite import ir

from kohaku_ir.targets.cpu.host import Host

Value = Any
F32, I8, I32, I64, POINTER = ir.FloatType(), ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.PointerType()


class Int:
    """A 64-bit integer that is known only when the kernel runs. Comparisons give LLVM truth values."""

    def __init__(self, builder: ir.IRBuilder, value: Value) -> None:
        self.builder, self.value = builder, value

    def _apply(self, name: str, other: Index) -> Int:
        return Int(self.builder, getattr(self.builder, name)(self.value, raw(other)))

    def __add__(self, other: Index) -> Int:
        return self if other == 0 else self._apply("add", other)

    def __sub__(self, other: Index) -> Int:
        return self if other == 0 else self._apply("sub", other)

    def __rsub__(self, other: int) -> Int:
        return Int(self.builder, self.builder.sub(I64(other), self.value))

    def __mul__(self, other: Index) -> Int:
        return self if other == 1 else self._apply("mul", other)

    def __floordiv__(self, other: int) -> Int:
        """Of a number that is not negative."""
        return self if other == 1 else self._apply("udiv", other)

    def __mod__(self, other: int) -> Int:
        return self._apply("urem", other)

    def __lt__(self, other: Index) -> Value:
        return self.builder.icmp_signed("<", self.value, raw(other))

    def __ge__(self, other: Index) -> Value:
        return self.builder.icmp_signed(">=", self.value, raw(other))

    def equals(self, other: Index) -> Value:
        return self.builder.icmp_signed("==", self.value, raw(other))

    def where(self, test: Value, otherwise: Index) -> Int:
        return Int(self.builder, self.builder.select(test, self.value, raw(otherwise)))

    def min(self, other: Index) -> Int:
        return self.where(self < other, other)

    def max(self, other: Index) -> Int:
        return self.where(self >= other, other)

    __radd__ = __add__
    __rmul__ = __mul__


Index = Int | int


def raw(index: Index) -> Value:
    return index.value if isinstance(index, Int) else I64(int(index))


@attrs.frozen
class Pointer:
    """An address that moves in elements."""

    builder: ir.IRBuilder
    value: Value
    element: ir.Type = F32

    def __add__(self, offset: Index) -> Pointer:
        if offset == 0:
            return self
        moved = self.builder.gep(self.value, [raw(offset)], source_etype=self.element)
        return Pointer(self.builder, moved, self.element)

    def __getitem__(self, offset: Index) -> Int:
        """An entry of a table of integers."""
        value = self.builder.load((self + offset).value, typ=self.element)
        return Int(self.builder, value if self.element == I64 else self.builder.sext(value, I64))

    def record(self, index: Index, width: int) -> list[Int]:
        """One row of a table of integers."""
        row = self + index * width
        return [row[column] for column in range(width)]


class Code:
    """One function under construction."""

    def __init__(
        self, host: Host, name: str, arguments: Sequence[ir.Type], module: ir.Module | None = None
    ) -> None:
        self.host = host
        self.module = module or ir.Module()
        self.module.triple = host.triple
        self.function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), arguments), name)
        self.builder = ir.IRBuilder(self.function.append_basic_block())

    def integer(self, index: Index) -> Int:
        return Int(self.builder, raw(index))

    def range(
        self, start: Index, stop: Index, step: int = 1, carry: list[Value] | None = None
    ) -> Iterator[Int]:
        """Emit the body of the `for` as a loop. The body may replace the items of `carry`."""
        builder, carry = self.builder, [] if carry is None else carry
        known = isinstance(start, int) and isinstance(stop, int)
        if known and len(range(start, stop, step)) < 2:  # type: ignore[arg-type]
            yield from map(self.integer, range(start, stop, step))  # type: ignore[arg-type]
            return
        before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
        if known:
            builder.branch(body)
        else:
            builder.cbranch(self.integer(start) < stop, body, after)
        builder.position_at_end(body)
        initial = [raw(start), *carry]
        phis = [builder.phi(value.type) for value in initial]
        carry[:] = phis[1:]
        index = Int(builder, phis[0])
        yield index
        following, last = index + step, builder.block
        builder.cbranch(following < stop, body, after)
        for phi, first, again in zip(phis, initial, [following.value, *carry], strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(again, last)
        builder.position_at_end(after)
        for at, first in enumerate([] if known else initial[1:]):
            merged = builder.phi(first.type)
            merged.add_incoming(first, before)
            merged.add_incoming(carry[at], last)
            carry[at] = merged

    def unrolled(self, count: int, times: int, carry: list[Value]) -> Iterator[tuple[Index, int]]:
        """A loop over `range(count)` with the body repeated. Each index comes as a sum of two parts."""
        whole = count - count % times if count >= 2 * times else 0
        for index in self.range(0, whole, times, carry):
            yield from ((index, extra) for extra in range(times))
        yield from ((0, rest) for rest in range(whole, count))

    def cases(self, selector: Int, values: Sequence[int]) -> Iterator[int]:
        """Emit the body of the `for` once for each value that the selector can have."""
        if len(values) == 1:
            yield values[0]
            return
        after = self.builder.append_basic_block()
        switch = self.builder.switch(selector.value, after)
        for value in values:
            block = self.builder.append_basic_block()
            switch.add_case(I64(value), block)
            self.builder.position_at_end(block)
            yield value
            self.builder.branch(after)
        self.builder.position_at_end(after)

    def intrinsic(self, name: str, result: ir.Type, *args: Value) -> Value:
        function = self.module.globals.get(name) or ir.Function(
            self.module, ir.FunctionType(result, [arg.type for arg in args]), name
        )
        return self.builder.call(function, args)

    def math(self, name: str, *vectors: Value) -> Value:
        kind = vectors[0].type
        return self.intrinsic(f"llvm.{name}.v{kind.count}f32", kind, *vectors)

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        if self.host.has_fma:
            return self.math("fma", a, b, c)
        return self.builder.fadd(self.builder.fmul(a, b), c)

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        return self.builder.shuffle_vector(a, b, ir.VectorType(I32, len(picks))(list(picks)))

    def splat(self, scalar: Value, lanes: int) -> Value:
        empty = ir.VectorType(scalar.type, lanes)(ir.Undefined)
        first = self.builder.insert_element(empty, scalar, I32(0))
        return self.builder.shuffle_vector(first, empty, zeros(lanes, I32))

    def first_lanes(self, count: Index, lanes: int) -> Value:
        """The mask of the lanes below `count`, which may be negative."""
        limit = self.splat(self.builder.trunc(self.integer(count).min(lanes).value, I32), lanes)
        return self.builder.icmp_signed("<", ir.VectorType(I32, lanes)(list(range(lanes))), limit)

    def scalar(self, at: Pointer) -> Value:
        return self.builder.load(at.value, typ=at.element, align=1)

    def broadcast(self, at: Pointer, lanes: int) -> Value:
        return self.splat(self.scalar(at), lanes)

    def load(self, at: Pointer, lanes: int, mask: Value = None) -> Value:
        kind = ir.VectorType(at.element, lanes)
        if mask is None:
            return self.builder.load(at.value, typ=kind, align=1)
        return self.intrinsic(f"llvm.masked.load.v{lanes}f32.p0", kind, at.value, I32(4), mask, zeros(lanes))

    def prefetch(self, at: Pointer) -> None:
        """A hint, which may name any address."""
        self.intrinsic("llvm.prefetch.p0", ir.VoidType(), at.value, I32(0), I32(3), I32(1))

    def store(self, at: Pointer, value: Value, mask: Value = None) -> None:
        if mask is None:
            self.builder.store(value, at.value, align=1)
        else:
            name = f"llvm.masked.store.v{value.type.count}f32.p0"
            self.intrinsic(name, ir.VoidType(), value, at.value, I32(4), mask)


class TaskCode(Code):
    """`task(buffers, index, scratch)`: the form of every kernel, and what the pool calls."""

    def __init__(self, host: Host) -> None:
        super().__init__(host, "task", [POINTER, I64, POINTER])
        self.index = Int(self.builder, self.function.args[1])
        self.scratch = Pointer(self.builder, self.function.args[2])

    def buffer(self, position: int, element: ir.Type = F32) -> Pointer:
        slot = Pointer(self.builder, self.function.args[0], POINTER) + position
        return Pointer(self.builder, self.scalar(slot), element)

    def finish(self) -> ir.Module:
        self.builder.ret_void()
        return self.module


def zeros(lanes: int, element: ir.Type = F32) -> Value:
    return ir.VectorType(element, lanes)(None)
