"""Passes, and the table that finds them by name."""

import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, dataclass_transform

import attrs

from kohaku_ir.ir.op import Op
from kohaku_ir.ir.records import fields_of, mistyped_field, register
from kohaku_ir.manager.context import Context
from kohaku_ir.module import Module
from kohaku_ir.support.errors import KohakuError, unknown
from kohaku_ir.support.plugins import BUILT_IN, load_plugins
from kohaku_ir.text.printer import Printer

_PASSES: dict[str, type["Pass"]] = {}


@attrs.frozen
class Need:
    """Something that must hold of every op before a pass can run."""

    description: str
    holds_for: Callable[[Op], bool]
    provided_by: str
    """The pass that makes it hold. It is named in the error, never run unasked."""


@dataclass_transform(frozen_default=True, field_specifiers=(attrs.field,))
class Pass:
    """A step of a pipeline. A subclass's annotated fields are its options."""

    name: ClassVar[str]
    needs: ClassVar[Sequence[Need]] = ()

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)
        attrs.frozen(cls, slots=False)

    def __attrs_post_init__(self) -> None:
        fault = mistyped_field(self)
        if fault is not None:
            raise KohakuError(f"in the options of pass {self.name!r}, {fault}")

    def run(self, module: Module, ctx: Context) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define run(self, module, ctx)")

    def __str__(self) -> str:
        options = Printer({}).fields(self, fields_of(self.__class__))
        return self.name + (f"{{{', '.join(options)}}}" if options else "")


PassLike = Pass | type[Pass] | str | Callable[[Module, Context], None]


def _pass_class(function: Callable[..., Any]) -> type[Pass]:
    name = getattr(function, "__name__", type(function).__name__)
    members = {
        "run": staticmethod(function),
        "__doc__": function.__doc__,
        "__module__": function.__module__,
        "__qualname__": getattr(function, "__qualname__", name),
    }
    return type(name, (Pass,), members)


def register_pass(name: str, *, needs: Sequence[Need] = ()) -> Callable[[Any], Any]:
    """Register a function of `(module, ctx)`, or a subclass of `Pass`, under a name."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][\w.]*(-\w+)*", name):
        raise KohakuError('register_pass takes a name of words and hyphens: write @register_pass("my-pass")')

    def decorate(definition: Any) -> Any:
        is_class = isinstance(definition, type) and issubclass(definition, Pass)
        cls = definition if is_class else _pass_class(definition)
        cls.name, cls.needs = name, (*cls.needs, *needs)
        if not cls.__module__.startswith(BUILT_IN):
            load_plugins(BUILT_IN)  # so that a clash is blamed on the newcomer
        register(_PASSES, "pass", name, cls)
        if not is_class:
            definition.registered_pass = cls
        return definition

    return decorate


def registered_passes() -> dict[str, type[Pass]]:
    load_plugins()
    return dict(sorted(_PASSES.items()))


def make_pass(step: PassLike, **options: Any) -> Pass:
    """The pass that a name, class or function stands for."""
    if isinstance(step, Pass):
        return step
    if isinstance(step, str):
        known = registered_passes()
        if step not in known:
            raise unknown("pass", step, known)
        cls = known[step]
    elif isinstance(step, type) and issubclass(step, Pass):
        cls = step
    elif callable(step):
        cls = getattr(step, "registered_pass", None) or _pass_class(step)
    else:
        raise KohakuError(f"a pass is a name, a function or a Pass, not {step!r:.80}")
    return with_options(cls, f"pass {cls.name!r}", options)


def with_options(cls: Any, owner: str, options: dict[str, Any]) -> Any:
    """An instance of an attrs class, with a clear error for an unknown or missing option."""
    names = fields_of(cls)
    for option in options:
        if option not in names:
            raise unknown(f"option of {owner}:", option, names)
    for field in names.values():
        if field.default is attrs.NOTHING and field.name not in options:
            raise KohakuError(f"{owner} needs the option {field.name!r}")
    return cls(**options)
