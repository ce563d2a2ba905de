"""What a section does, in the order in which the host releases it."""

from typing import NamedTuple

import attrs

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.access import Dims
from kohaku_ir.ir.diagnostics import VerifyError, refuse
from kohaku_ir.ir.op import Op


def inexpressible(op: Op, reason: str, hint: str = "") -> VerifyError:
    return refuse(op, "inexpressible", f"the machine cannot do this: {reason}", hint)


class Indirection(NamedTuple):
    """`stride` words for each unit of an element of an integer parameter."""

    param: int
    element: int
    stride: int
    extent: int


class Base(NamedTuple):
    """What an address counts from. It is known only when the section is called."""

    param: int
    indirection: Indirection | None = None


SCRATCH, CONSTANTS = Base(-1), Base(-2)
"""The back end's own memory: where fences write, and the words that kernels use as constants."""


class Words(NamedTuple):
    base: Base
    start: int
    dims: Dims
    bounds: tuple[choreo.Bound, ...] = ()


class Place(NamedTuple):
    """A tile of a buffer, counted from the start of its ring."""

    buffer: choreo.Fifo
    tile: int


@attrs.define(eq=False)
class Load:
    """Words, or zeros, that `op`'s site fetches into each of `places`. The first is the site's own."""

    op: choreo.ReadTiles
    words: Words | None
    tiles: int
    places: list[Place]
    rank: int = 0
    """How many pages its user had been given before."""


class Compute(NamedTuple):
    op: choreo.Compute
    site: str
    ins: list[Place]
    outs: list[Place]
    fresh: bool
    """It is the first under its acquire."""


class Store(NamedTuple):
    op: choreo.WriteTiles
    source: Place
    words: Words


class Drain(NamedTuple):
    """The first tiles of a cluster's accumulator, to memory or to a vector core."""

    op: choreo.WriteTiles | choreo.McastSend
    site: str
    tiles: int
    to: Words | Place


class Move(NamedTuple):
    op: choreo.WriteTiles
    source: Words | None
    to: Words


class Tick(NamedTuple):
    """The host has been round all sites once: a good place to end a round."""


Action = Load | Compute | Store | Drain | Move | Tick
