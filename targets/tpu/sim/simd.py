"""Sixteen 32-bit lanes as a value in compiled code: a sub-tile, a chunk, or a word of FP16.

A `@lanewise` function is written with ordinary operators and becomes LLVM vector instructions. None
is particular to a processor: LLVM picks what the host has.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import StarArgTuple, UniTuple
from numba.extending import intrinsic, models, register_model

WIDTH = 16
I16, I32, I64, F32, F64 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.DoubleType()


class LanesType(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"lanes{width}")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: LanesType) -> None:
        super().__init__(manager, lanes, ir.VectorType(I32, lanes.width))


def _arithmetic(on_integers: str, on_floats: str = "") -> Callable[["Lanes", Any], "Lanes"]:
    def apply(self: "Lanes", other: Any) -> "Lanes":
        emit = getattr(self.builder, on_floats if self.is_float else on_integers)
        return self._new(emit(self.value, self.like(other).value))

    return apply


def _comparison(operator: str) -> Callable[["Lanes", Any], Any]:
    def apply(self: "Lanes", other: Any) -> "Lanes":
        on_floats = self.builder.fcmp_unordered if operator == "!=" else self.builder.fcmp_ordered
        emit = on_floats if self.is_float else self.builder.icmp_signed
        return self._new(emit(operator, self.value, self.like(other).value))

    return apply


class Lanes:
    """A vector while its code is generated. Integers are signed, and comparisons give masks."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value
        self.is_float = not isinstance(value.type.element, ir.IntType)

    def _new(self, value: Any) -> "Lanes":
        return Lanes(self.builder, value)

    def like(self, other: Any) -> "Lanes":
        """`other`, or in this type a list of numbers or one number for every lane."""
        if isinstance(other, Lanes):
            return other
        kind = self.value.type
        return self._new(
            kind([*map(kind.element, other if isinstance(other, list) else [other] * kind.count)])
        )

    __add__, __sub__ = _arithmetic("add", "fadd"), _arithmetic("sub", "fsub")
    __mul__ = _arithmetic("mul", "fmul")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __neg__(self) -> "Lanes":
        return self.like(0) - self

    def to(self, element: Any) -> "Lanes":
        """The same numbers in another type; masks become 0 or 1, and floats are truncated."""
        old = self.value.type.element
        if self.is_float:
            name = "fptosi" if isinstance(element, ir.IntType) else "fpext" if element == F64 else "fptrunc"
        elif isinstance(element, ir.IntType):
            name = "trunc" if element.width < old.width else "zext" if old.width == 1 else "sext"
        else:
            name = "sitofp"
        emit = getattr(self.builder, name)
        return self._new(emit(self.value, ir.VectorType(element, self.value.type.count)))

    def view(self, element: Any, count: int | None = None) -> "Lanes":
        """The same bits as another type."""
        kind = ir.VectorType(element, count or self.value.type.count)
        return self._new(self.builder.bitcast(self.value, kind))

    def pick(self, indices: Sequence[int]) -> "Lanes":
        order = ir.VectorType(I32, len(indices))([I32(index) for index in indices])
        return self._new(self.builder.shuffle_vector(self.value, self.value, order))

    def whole_part(self) -> "Lanes":
        kind = self.value.type
        name = f"llvm.trunc.v{kind.count}{kind.element.intrinsic_name}"
        function = cgutils.get_or_insert_function(self.builder.module, ir.FunctionType(kind, [kind]), name)
        return self._new(self.builder.call(function, [self.value]))


def where(mask: Lanes, chosen: Any, otherwise: Any) -> Lanes:
    model = chosen if isinstance(chosen, Lanes) else otherwise
    value = mask.builder.select(mask.value, model.like(chosen).value, model.like(otherwise).value)
    return Lanes(mask.builder, value)


def maximum(a: Lanes, b: Any) -> Lanes:
    return where(a > b, a, b)


def minimum(a: Lanes, b: Any) -> Lanes:
    return where(a < b, a, b)


def lanewise(function: Callable[..., Any]) -> Any:
    """Make `function` callable from compiled code, where an integer argument stands in every lane.

    It returns one `Lanes` of int32 or a tuple of them. `.inline` is the function, for use in others.
    """
    signature = inspect.signature(function)
    results = len(getattr(signature.return_annotation, "__args__", ()))
    lanes = LanesType(WIDTH)

    def generate(context: Any, builder: Any, call: Any, args: Any) -> Any:
        operands = []
        for index, kind in enumerate(call.args[0]):
            value = builder.extract_value(args[0], index)
            if isinstance(kind, LanesType):
                operands.append(Lanes(builder, value))
            else:
                scalar = context.cast(builder, value, kind, types.int32)
                single = builder.insert_element(ir.VectorType(I32, 1)(None), scalar, I32(0))
                operands.append(Lanes(builder, single).pick([0] * WIDTH))
        result = function(*operands)
        if results:
            return context.make_tuple(builder, call.return_type, [part.value for part in result])
        return result.value

    def resolve(typing: Any, *args: Any) -> Any:
        returned = UniTuple(lanes, results) if results else lanes
        return returned(StarArgTuple.from_types(args)), generate

    callable_form = intrinsic(resolve)
    callable_form.inline = function
    return callable_form


def pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any, width: int) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    element = context.get_data_type(array_type.dtype)
    return builder.bitcast(builder.gep(data, [index]), ir.VectorType(element, width).as_pointer())


def loader(width: int) -> Any:
    """`load(array, i)`: `width` elements from flat index `i`. Narrow elements are taken as unsigned."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(pointer(context, builder, signature.args[0], args[0], args[1], width), align=1)
        return builder.zext(value, ir.VectorType(I32, width))

    return intrinsic(lambda typing, array, index: (LanesType(width)(array, types.int64), generate))


load = loader(WIDTH)


@intrinsic
def store(typing: Any, array: Any, index: Any, lanes: Any) -> Any:
    """The inverse of `load`. Narrow elements take the low bits."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        at = pointer(context, builder, array, args[0], args[1], lanes.width)
        kind = ir.VectorType(context.get_data_type(array.dtype), lanes.width)
        builder.store(builder.trunc(args[2], kind), at, align=1)
        return context.get_dummy_value()

    return types.none(array, types.int64, lanes), generate


@intrinsic
def greatest(typing: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        prototype = ir.FunctionType(I32, [args[0].type])
        name = f"llvm.vector.reduce.smax.v{lanes.width}i32"
        return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), args)

    return types.int32(lanes), generate


@lanewise
def splat(value: Lanes) -> Lanes:
    return value
