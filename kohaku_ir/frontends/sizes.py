"""Binds the sizes that a model leaves open."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kohaku_ir.dialects.tensor.base import Shape, ints
from kohaku_ir.frontends.builder.core import whole
from kohaku_ir.support.errors import KohakuError, unknown

Dims = Sequence[int | str | None]
"""A declared shape: each size is fixed, named or unknown."""


class ShapesAtBatch(dict[str, Any]):
    """Shapes with a size for the batch: each open first axis or, if none is open, each like the first's."""

    def __init__(self, shapes: Mapping[str, Any], batch: int) -> None:
        super().__init__(shapes)
        self.batch = batch
        self.overrode = False
        """Whether the model declared another size."""

    def bind(self, declared: Mapping[str, Dims | None]) -> dict[str, Shape]:
        ranked = {name: ("", *ints(self[name])[1:]) for name in self if declared.get(name, ()) is None}
        ranked |= {name: tuple(dims) for name, dims in declared.items() if dims}
        batched = [name for name, dims in ranked.items() if not isinstance(dims[0], int)]
        if not batched:
            batched = [name for name, dims in ranked.items() if dims[0] == next(iter(ranked.values()))[0]]
            self.overrode = any(ranked[name][0] != self.batch for name in batched)
        if not batched:
            raise KohakuError("no input has a first axis to hold a batch")
        shapes = dict(self)
        shapes |= {name: (self.batch, *ints(self[name])[1:]) for name in batched if name in self}
        resized: dict[str, Any] = {name: (self.batch, *ranked[name][1:]) for name in batched}
        return bind_shapes({**declared, **resized}, shapes)


def bind_shapes(declared: Mapping[str, Dims | None], shapes: Mapping[str, Any] | None) -> dict[str, Shape]:
    """Every input's shape. `shapes` gives those of some inputs, or the sizes of named dimensions."""
    if isinstance(shapes, ShapesAtBatch):
        return shapes.bind(declared)
    shapes = {} if shapes is None else shapes
    if not isinstance(shapes, Mapping):
        raise KohakuError(
            f"shapes maps input names to shapes, as in {{'x': (1, 3, 224, 224)}}, not {shapes!r:.80}"
        )
    names = {dim for dims in declared.values() for dim in dims or () if isinstance(dim, str)}
    bound: dict[str, Shape] = {}
    sizes: dict[str, int] = {}
    for name, given in shapes.items():
        if name in declared:
            dims = declared[name]
            bound[name] = _fitting(name, dims, ints(given))
            sizes |= {
                dim: size for dim, size in zip(dims or (), bound[name], strict=False) if isinstance(dim, str)
            }
        elif name in names:
            sizes[name] = whole(given[0] if np.shape(given) == (1,) else given, f"the size of {name}")
        else:
            raise unknown("input", name, declared)
    for name, dims in declared.items():
        if name not in bound:
            bound[name] = _resolved(name, dims, sizes)
    return bound


def _fitting(name: str, dims: Dims | None, shape: Shape) -> Shape:
    if dims is not None and (
        len(dims) != len(shape)
        or any(isinstance(d, int) and d != n for d, n in zip(dims, shape, strict=True))
    ):
        raise KohakuError(
            f"the model declares input {name!r} as {_shown(dims)}, so it cannot have the shape {shape}"
        )
    return shape


def _resolved(name: str, dims: Dims | None, sizes: Mapping[str, int]) -> Shape:
    if dims is None:
        raise KohakuError(f"input {name!r} has no declared shape; give one with shapes={{{name!r}: (...)}}")
    shape = [sizes.get(dim) if isinstance(dim, str) else dim for dim in dims]
    unbound = [str(dims[axis] or f"axis {axis}") for axis, size in enumerate(shape) if size is None]
    example = tuple(1 if size is None else size for size in shape)
    if unbound:
        raise KohakuError(
            f"input {name!r} has the shape {_shown(dims)}, which leaves {' and '.join(unbound)} open; "
            f"bind the sizes, as in shapes={{{name!r}: {example}}}"
        )
    return example


def _shown(dims: Dims) -> str:
    return f"({', '.join('?' if dim is None else str(dim) for dim in dims)})"
