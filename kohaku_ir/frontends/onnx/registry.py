"""The table of converters from ONNX ops, and the builder that they are given."""

from collections.abc import Callable
from typing import Any, TypeVar

from kohaku_ir.frontends.importing import ImportBuilder
from kohaku_ir.support.errors import KohakuError

ConverterT = TypeVar("ConverterT", bound=Callable[..., Any])

CONVERTERS: dict[tuple[str, str], Callable[..., Any]] = {}

# By ONNX's numbers for element types. Every float is computed as float32.
DTYPES = {1: "float32", 10: "float32", 11: "float32", 16: "float32", 6: "int32", 7: "int64", 9: "bool"}
# These are held exactly in wider types: integers of 2 to 64 bits, and floats of 4 and 8.
WIDENED_DTYPES = {
    **dict.fromkeys((2, 3, 4, 5, 21, 22, 25, 26), "int32"),
    **dict.fromkeys((12, 13), "int64"),
    **dict.fromkeys((17, 18, 19, 20, 23, 24), "float32"),
}
# Those of them that arithmetic and casts may give.
INTEGER_RANGES = {
    2: range(256),
    3: range(-128, 128),
    4: range(1 << 16),
    5: range(-32768, 32768),
    12: range(1 << 32),
}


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
