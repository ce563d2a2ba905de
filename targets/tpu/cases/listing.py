"""A case as text."""

from collections.abc import Iterator, Sequence
from typing import Any

from kohaku_ir.machine import Machine
from kohaku_ir.targets.tpu.cases.files import Case
from kohaku_ir.targets.tpu.isa import core, vector
from kohaku_ir.targets.tpu.sim import rounds as parsing


def _kicked_lines(machine: Machine, unit: int, flits: Sequence[Any], slots: range) -> Iterator[str]:
    immediate_at = None
    for slot in slots:
        if slot >= len(flits):
            yield f"    {slot:3}  (not staged in this round)"
            continue
        flit = parsing.number(flits[slot], 256)
        text = parsing.flit_text(machine, unit, flit)
        # The word after a SETI is a number, not an instruction.
        if unit >= len(machine.clusters) and (load := core.decode(flit)).format is core.IMEM:
            if load["pc"] == immediate_at:
                text, immediate_at = f"IMEM [{load['pc']}] = {load['word']:#010x} (immediate)", None
            else:
                immediate_at = (
                    load["pc"] + 1 if vector.OPCODE.read(load["word"]) == vector.SETI.code else None
                )
        yield f"    {slot:3}  {text}"


def disassemble(case: Case) -> Iterator[str]:
    """The case as lines: its memory, then each step, with the flits under the kick that sends them."""
    machine, units = case.machine, parsing.unit_indices(case.machine)
    yield f"case {case.name!r} on machine {machine.name!r}"
    for verb, regions in (("load", case.memory), ("expect", case.expect)):
        for address, raw in regions:
            yield f"{verb} {len(raw)} bytes at {address:#x}"
    for number, round_ in enumerate(case.rounds):
        yield f"round {number}"
        flits, steps = parsing.parts(round_, machine)
        for step in parsing.parse_steps(steps, machine, units):
            yield f"  {parsing.step_text(machine, step)}"
            kind, unit, first, count, _, _ = step
            if kind == parsing.KICK:
                yield from _kicked_lines(machine, unit, flits, range(first, first + count))
