"""Finds the loops in a list of pieces of work that are not all alike, and writes them into a program."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from kohaku_ir.dialects.choreo.builder import Program
from kohaku_ir.ir.affine import Index
from kohaku_ir.passes.lowering.progressions import Vector

_LONGEST_BODY = 12


class Piece(NamedTuple):
    """Pieces of one kind differ only in where they start in each tensor."""

    kind: Hashable
    start: Vector


class _Loop(NamedTuple):
    """As the kind of a piece. The starts in its body count from that piece's."""

    iterations: int
    step: Vector
    body: tuple[Piece, ...]


def rolled(pieces: Iterable[Piece]) -> list[Piece]:
    """The same work in the same order, in as few pieces as it finds. Short bodies are rolled first."""
    found, length = list(pieces), 1
    while length <= min(_LONGEST_BODY, len(found) // 2):
        shorter = _roll(found, length)
        found, length = shorter, 1 if len(shorter) < len(found) else length + 1
    return found


def _roll(pieces: list[Piece], length: int) -> list[Piece]:
    # Where the piece that stands `length` further on is of the same kind, how much further it starts.
    steps = [
        _minus(later.start, piece.start) if later.kind == piece.kind else None
        for piece, later in zip(pieces, pieces[length:], strict=False)
    ]
    result, at = [], 0
    while at < len(pieces):
        step, end = steps[at] if at < len(steps) else None, at
        while step is not None and end < len(steps) and steps[end] == step:
            end += 1
        iterations, first = (end - at) // length + 1, pieces[at]
        if step is None or iterations == 1:
            result.append(first)
            at += 1
        else:
            body = tuple(Piece(kind, _minus(start, first.start)) for kind, start in pieces[at : at + length])
            result.append(Piece(_Loop(iterations, step, body), first.start))
            at += iterations * length
    return result


def _minus(left: Vector, right: Vector) -> Vector:
    return tuple(a - b for a, b in zip(left, right, strict=True))


def each_piece(
    program: Program, pieces: Sequence[Piece], base: Sequence[Index] = ()
) -> Iterator[tuple[Any, list[Index]]]:
    """Gives each kind with its start, while the program is inside the loops that lead to it."""
    for kind, start in pieces:
        at = [own + (base[k] if base else 0) for k, own in enumerate(start)]
        if not isinstance(kind, _Loop):
            yield kind, at
            continue
        with program.loops([kind.iterations]) as (counter,):
            yield from each_piece(
                program, kind.body, [a + counter * b for a, b in zip(at, kind.step, strict=True)]
            )
