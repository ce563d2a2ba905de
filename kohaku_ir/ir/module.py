"""What the core knows of a module: its ops, and whether they have changed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, overload

from kohaku_ir.ir.op import Block, Op, OpT, flatten, op_class
from kohaku_ir.ir.signature import ModuleInput, ModuleOutput
from kohaku_ir.ir.types import TensorType

if TYPE_CHECKING:
    import networkx as nx


class BaseModule:
    """Ops in an order in which each stands after all that it uses.

    The printer, the drawer and the verifier work on this. `kir.Module` builds on them in turn.
    """

    def __init__(self) -> None:
        self.body = Block(None)
        self.version = 0
        """Rises with every edit; whatever was derived under another version is stale."""
        self._verified_version = -1
        self._proved: object = None
        self._graph: tuple[int, nx.MultiDiGraph] | None = None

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
        return {op.key: op.tensor_type for op in self.body if isinstance(op, ModuleInput) and not op.is_state}

    @property
    def outputs(self) -> dict[str, TensorType]:
        return {
            op.key: op.tensor_type for op in self.body if isinstance(op, ModuleOutput) and not op.is_state
        }

    @property
    def graph(self) -> nx.MultiDiGraph:
        """A read-only graph whose nodes are all the ops and whose edges have a `kind`."""
        from kohaku_ir.ir.graph import build_graph

        if self._graph is None or self._graph[0] != self.version:
            self._graph = (self.version, build_graph(flatten(self.body)))
        return self._graph[1]
