"""What a section declares: its parameters, buffers, semaphores and groups."""

from typing import Literal

import attrs

from kohaku_ir.errors import KohakuError
from kohaku_ir.ir.op import Op, op, operand

HOST = "host"
MOVER = "mover"
ENTRY_WORDS = {"fp16": 8, "mxfp7": 4}


def cluster_site(index: int) -> str:
    return f"cluster{index}"


def core_site(index: int) -> str:
    return f"core{index}"


@attrs.frozen(eq=False, repr=False)
class Declaration(Op):
    def check(self) -> None:
        if self.parent is None or self.parent.name != "choreo.section":
            raise KohakuError("it must stand directly in a section")


@op("choreo.param")
class Param(Declaration):
    """A tensor as a section sees it. Each call binds it to a tensor and a base."""

    prefix = "p"

    dtype: Literal["fp16", "mxfp7", "index"] = "fp16"


@op("choreo.fifo")
class Fifo(Declaration):
    """A ring of `depth` pages at one site, with one producer and one consumer.

    In the spaces "a" and "b", a cluster's operand sides, a tile is an MXFP7 entry of 4 lanes by 32.
    Elsewhere it is a word of 16 elements. A "virtual" buffer takes no room: the transfer that fills a
    page and the one that empties it are a single instruction.
    """

    prefix = "buf"

    site: str
    depth: int
    page_tiles: int
    space: Literal["a", "b", "local", "virtual"] = "local"

    def tile_words(self, tensor: Param | None) -> int:
        """The words of that tensor that make one tile."""
        return ENTRY_WORDS["fp16" if tensor is None else tensor.dtype] if self.space in ("a", "b") else 1

    def check(self) -> None:
        super().check()
        if self.depth < 1 or self.page_tiles < 1:
            raise KohakuError(f"{self.depth} pages of {self.page_tiles} tiles hold nothing")


@op("choreo.semaphore")
class Semaphore(Declaration):
    """One unsigned cell at each of the sites."""

    prefix = "sem"

    sites: tuple[str, ...] = attrs.field(converter=tuple)
    init: int = 0


@op("choreo.group")
class Group(Declaration):
    """A sender, and the buffer in which each of the other members receives."""

    sender: str
    receivers: tuple[Fifo, ...] = operand(converter=tuple)

    def check(self) -> None:
        super().check()
        sites = [self.sender, *(buffer.site for buffer in self.receivers)]
        if len(set(sites)) < max(len(sites), 2):
            raise KohakuError(f"a group is a sender and at least one other site, each once, not {sites}")
