"""Assembles a kernel into the body of a vector program."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.access import walk
from kohaku_ir.formula import LANES, Formula
from kohaku_ir.machine import Machine
from kohaku_ir.machine.registers import CHUNKS, register_block
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.targets.tpu.codegen.vector_schedule import Operation, allocate, schedule
from kohaku_ir.targets.tpu.codegen.vector_select import Node, lower
from kohaku_ir.targets.tpu.isa import vector

FRAME_WORDS = 9
"""Program words kept free before each body, for the transfers of its RUN."""
_SCALARS = 16
_BUILT_IN = {0.0: 0, 1.0: 1, -1.0: 2}

Walk = tuple[tuple[int, int], ...]
"""Pairs (bound, stride), the fastest first."""
Corner = tuple[int, ...]
"""The first point of a pass, which does a register's worth of the kernel's points."""


class Body(NamedTuple):
    parts: tuple[tuple[int, ...], ...]
    """The words of one RUN, or of several if the kernel is too long for one."""
    descriptors: tuple[tuple[str, int, Walk], ...]
    """What descriptors 0, 1, ... must walk: "in" or "out" and the number of the view, or "constants"."""
    constants: tuple[tuple[float, ...], ...]


@functools.lru_cache(maxsize=1024)
def _scheduled(formula: Formula, loads: int, stores: int, room: int) -> list[Node]:
    return schedule(*lower(formula, loads, stores), room)


@functools.lru_cache(maxsize=1024)
def assemble(kernel: choreo.Kernel, pinned: int, machine: Machine) -> Body:
    """The lowest `pinned` registers are left to accumulators."""
    block = register_block(kernel.space)
    if kernel.accumulators and block != kernel.space:
        raise KohakuError(f"accumulators are registers, which hold {CHUNKS} points and not {kernel.points}")
    if _stores_twice(kernel):
        raise KohakuError("a core reorders a kernel's stores, so no two of them may reach the same tile")
    starts = (range(0, count, size) for count, size in zip(kernel.space, block, strict=True))
    corners = list(itertools.product(*starts))
    free = range(pinned, machine.core_registers)
    sequence = _scheduled(kernel.formula, len(kernel.loads), len(kernel.stores), len(free))
    copies = allocate(sequence, free, len(corners))
    assembler = _Assembler(kernel, block)
    room = machine.core_program_words - 3 * FRAME_WORDS - 1
    parts = [assembler.set_length()]
    for operation, corner in _interleaved(copies, corners):
        words = assembler.encode(operation, corner)
        # Registers of both kinds outlive a RUN, so a program can be cut between any two instructions.
        if len(parts[-1]) + len(words) > room:
            parts.append([])
        parts[-1] += words
    if len(assembler.descriptors) > machine.core_descriptors:
        raise KohakuError(f"its views and strides need more than the {machine.core_descriptors} descriptors")
    return Body(tuple(map(tuple, parts)), tuple(assembler.descriptors), tuple(assembler.constants))


def _interleaved(copies: list[list[Operation]], corners: list[Corner]) -> Iterator[tuple[Operation, Corner]]:
    """Passes take turns, so that none waits for its last result, and the lanes empty once for all."""
    for first in range(0, len(corners), len(copies)):
        for alike in zip(*copies, strict=True):
            yield from zip(alike, corners[first : first + len(copies)], strict=False)


def _stores_twice(kernel: choreo.Kernel) -> bool:
    tiles = {
        (store.view, store.offset + offset)
        for store in kernel.stores
        for offset in walk(kernel.dims(store)).tolist()
    }
    return len(tiles) < len(kernel.stores) * kernel.points


def _e8m15(number: float) -> int:
    with np.errstate(over="ignore"):
        bits = int(np.float32(number).view(np.uint32))
    return bits >> 8 if math.isnan(number) else (bits + 0x7F + (bits >> 8 & 1)) >> 8


class _Assembler:
    def __init__(self, kernel: choreo.Kernel, block: tuple[int, ...]) -> None:
        self.kernel, self.block = kernel, block
        self.descriptors: dict[tuple[str, int, Walk], int] = {}
        self.constants: dict[tuple[float, ...], int] = {}
        self._scalars: dict[int, int] = {}
        self._settings: list[int] = []

    def set_length(self) -> list[int]:
        return self._settled(vector.SETVL(va=self._scalar(LANES * math.prod(self.block))))

    def encode(self, operation: Operation, corner: Corner) -> list[int]:
        """The word of the instruction, after those that set its scalars."""
        (form, operands, detail), register = operation
        if form is vector.LD:
            word = form(reg=register, type=vector.FP16, **self._address("in", detail, corner))
        elif form is vector.ST:
            word = form(reg=int(operands[0]), type=vector.FP16, **self._address("out", detail, corner))
        elif form is vector.SHUF:
            assert isinstance(detail, int)
            word = form(vd=register, va=int(operands[0]), vb=self._scalar(detail))
        else:
            assert form is not None
            # The core waits for the register in every slot, used or not, so name one that it reads.
            read = next((operand for operand in operands if type(operand) is int), register)
            fields = {"vd": register, "va": read, "vb": read, "vc": read}
            for slot, operand in zip(vector.ALU_OPERANDS[form], operands, strict=True):
                fields["s" + slot], fields["v" + slot] = self._operand(operand)
            word = form(**fields)
        return self._settled(word)

    def _settled(self, word: int) -> list[int]:
        words, self._settings = [*self._settings, word], []
        return words

    def _operand(self, operand: int | float) -> tuple[int, int]:
        if type(operand) is int:
            return vector.FROM_V, operand
        if operand in _BUILT_IN:
            return vector.FROM_K, _BUILT_IN[operand]
        return vector.FROM_S, self._scalar(_e8m15(operand))

    def _scalar(self, bits: int) -> int:
        """The scalar register that holds these bits. The one unused for longest is set if none does."""
        register = self._scalars.pop(bits, None)
        if register is None:
            full = len(self._scalars) == _SCALARS
            register = self._scalars.pop(next(iter(self._scalars))) if full else len(self._scalars)
            self._settings += [vector.SETI(vd=register), vector.IMMEDIATE(value=bits)]
        self._scalars[bits] = register
        return register

    def _address(self, kind: str, detail: int | tuple[float, ...], corner: Corner) -> dict[str, int]:
        key: tuple[str, int, Walk] = ("constants", 0, ((CHUNKS, 0),))
        if isinstance(detail, tuple):
            offset = self.constants.setdefault(detail, len(self.constants))
        else:
            access = (self.kernel.loads if kind == "in" else self.kernel.stores)[detail]
            dims = tuple(dim for dim in zip(self.block, access.strides, strict=True) if dim[0] > 1)
            key = (kind, access.view, dims[::-1])
            offset = access.offset + sum(
                index * stride for index, stride in zip(corner, access.strides, strict=True)
            )
        return {"desc": self.descriptors.setdefault(key, len(self.descriptors)) % 8, "offset": offset}
