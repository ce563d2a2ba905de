"""The decompositions by which a program comes down to operators that have converters."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from kohaku_ir.frontends.torch.registry import converter_for
from kohaku_ir.support.errors import KohakuError

aten = torch.ops.aten
_NEAREST, _BICUBIC = 1, 2
_ZEROS, _REFLECTION = 0, 2
# torch has these too, but leaves them out of an export unless it is asked.
_FURTHER = (
    *(aten.addmv, aten.dist, aten.upsample_bicubic2d),
    *(aten.diagonal_copy, aten.narrow_copy, aten.unbind_copy, aten.unfold_copy),
)


def decomposition_table() -> Any:
    table = torch.export.default_decompositions()
    table.update({**torch._decomp.get_decompositions(_FURTHER), **_OWN})
    for target in [target for target in table if converter_for(target)]:
        del table[target]
    return table


def _storage_order(x: Any) -> list[int]:
    order = sorted(range(x.ndim), key=lambda axis: -x.stride(axis))
    if not x.permute(order).is_contiguous():
        raise KohakuError(
            "as_strided of a tensor with gaps in its memory is not supported; make it contiguous"
        )
    return order


def _strided_places(x: Any, size: Sequence[int], stride: Sequence[int], offset: int | None) -> Any:
    """The elements that a view reads, numbered as x has them in memory."""
    start = 0 if offset is None else offset - x.storage_offset()
    last = start + sum((count - 1) * step for count, step in zip(size, stride, strict=True))
    if math.prod(size) and not 0 <= start <= last < x.numel():
        raise KohakuError("as_strided reaches memory outside its tensor, which is not supported")
    places = torch.full((), start, device=x.device)
    for count, step in zip(size, stride, strict=True):
        places = places[..., None] + torch.arange(count, device=x.device) * step
    return places


def _as_strided(x: Any, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Any:
    places = _strided_places(x, size, stride, storage_offset)
    return x.permute(_storage_order(x)).reshape(-1).index_select(0, places.reshape(-1)).reshape(size)


def _as_strided_scatter(
    x: Any, source: Any, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Any:
    order, places = _storage_order(x), _strided_places(x, size, stride, storage_offset)
    stored = x.permute(order)
    placed = stored.reshape(-1).index_put([places.reshape(-1)], source.reshape(-1))
    return placed.reshape(stored.shape).permute([order.index(axis) for axis in range(x.ndim)])


def _addbmm(x: Any, left: Any, right: Any, *, beta: float = 1, alpha: float = 1) -> Any:
    return torch.addmm(x, left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta=beta, alpha=alpha)


def _bilinear(first: Any, second: Any, weight: Any, bias: Any = None) -> Any:
    mixed = torch.nn.functional.linear(second, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    result = (mixed * first.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


def _cosine_similarity(x: Any, y: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    shape = torch.broadcast_shapes(x.shape, y.shape)

    def direction(vectors: Any) -> Any:
        vectors = vectors[(None,) * (len(shape) - vectors.ndim)]
        if not shape or vectors.shape[dim] != 1:
            return vectors / torch.linalg.vector_norm(vectors, 2, dim, True).clamp_min(eps)
        # One number, repeated, has only its sign. A quotient's gradient would be the noise of huge terms.
        root = math.sqrt(max(shape[dim], 1))
        return torch.where(vectors.abs() * root < eps, vectors / eps, vectors.sign() / root)

    return (direction(x) * direction(y)).expand(shape).sum(dim)


def _sample_coordinates(grid: Any, size: int, padding_mode: int, align_corners: bool) -> Any:
    places = (grid + 1) * ((size - 1) / 2) if align_corners else ((grid + 1) * size - 1) / 2
    if padding_mode == _REFLECTION:
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        distance = torch.where(places < low, low - places, places - low)
        within = distance.fmod(span or 1)
        places = torch.where((distance / (span or 1)).floor() % 2 == 0, within, span - within) + low
    # Unlike `clamp`, it passes no gradient at its bounds.
    return places if padding_mode == _ZEROS else torch.nn.functional.hardtanh(places, 0, size - 1)


def _grid_sampler(x: Any, grid: Any, mode: int, padding_mode: int, align_corners: bool) -> Any:
    if mode == _BICUBIC:
        sample = torch._decomp.decomposition_table[aten.grid_sampler_2d.default]
        return sample(x, grid, mode, padding_mode, align_corners)
    choices = []
    for axis, size in enumerate(x.shape[2:]):
        places = _sample_coordinates(grid[..., -1 - axis], size, padding_mode, align_corners)
        below = places.floor()
        pairs = [(below, below + 1 - places), (below + 1, places - below)]
        choices.append([(places.round(), torch.ones_like(places))] if mode == _NEAREST else pairs)
    total = 0
    for corner in itertools.product(*choices):
        flat, weight = grid.new_zeros((), dtype=torch.int64), grid.new_ones(())
        for size, (index, share) in zip(x.shape[2:], corner, strict=True):
            is_inside = (index >= 0) & (index < size)
            flat = flat * size + torch.where(is_inside, index, 0).long()
            weight = weight * torch.where(is_inside, share, 0)
        indices = flat.flatten(1)[:, None].expand(-1, x.shape[1], -1)
        total = total + x.flatten(2).gather(2, indices).unflatten(2, grid.shape[1:-1]) * weight[:, None]
    return total


_OWN = {
    aten.grid_sampler_2d.default: _grid_sampler,
    aten.grid_sampler_3d.default: _grid_sampler,
    aten.as_strided.default: _as_strided,
    aten.as_strided_copy.default: _as_strided,
    aten.as_strided_scatter.default: _as_strided_scatter,
    aten.addbmm.default: _addbmm,
    aten.cosine_similarity.default: _cosine_similarity,
    aten.bilinear.default: _bilinear,
}
