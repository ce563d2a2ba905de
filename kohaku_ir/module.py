"""A whole program, at any level, as users hold it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kohaku_ir.dialects import tensor
from kohaku_ir.draw import rendering, to_dot
from kohaku_ir.ir.module import BaseModule
from kohaku_ir.ir.op import Op, flatten
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.support.files import read_text
from kohaku_ir.support.plugins import BUILT_IN, load_plugins
from kohaku_ir.text.parser import parse_ops
from kohaku_ir.text.printer import large_constants, print_module
from kohaku_ir.text.storage import ConstantsBeside, save_module


class Module(BaseModule):
    """Ops in an order in which each stands after all that it uses."""

    def __init__(self, ops: Iterable[Op] = ()) -> None:
        super().__init__()
        Rewriter(self).extend(ops)

    def copy(self) -> Module:
        """An equal module that shares only the immutable contents of constants."""
        copies: dict[Op, Op] = {}
        for op in self.body:
            copies[op] = op.copy({used: copies[used] for used in _outer_operands(op) if used in copies})
        twin = Module(copies.values())
        for original, op in zip(flatten(self.body), flatten(twin.body), strict=True):
            op._place.checked, op._place.digest = original._place.checked, original._place.digest
        return twin

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the text to `path`, and any large constants to an `.npz` beside it."""
        save_module(self, path)

    def __str__(self) -> str:
        return print_module(self)

    def __repr__(self) -> str:
        return f"<Module of {len(flatten(self.body))} ops: {list(self.inputs)} -> {list(self.outputs)}>"

    def _repr_svg_(self) -> str | None:
        """A diagram for Jupyter, which shows the `repr` instead if there is none."""
        return rendering.render(to_dot(self).source, "svg").decode() if rendering.can_render() else None

    def __copy__(self) -> Module:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Module:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the text, because pickle would recurse along every chain of operands.
        return parse, (str(self), large_constants(self))


def _outer_operands(op: Op) -> list[Op]:
    return [used for inner in op.nested() for used in inner.operands]


_UPGRADES: list[Callable[[Module], None]] = []


def register_upgrade(upgrade: Callable[[Module], None]) -> Callable[[Module], None]:
    """Have `parse` call it on each module with layouts, to bring an older form up to date in place."""
    _UPGRADES.append(upgrade)
    return upgrade


def parse(text: str, constants: Mapping[str, np.ndarray] | None = None, *, source: str = "<text>") -> Module:
    """The module that the text describes. It is not verified yet.

    Large constants come from `constants`, by digest, or else from the modules that this process
    printed and still holds. `source` is the file name in errors and in each op's location.
    """
    module = Module(parse_ops(text, constants, source))
    # Only what was laid out can need an upgrade, and the passes that know how are slow to import.
    if any(isinstance(op, tensor.TensorOp) and op.type and op.type.layout for op in module.body):
        load_plugins(BUILT_IN)
        for upgrade in _UPGRADES:
            upgrade(module)
    return module


def load_module(path: Path) -> Module:
    return parse(read_text(path), ConstantsBeside(path), source=str(path))
