"""What every kind of fusion provides.

An operand or result is in memory or on a stream, so no kind knows another.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, Protocol

import attrs
import numpy as np

from kohaku_ir.dialects import choreo, plan
from kohaku_ir.dialects.choreo.builder import Channel, Program, SectionBuilder
from kohaku_ir.ir.layout import Layout, Shape
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.types import TensorType
from kohaku_ir.layouts.bits import Fold
from kohaku_ir.layouts.convolution import Strips
from kohaku_ir.layouts.stacks import Stacks
from kohaku_ir.machine import Machine
from kohaku_ir.manager.steering import Candidate

IMAGES, CHANNELS, ROWS, COLUMNS = range(4)

Output = Literal["plain", "shuffled", "signed"]
"""A selector needs a gemm's result with shuffled channels, and to apply a ReLU with its signs as well."""


class Setting(NamedTuple):
    """What a fusion's candidates must keep to, and what would suit its neighbours."""

    offered: tuple[tuple[Layout, ...], ...]
    """For each input, the layouts that it may come in. There are none for one that the host packs."""
    wanted: tuple[Layout, ...] = ()
    """Layouts that would suit its users."""
    schedule: plan.Schedule | None = None
    layout: Layout | None = None
    output: Output = "plain"


class Table(NamedTuple):
    """A constant that a fusion's programs need, and that is not in the model."""

    array: np.ndarray
    layout: Layout


class LookedUp(NamedTuple):
    """The entry of a table that an integer argument picks. The host works it out."""

    argument: Op
    table: np.ndarray


@attrs.frozen(eq=False)
class Scratch:
    """A tensor that one stage of a fusion writes for later ones."""

    type: TensorType


Source = Op | Table | LookedUp | Scratch
"""What a parameter of a section stands for. An op is an argument, or one that gives a result."""


class Stage(NamedTuple):
    """One call of a fusion."""

    section: choreo.Section
    sources: Sequence[Source]
    macs: int = 0


class ImageTiles(NamedTuple):
    """The parts of images that a fusion could take from a stream."""

    heights: tuple[tuple[int, Strips | None], ...]
    """For a tile of whole rows of one image: its rows, rising, and how tiles must overlap to have so many."""
    stacks: tuple[Stacks, ...]
    """For a pool whose windows overlap, the orders in which it can take each row just once."""
    scatters: bool
    """Whether a tile may instead be any set of images, rows and columns."""
    window: int | None
    """For a pool that can take any set of its windows' rows, the rows of one window."""
    takes_images: bool
    """Whether it can take a whole image in any order, as a reduction does."""
    folds: tuple[Fold, ...]
    """For each axis, the indices that must be in one tile, since they share the numbers of a mask."""
    channels: tuple[int, ...]
    pixels: int
    """Those of one image of its result."""


class Intake(NamedTuple):
    """The tiles that a fusion could take from a stream."""

    images: ImageTiles | None
    """If they come from a convolution."""
    units: Shape
    """If they come from a matmul: along each axis a tile has a multiple of so many indices, or all."""
    room: int
    """The words of a core's L1 that a tile may take."""
    reads: int
    """Its other operands that are as large as the stream."""
    writes: float
    """The words that it writes for each word of the stream."""
    lane_cycles: int
    """About what a core's lanes take for each word of a tile."""
    margins: tuple[float, float] = (0, 0)
    """For a matmul, the words of smaller operands that go with every four rows, and every four columns."""


@attrs.frozen(eq=False)
class Cut:
    """The indices of one axis that a tile holds, and what each adds to an element's place in it."""

    indices: np.ndarray
    offsets: np.ndarray
    repeats_edges: bool = False
    """An index outside the axis holds a copy of the nearest element."""


TileCuts = tuple[Cut, ...]
Deliver = Callable[[int, Program, choreo.Fifo], None]
"""Adds the ops that take a finished tile out of a cluster's buffer."""


class Sender(Protocol):
    """The programs of a fusion whose result goes on a stream. Its parameters are declared already."""

    reads: list[Source]
    is_whole: bool
    """In a trial it may leave out tiles."""

    @property
    def clusters(self) -> list[int]: ...
    @property
    def tile_words(self) -> int: ...
    @property
    def history(self) -> int:
        """So many earlier tiles count as the first part of each."""

    def tiles(self, cluster: int) -> Iterator[TileCuts]: ...
    def write(self, deliver: Deliver) -> None: ...


class Receiver(Protocol):
    """The programs of a fusion that has an operand on a stream. Its parameters are declared already."""

    reads: list[Op]

    def landing(self, core: int) -> choreo.Fifo: ...
    def write(self, core: int, channel: Channel, cluster: int) -> None: ...
    def finish(self, cores: Sequence[int]) -> None: ...


class Kind:
    """Methods that take a `candidate` need every layout in it, but for indices."""

    def candidates(self, fusion: plan.Fusion, setting: Setting, machine: Machine) -> list[Candidate]:
        """Ways to run it. Their cycles are a first guess, and may leave out reading the operands."""
        raise NotImplementedError

    def preferred(self, fusion: plan.Fusion, operand: int) -> list[Layout]:
        """Layouts of an operand that it reads well, though it can read others."""
        return []

    def wishes(self, fusion: plan.Fusion, operand: int, wanted: Sequence[Layout]) -> list[Layout]:
        """The layouts in which it would like an operand, given those in which its users want its result."""
        return self.preferred(fusion, operand)

    def read_cycles(
        self, fusion: plan.Fusion, candidate: Candidate, operand: int, layout: Layout, machine: Machine
    ) -> float:
        """A quick, low guess at what reading an operand in that layout adds to the candidate's cycles."""
        return 0

    def cycles(self, fusion: plan.Fusion, candidate: Candidate, machine: Machine) -> float:
        """A careful estimate of all its cycles."""
        return candidate.cycles

    def emit(
        self, section: SectionBuilder, fusion: plan.Fusion, candidate: Candidate, machine: Machine
    ) -> Sequence[Source]:
        """Write its programs. Its parameters are what is returned, and then its result."""
        raise NotImplementedError

    def stages(self, fusion: plan.Fusion, candidate: Candidate, machine: Machine) -> Iterator[Stage]:
        """Its calls. Most kinds have one, and define `emit`."""
        section = SectionBuilder()
        reads = self.emit(section, fusion, candidate, machine)
        yield Stage(section.finish(), [*reads, fusion.root])

    def writes_copies(self, candidate: Candidate) -> bool:
        """Whether it also writes the words that its layout has twice. If not, a section after it does."""
        return False

    def can_send(self, fusion: plan.Fusion) -> bool:
        return False

    def sending_candidates(
        self, fusion: plan.Fusion, given: Sequence[Layout | None], intake: Intake, machine: Machine
    ) -> list[Candidate]:
        """Ways to feed a stream, with operands in any layouts given. Their cycles are those of both ends."""
        return []

    def stream_depth(self, fusion: plan.Fusion, candidate: Candidate, intake: Intake) -> int:
        """2 if a core has room for the next tile while it works on one."""
        return 1

    def sender(
        self,
        section: SectionBuilder,
        fusion: plan.Fusion,
        candidate: Candidate,
        machine: Machine,
        part: float,
    ) -> Sender:
        """With about that part of its tiles."""
        raise NotImplementedError

    def can_receive(self, fusion: plan.Fusion, operand: int) -> bool:
        """Whether that operand, which a gemm gives, could come on a stream."""
        return False

    def intake(
        self, fusion: plan.Fusion, candidate: Candidate, operand: int, machine: Machine
    ) -> Intake | None:
        raise NotImplementedError

    def receiver(
        self,
        section: SectionBuilder,
        fusion: plan.Fusion,
        candidate: Candidate,
        operand: int,
        sender: Sender,
        depth: int,
        machine: Machine,
    ) -> Receiver:
        raise NotImplementedError


def chosen(fusion: plan.Fusion) -> Candidate:
    """The schedule and layouts of a fusion that has them."""
    layout = fusion.tensor_type.layout
    assert fusion.schedule is not None and layout is not None
    return Candidate(fusion.schedule, layout, tuple(each.tensor_type.layout for each in fusion.arguments))
