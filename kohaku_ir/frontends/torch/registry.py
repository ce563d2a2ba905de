"""The table of converters from PyTorch's operators."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from kohaku_ir.support.errors import KohakuError

ConverterT = TypeVar("ConverterT", bound=Callable[..., Any])

CONVERTERS: dict[str, Callable[..., Any]] = {}


def register_converter(*names: str) -> Callable[[ConverterT], ConverterT]:
    """Register `convert(b, *args, **kwargs)` for an operator, which is then not decomposed.

    A name is one overload, as in "aten.max.dim", or all of them, as in "aten.add" or "mylib.my_op".
    """
    if not names or not all(isinstance(name, str) for name in names):
        raise KohakuError('register_converter takes the name of an operator, as in "mylib.my_op"')

    def decorate(convert: ConverterT) -> ConverterT:
        CONVERTERS.update(dict.fromkeys(names, convert))
        return convert

    return decorate


def register_aten(converters: Mapping[str, Callable[..., Any]]) -> None:
    """Register a table whose keys are names in `aten`, separated by spaces."""
    for names, convert in converters.items():
        register_converter(*(f"aten.{name}" for name in names.split()))(convert)


def converter_for(target: Any) -> Callable[..., Any] | None:
    name = str(target)
    return CONVERTERS.get(name) or CONVERTERS.get(name.rpartition(".")[0])


def supported_ops() -> list[str]:
    return sorted(CONVERTERS)
