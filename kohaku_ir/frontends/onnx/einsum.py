"""ONNX's Einsum, as matrix products from left to right."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kohaku_ir.dialects.tensor import dtype_of
from kohaku_ir.frontends.onnx.building import OnnxBuilder as B
from kohaku_ir.frontends.onnx.registry import register_converter
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Labelled(NamedTuple):
    value: Op
    labels: list[str]
    """A letter for each axis. Those that an ellipsis stands for are numbered from its end."""

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.labels, self.value.shape, strict=True))


@register_converter("Einsum")
def _einsum(b: B, *operands: Op, equation: str) -> Op:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise KohakuError(f"the equation {equation!r} is not one for {len(operands)} operands")
    factors = [_Labelled(x, _labels(term, len(x.shape))) for x, term in zip(operands, terms, strict=True)]
    counts = Counter(label for factor in factors for label in factor.labels)
    broadcast = sum(label.isdigit() for label in counts)
    if not arrow:
        right = "..." + "".join(sorted(label for label, n in counts.items() if n == 1 and label.isalpha()))
    wanted = _labels(right, len(right) + (broadcast - 3 if "..." in right else 0))
    if len(set(wanted)) < len(wanted) or not counts.keys() >= set(wanted):
        raise KohakuError(f"the result of {equation!r} has a label twice, or one that no operand has")
    result, *rest = (_on_diagonals(b, factor) for factor in factors)
    for at, factor in enumerate(rest):
        result = _product(
            b, result, factor, {*wanted, *(label for f in rest[at + 1 :] for label in f.labels)}
        )
    return b.cast(_ordered(b, _summed(b, result, wanted), wanted), dtype_of(operands[0]))


def _labels(term: str, rank: int) -> list[str]:
    match = _TERM.fullmatch(term)
    hidden = rank - len(match[1] + match[3]) if match else -1
    if match is None or hidden < 0 or (hidden and not match[2]):
        raise KohakuError(f"{term!r} does not name the axes of a tensor of {rank} dimensions")
    return [*match[1], *map(str, reversed(range(hidden))), *match[3]]


def _on_diagonals(b: B, factor: _Labelled) -> _Labelled:
    value, labels = factor
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first, second = [at for at, label in enumerate(labels) if label == repeated[0]][:2]
        if value.shape[first] != value.shape[second]:
            raise KohakuError(f"the axes {repeated[0]!r} of {value.shape} differ in size")
        value = b.diagonal(value, 0, first, second)
        labels = [*(label for at, label in enumerate(labels) if at not in (first, second)), repeated[0]]
    return _Labelled(value, labels)


def _summed(b: B, factor: _Labelled, kept: Collection[str]) -> _Labelled:
    axes = [at for at, label in enumerate(factor.labels) if label not in kept]
    value = b.sum(factor.value, axes) if axes else factor.value
    return _Labelled(value, [label for label in factor.labels if label in kept])


def _ordered(b: B, factor: _Labelled, labels: Sequence[str]) -> Op:
    return b.permute(factor.value, [factor.labels.index(label) for label in labels])


def _product(b: B, x: _Labelled, y: _Labelled, kept: set[str]) -> _Labelled:
    # An axis of one element is broadcast, so a sum over it is a sum over the other factor alone.
    inner = [label for label, size in x.sizes.items() if label not in kept and y.sizes.get(label) == size]
    for label, size in x.sizes.items():
        if size != 1 and y.sizes.get(label, 1) not in (1, size):
            raise KohakuError(f"the axis {label!r} has the sizes {size} and {y.sizes[label]}")
    x, y = (_summed(b, factor, {*kept, *inner}) for factor in (x, y))
    batch = [label for label in x.labels if label in y.labels and label not in inner]
    rows, columns = ([label for label in f.labels if label not in batch + inner] for f in (x, y))

    def matrices(factor: _Labelled, *groups: list[str]) -> Op:
        sizes = [math.prod(factor.sizes[label] for label in group) for group in groups]
        ordered = _ordered(b, factor, [*batch, *groups[0], *groups[1]])
        return b.reshape(ordered, (*ordered.shape[: len(batch)], *sizes))

    left, right = matrices(x, rows, inner), matrices(y, inner, columns)
    if not inner:
        product = b.mul(left, right)
    elif dtype_of(left) == "float32":
        product = b.matmul(left, right)
    else:
        product = b.sum(b.mul(b.unsqueeze(left, -1), b.unsqueeze(right, -3)), -2)
    shape = (*product.shape[:-2], *map(x.sizes.__getitem__, rows), *map(y.sizes.__getitem__, columns))
    return _Labelled(b.reshape(product, shape), batch + rows + columns)
