"""A whole program, at any level."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, overload

from kohaku_ir.ir.op import Block, Op, OpT, flatten, op_class
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.ir.signature import ModuleInput, ModuleOutput
from kohaku_ir.ir.types import TensorType

if TYPE_CHECKING:
    import networkx as nx


class Module:
    """Ops in an order in which each stands after all that it uses."""

    def __init__(self, ops: Iterable[Op] = ()) -> None:
        self.body = Block(None)
        self.version = 0
        """Rises with every edit; whatever was derived under another version is stale."""
        self._verified_version = -1
        self._proved: object = None
        self._graph: tuple[int, nx.MultiDiGraph] | None = None
        Rewriter(self).extend(ops)

    @overload
    def walk(self, kind: type[OpT]) -> Iterator[OpT]: ...
    @overload
    def walk(self, kind: str | None = None) -> Iterator[Any]: ...
    def walk(self, kind: type[Op] | str | None = None) -> Iterator[Any]:
        """Every op, or those of one name or class, nested ones too, in the order of the text.

        The module may be edited meanwhile: erased ops are skipped and new ones are not visited.
        """
        wanted = op_class(kind) if isinstance(kind, str) else kind or Op
        return (op for op in flatten(self.body) if isinstance(op, wanted) and not op._place.erased)

    @property
    def inputs(self) -> dict[str, TensorType]:
        return {op.key: op.tensor_type for op in self.body if isinstance(op, ModuleInput)}

    @property
    def outputs(self) -> dict[str, TensorType]:
        return {op.key: op.tensor_type for op in self.body if isinstance(op, ModuleOutput)}

    @property
    def graph(self) -> nx.MultiDiGraph:
        """A read-only graph whose nodes are all the ops and whose edges have a `kind`."""
        from kohaku_ir.ir.graph import build_graph

        if self._graph is None or self._graph[0] != self.version:
            self._graph = (self.version, build_graph(self))
        return self._graph[1]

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
        from kohaku_ir.text.storage import save_module

        save_module(self, path)

    def __str__(self) -> str:
        from kohaku_ir.text.printer import print_module

        return print_module(self)

    def __repr__(self) -> str:
        return f"<Module of {len(flatten(self.body))} ops: {list(self.inputs)} -> {list(self.outputs)}>"

    def _repr_svg_(self) -> str | None:
        """A diagram for Jupyter, which shows the `repr` instead if there is none."""
        from kohaku_ir.draw import rendering, to_dot

        return rendering.render(to_dot(self).source, "svg").decode() if rendering.can_render() else None

    def __copy__(self) -> Module:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Module:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the text, because pickle would recurse along every chain of operands.
        from kohaku_ir.text.parser import parse
        from kohaku_ir.text.printer import large_constants

        return parse, (str(self), large_constants(self))


def _outer_operands(op: Op) -> list[Op]:
    return [used for inner in op.nested() for used in inner.operands]
