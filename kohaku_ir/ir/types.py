"""The type of a tensor value."""

import math
import operator
from collections.abc import Iterable
from typing import ClassVar

import attrs

from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.records import mistyped_field, record
from kohaku_ir.support.errors import KohakuError, unknown
from kohaku_ir.support.limits import limits

DTYPES = ("float32", "int32", "int64", "bool")
_MOST_DIMENSIONS = 32  # as in numpy 1


def as_shape(sizes: Iterable[int]) -> tuple[int, ...]:
    try:
        shape = tuple(map(operator.index, sizes))
    except TypeError:
        raise KohakuError(f"a shape is a sequence of whole numbers, not {sizes!r}") from None
    if len(shape) > _MOST_DIMENSIONS:
        raise KohakuError(f"a shape has at most {_MOST_DIMENSIONS} dimensions, not {len(shape)}")
    if shape and min(shape) < 0:
        raise KohakuError(f"the shape {shape} has a negative size")
    elements = math.prod(filter(None, shape))
    if elements > limits.tensor_elements:
        limits.require("tensor_elements", elements, f"the shape {shape!s:.80}")
    return shape


@record
class TensorType:
    """A shape, an element type and, for a value that is in the machine's memory, a layout."""

    trusted_in_fields: ClassVar[bool] = True  # it checks its own

    shape: tuple[int, ...] = attrs.field(converter=as_shape)
    dtype: str = "float32"
    layout: Layout | None = None

    def __attrs_post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise unknown("dtype", self.dtype, DTYPES)
        if self.layout is not None and (fault := mistyped_field(self)):
            raise KohakuError(fault)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def with_layout(self, layout: Layout | None) -> "TensorType":
        return TensorType(self.shape, self.dtype, layout)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"
