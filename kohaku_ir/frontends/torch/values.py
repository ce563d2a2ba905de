"""Between torch's tensors and dtypes and the IR's."""

from typing import Any

import torch

from kohaku_ir.frontends.importing import ImportBuilder, picks_elements
from kohaku_ir.ir.op import Op

_NARROW = {
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.uint16), "int32"),
    torch.uint32: "int64",
}


def holding_dtype(dtype: Any) -> Any:
    return _NARROW.get(dtype, dtype)


def converted(b: ImportBuilder, value: Any, dtype: Any, sources: list[Any]) -> Op:
    """A value in one of torch's dtypes, given the dtypes of the tensors that it was made from."""
    result = b.cast(value, holding_dtype(dtype))
    if dtype not in _NARROW or (picks_elements(result) and set(sources) <= {dtype, torch.bool}):
        return result
    limits = torch.iinfo(dtype)
    return b.wrapped(result, range(limits.min, limits.max + 1))


def as_constant(b: ImportBuilder, tensor: Any, is_computed: bool) -> Op:
    """What was filled or expanded stays a broadcast, which takes no memory."""
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    core = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    if is_computed and core.numel() > 1 and core.is_floating_point():
        first = core[(slice(1),) * core.ndim]
        core = first if (core == first).all() else core
    return b.broadcast_to(b.constant(core, _NARROW.get(tensor.dtype)), tensor.shape)
