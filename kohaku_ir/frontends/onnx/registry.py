"""The table of converters from ONNX ops, and the builder that they are given."""

from collections.abc import Callable
from typing import Any, TypeVar

from kohaku_ir.errors import KohakuError
from kohaku_ir.frontends.importing import ImportBuilder

ConverterT = TypeVar("ConverterT", bound=Callable[..., Any])

CONVERTERS: dict[tuple[str, str], Callable[..., Any]] = {}

# By ONNX's numbers for element types. Every float is computed as float32.
DTYPES = {1: "float32", 10: "float32", 11: "float32", 16: "float32", 6: "int32", 7: "int64", 9: "bool"}
# These can be held in wider integers, but arithmetic on them would not wrap as it should.
WIDENED_DTYPES = {2: "int32", 3: "int32", 4: "int32", 5: "int32", 12: "int64", 13: "int64"}


class OnnxBuilder(ImportBuilder):
    opset = 0
    """The version under which the node being converted has its meaning."""
    output_count = 0
    """How many outputs that node lists."""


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
