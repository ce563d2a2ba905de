"""What a section declares: its parameters, buffers, semaphores and groups."""

from typing import ClassVar, Literal

import attrs

from kohaku_ir.ir.op import Op, op, op_family, operand
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.limits import limits

HOST = "host"
MOVER = "mover"
ENTRY_WORDS = {"fp16": 8, "mxfp7": 4}


def cluster_site(index: int) -> str:
    return f"cluster{index}"


def core_site(index: int) -> str:
    return f"core{index}"


@op_family
class Declaration(Op):
    placement: ClassVar[tuple[str, ...]] = ()
    """The fields that say where it is. A section's shape forgets them."""

    def check(self) -> None:
        if self.parent is None or self.parent.name != "choreo.section":
            raise KohakuError("it must stand directly in a section")


@op("choreo.param")
class Param(Declaration):
    """A tensor as a section sees it. Each call binds it to a tensor and a base."""

    prefix = "p"

    dtype: Literal["fp16", "mxfp7", "index"] = "fp16"


@op("choreo.guard")
class Guard(Declaration):
    """The host skips a call of its section unless the first element of an integer input is `case`.

    It refuses a value outside 0 to `cases - 1`. The module is proved for each of them.
    """

    since = 2

    source: Param = operand()
    case: int
    cases: int

    def check(self) -> None:
        super().check()
        if self.source.dtype != "index" or not 0 <= self.case < self.cases:
            raise KohakuError(f"a guard reads an integer input, and its case is 0 to {self.cases - 1}")


@op("choreo.fifo")
class Fifo(Declaration):
    """A ring of `depth` pages at one site, with one producer and one consumer.

    In the spaces "a" and "b", a cluster's operand sides, a tile is an MXFP7 entry of 4 lanes by 32.
    Elsewhere it is a word of 16 elements. A "virtual" buffer takes no room: the transfer that fills a
    page and the one that empties it are a single instruction.
    """

    prefix = "buf"
    placement = ("site", "alias")

    site: str
    depth: int
    page_tiles: int
    space: Literal["a", "b", "local", "virtual"] = "local"
    dtype: Literal["fp16", "fp22", "e8m15"] = "fp16"
    """What words are rounded to. The wider two hold partial sums without loss."""
    alias: "Fifo | None" = operand(default=None)
    """A buffer whose memory this one shares, from its first tile on. Each keeps its own counters."""

    @property
    def holds_entries(self) -> bool:
        return self.space in ("a", "b")

    def tile_words(self, tensor: Param | None) -> int:
        """The words of that tensor that make one tile."""
        return ENTRY_WORDS["fp16" if tensor is None else tensor.dtype] if self.holds_entries else 1

    def check(self) -> None:
        super().check()
        if self.depth < 1 or self.page_tiles < 1:
            raise KohakuError(f"{self.depth} pages of {self.page_tiles} tiles hold nothing")
        limits.require("buffer_tiles", self.depth * self.page_tiles, "this buffer")
        if self.holds_entries and self.dtype != "fp16":
            raise KohakuError(f"the space {self.space!r} holds MXFP7 entries, not {self.dtype}")
        other = self.alias
        if other is not None:
            if other.alias is not None or other is self or self.space == "virtual":
                raise KohakuError("an alias names a buffer that has memory of its own")
            if (other.site, other.space, other.dtype) != (self.site, self.space, self.dtype):
                raise KohakuError("an alias has the site, space and dtype of the buffer that it names")
            if self.depth * self.page_tiles > other.depth * other.page_tiles:
                raise KohakuError("an alias is no larger than the buffer that it names")


@op("choreo.semaphore")
class Semaphore(Declaration):
    """One unsigned cell at each of the sites."""

    prefix = "sem"
    placement = ("sites",)

    sites: tuple[str, ...] = attrs.field(converter=tuple)
    init: int = 0

    def check(self) -> None:
        super().check()
        if self.init < 0 or len(set(self.sites)) < len(self.sites):
            raise KohakuError("a semaphore starts at 0 or more, and names each of its sites once")


@op("choreo.group")
class Group(Declaration):
    """A sender, and the buffer in which each of the other members receives."""

    placement = ("sender", "receivers", "others")

    sender: str
    receivers: tuple[Fifo, ...] = operand(converter=tuple)
    others: tuple[str, ...] = attrs.field(default=(), converter=tuple)
    """Members that receive nothing, and only take part in barriers."""

    @property
    def sites(self) -> list[str]:
        return [self.sender, *(buffer.site for buffer in self.receivers), *self.others]

    def check(self) -> None:
        super().check()
        sites = self.sites
        if len(set(sites)) < max(len(sites), 2):
            raise KohakuError(f"a group is a sender and at least one other site, each once, not {sites}")
