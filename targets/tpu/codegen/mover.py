"""Commands for the memory mover."""

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.access import Dims, simplest
from kohaku_ir.ir.affine import value_at
from kohaku_ir.machine import WORD_BYTES
from kohaku_ir.targets.tpu.codegen.actions import SCRATCH, Move, Words, inexpressible
from kohaku_ir.targets.tpu.codegen.stream import Flit, Stream, addressed, scratch_words
from kohaku_ir.targets.tpu.isa import EncodingError, mover

_BURST_WORDS = 128
_MOST_STEPS = 65535
_AXES = 2


def move(stream: Stream, action: Move) -> None:
    source, to = action.source, action.to
    if _has_empty_bound(to):
        return
    if source is not None and _has_empty_bound(source):
        source = None
    stream.before_read(choreo.MOVER, source)
    stream.before_write(choreo.MOVER, to)
    spare = [Words(SCRATCH, scratch_words(stream.machine) - k, ()) for k in (1, 2)]
    try:
        if source is not None:
            sides = _side(mover.SOURCE, source) + _side(mover.DESTINATION, to)
            _start(stream, sides, mover.COPY)
            if source.bounds:
                # It may have been all padding, which reports done early, unless a command that reads follows.
                _start(stream, _side(mover.SOURCE, spare[0]) + _side(mover.DESTINATION, spare[1]), mover.COPY)
            return
        for part in _parts(to):
            # A fill reads nothing, but its source's loops step too, and reset may leave them undefined.
            _start(stream, _side(mover.SOURCE, spare[0]) + _side(mover.DESTINATION, part), mover.FILL)
    except EncodingError as error:
        raise inexpressible(action.op, str(error)) from error


def _has_empty_bound(words: Words) -> bool:
    """The mover would take an extent of 0 for no bound at all."""
    return any(bound.extent < 1 for bound in words.bounds)


def _parts(to: Words) -> list[Words]:
    """Fills that the mover can count, none of them a single burst, which would report done too early."""
    if to.bounds:
        raise EncodingError("the mover fills whole patterns only")
    (count, stride), *inner = simplest(to.dims) or ((1, 1),)
    parts = []
    for first in range(0, count, _MOST_STEPS):
        dims: Dims = ((min(_MOST_STEPS, count - first), stride), *inner)
        if not inner and (stride == 1 or dims[0][0] == 1) and dims[0][0] <= _BURST_WORDS:
            dims = ((2, 0), *dims)
        parts.append(Words(to.base, to.start + first * stride, dims))
    return parts


def _side(side: int, words: Words) -> list[tuple[int, Flit]]:
    dims = words.dims or ((1, 1),)
    tied = [
        [axis + 1 for axis, bound in enumerate(words.bounds) if bound.steps[dim]]
        for dim in range(len(words.dims))
    ]
    if len(words.bounds) > _AXES or any(len(axes) > 1 for axes in tied):
        raise EncodingError(f"the mover has {_AXES} bounds, and each dimension steps along at most one")
    header = mover.HEADER(side=side, dims=len(dims))
    writes: list[tuple[int, Flit]] = [
        (mover.HEADER.code, addressed(header, mover.HEADER.fields["base"], *words[:2]))
    ]
    for dim, (count, stride) in enumerate(dims):
        axis = tied[dim][0] if tied and tied[dim] else 0
        writes.append(
            (
                mover.DIMENSION.code,
                mover.DIMENSION(side=side, dim=dim, count=count, stride=stride * WORD_BYTES),
            )
        )
        writes.append(
            (
                mover.COMMIT.code,
                mover.COMMIT(axis=axis, step=words.bounds[axis - 1].steps[dim] if axis else 0),
            )
        )
    for axis in range(_AXES):
        # Bounds outlast their command, so those that are not wanted must be lifted.
        bound = words.bounds[axis] if axis < len(words.bounds) else choreo.Bound(0, (), 0)
        fields = {"start": value_at(bound.start, {}), "extent": bound.extent}
        writes.append((mover.BOUND.code, mover.BOUND(side=side, axis=axis, **fields)))
    return writes


def _start(stream: Stream, sides: list[tuple[int, Flit]], mode: int) -> None:
    start = mover.CONTROL(mode=mode, bursts=1, start=1)
    stream.command([*sides, (mover.PATTERN.code, 0), (mover.CONTROL.code, start)])
