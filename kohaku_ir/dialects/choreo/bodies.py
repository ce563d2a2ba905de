"""What a `choreo.compute` computes: one sweep of a cluster, or one run of a vector core."""

import math

from kohaku_ir.dialects.choreo.access import Dims
from kohaku_ir.formula import Formula
from kohaku_ir.ir.records import record
from kohaku_ir.support.errors import KohakuError


@record
class Gemm:
    """Adds `a @ b.T` to the accumulator, in FP22, one K block after another.

    Tile `g * blocks + k` of `a` is rows `4g..4g+3` of block `k`, and likewise for `b` and columns.
    Accumulator tile `g * columns + h` is the 4x4 result of row group `g` and column group `h`.
    """

    rows: int
    columns: int
    blocks: int = 1
    shift: int = 0
    """Every term is multiplied by 2 to this power."""

    def __attrs_post_init__(self) -> None:
        if min(self.rows, self.columns, self.blocks) < 1:
            raise KohakuError(f"{self} multiplies nothing")

    @property
    def acc_tiles(self) -> int:
        return self.rows * self.columns


@record
class Access:
    """At a point of a kernel's space, tile `offset + sum(index * stride)` of the view numbered `view`."""

    view: int
    offset: int
    strides: tuple[int, ...]


@record
class Kernel:
    """A formula on words of 16 lanes, in E8M15, at every point of `space`.

    Its arguments are the loads and then the accumulators; its results are the stores and then the
    accumulators' new values. Accumulator `j` of the point numbered `p` is tile `j * points + p`, so a
    reduction of any length is staged over several computes under one acquire.
    """

    formula: Formula
    space: tuple[int, ...]
    loads: tuple[Access, ...]
    stores: tuple[Access, ...]
    accumulators: int = 0

    def __attrs_post_init__(self) -> None:
        arguments, results = len(self.loads) + self.accumulators, len(self.stores) + self.accumulators
        if self.formula.arity > arguments or len(self.formula.results) != results:
            raise KohakuError(f"the kernel needs a formula of {arguments} arguments and {results} results")
        if self.accumulators < 0:
            raise KohakuError(f"a kernel cannot have {self.accumulators} accumulators")
        if min(self.space, default=1) < 1:
            raise KohakuError(f"the space {self.space} is empty")
        if any(len(access.strides) != len(self.space) for access in self.loads + self.stores):
            raise KohakuError(f"each load and store needs one stride for each dimension of {self.space}")

    @property
    def points(self) -> int:
        return math.prod(self.space)

    @property
    def acc_tiles(self) -> int:
        return self.accumulators * self.points

    def dims(self, access: Access) -> Dims:
        return tuple(zip(self.space, access.strides, strict=True))
