"""The table of converters from ONNX ops."""

from collections.abc import Callable
from typing import Any, TypeVar

from kohaku_ir.support.errors import KohakuError

ConverterT = TypeVar("ConverterT", bound=Callable[..., Any])

CONVERTERS: dict[tuple[str, str], Callable[..., Any]] = {}

ONNXRUNTIME = "com.microsoft"
"""The domain of onnxruntime's own ops."""


def register_converter(*op_types: str, domain: str = "") -> Callable[[ConverterT], ConverterT]:
    """Register `convert(b, *inputs, **attributes)`, which returns a node's output or a sequence of them.

    An input that is left empty is None. An attribute that the function has no parameter for is refused.
    """
    if not op_types or not all(isinstance(name, str) for name in op_types):
        raise KohakuError('register_converter takes the name of an op: write @register_converter("MyOp")')

    def decorate(convert: ConverterT) -> ConverterT:
        CONVERTERS.update({(plain_domain(domain), name): convert for name in op_types})
        return convert

    return decorate


def plain_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def supported_ops() -> list[str]:
    return sorted(f"{domain}.{name}".lstrip(".") for domain, name in CONVERTERS)
