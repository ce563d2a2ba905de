"""The backward operators that torch cannot decompose. Each is the gradient of its forward converter."""

from collections.abc import Callable, Sequence
from typing import Any

from kohaku_ir.autodiff import grad
from kohaku_ir.dialects.tensor import Input, Output
from kohaku_ir.frontends.importing import ImportBuilder as B
from kohaku_ir.frontends.torch.registry import CONVERTERS, register_aten, register_converter
from kohaku_ir.ir.op import Op


def _gradients(b: B, forward: str, d: Op, operands: Sequence[Op], *args: Any) -> list[Op]:
    """Of the operands of a forward operator, given the gradient d of its first result."""
    inner, named = B(), {f"x{at}": x for at, x in enumerate(operands)}
    y = CONVERTERS[f"aten.{forward}"](
        inner, *(inner.input(name, x.shape) for name, x in named.items()), *args
    )
    given, results = {**named, "d_y": d}, {}
    copies: dict[Op, Op] = {}
    for op in grad(inner.finish({"y": y if isinstance(y, Op) else y[0]})).body:
        if isinstance(op, Input):
            copies[op] = given[op.key]
        elif isinstance(op, Output):
            results[op.key] = copies[op.value]
        else:
            copies[op] = b.emit(op.copy({used: copies[used] for used in op.operands}, origin=""))
    return [results[f"d_{name}"] for name in named]


def _convolution(b: B, d: Op, x: Op, weight: Op, bias_sizes: Any, *rest: Any) -> list[Op]:
    # The last argument says which results are wanted. Those that nothing uses are dropped anyway.
    gradients = _gradients(b, "convolution", d, [x, weight], None, *rest[:-1])
    return [*gradients, b.sum(d, [0, *range(2, len(d.shape))])]


def _avg_pool(forward: str) -> Callable[..., Op]:
    return lambda b, d, x, *args: _gradients(b, forward, d, [x], *args)[0]


def _adaptive_avg_pool(rank: int) -> Callable[..., Op]:
    return lambda b, d, x: _gradients(b, f"_adaptive_avg_pool{rank}d", d, [x], d.shape[-rank:])[0]


@register_converter("kohaku_ir.max_pool_backward")
def _max_pool(b: B, d: Op, x: Op, rank: int, geometry: Sequence[int], ceil: bool) -> Op:
    """`geometry` is the kernel, stride, padding and dilation, or empty for an adaptive pool."""
    if not geometry:
        return _gradients(b, f"adaptive_max_pool{rank}d", d, [x], d.shape[-rank:])[0]
    sizes = (geometry[at : at + rank] for at in range(0, 4 * rank, rank))
    return _gradients(b, f"max_pool{rank}d_with_indices", d, [x], *sizes, ceil)[0]


register_aten(
    {
        "convolution_backward": _convolution,
        "avg_pool2d_backward": _avg_pool("avg_pool2d"),
        "avg_pool3d_backward": _avg_pool("avg_pool3d"),
        "_adaptive_avg_pool2d_backward": _adaptive_avg_pool(2),
        "_adaptive_avg_pool3d_backward": _adaptive_avg_pool(3),
    }
)
