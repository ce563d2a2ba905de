"""Rounds as users give them, checked and turned into numbers, and back into text."""

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kohaku_ir.machine import Machine
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.targets.tpu.isa import agent, cluster, core, mover

Round = Mapping[str, Any]
"""`{"flits": [...], "steps": [...]}`. A flit is an integer or a string of hexadecimal digits.

An optional `"uncounted"` adds ranges, for this round, to those of `Simulator.run`.
"""

START, BEGIN, SEED, KICK, WRITE, AWAIT, POLL_COUNT, POLL_KICK, POLL_MOVER, END, FINISH = range(11)
"""Kinds of step. BEGIN and END enclose a round, and START and FINISH a run."""
Step = tuple[int, int, int, int, int, int]
"""The kind, unit, first slot or register, count, wanted value, and mask."""

_COUNT_SHIFT = agent.NODE_STATUS.fields["count"].low
_HEX = re.compile(r"(0[xX])?[0-9a-fA-F]+")
_FORMS = (
    '["seed", n], ["kick", x, y, base, n], ["await", x, y, count], ["barrier"], '
    '["wr", offset, value] or ["poll", offset, want, mask]'
)


def _shown(value: object) -> str:
    text = hex(value) if isinstance(value, int) and abs(value) >> 64 else repr(value)
    return text if len(text) <= 90 else text[:87] + "..."


def as_bytes(raw: Any) -> np.ndarray:
    """Bytes, or the bytes of an array in C order, as flat uint8."""
    try:
        if isinstance(raw, np.ndarray) and not raw.dtype.hasobject:
            return np.ascontiguousarray(raw).reshape(-1).view(np.uint8)
        return np.frombuffer(raw, np.uint8)
    except (TypeError, ValueError, BufferError):
        raise KohakuError(
            f"memory must be bytes or a numpy array of numbers, not {type(raw).__name__}"
        ) from None


def number(value: Any, bits: int) -> int:
    """An unsigned integer, given as such or in hexadecimal digits."""
    try:
        result = int(value, 16) if isinstance(value, str) and _HEX.fullmatch(value) else operator.index(value)
    except TypeError:
        result = -1
    if result >> bits:
        raise KohakuError(f"{_shown(value)} is not an unsigned {bits}-bit integer or its hexadecimal digits")
    return result


def parts(round_: Round, machine: Machine) -> tuple[Sequence[Any], Sequence[Any]]:
    """The flits and the steps."""
    if not isinstance(round_, Mapping) or "steps" not in round_:
        raise KohakuError(f'a round is a mapping with "flits" and "steps", not {_shown(round_)}')
    flits, steps = round_.get("flits", ()), round_["steps"]
    if not isinstance(flits, list | tuple) or not isinstance(steps, list | tuple):
        raise KohakuError('"flits" and "steps" must be lists')
    if len(flits) > machine.staging_slots:
        raise KohakuError(
            f"it has {len(flits)} flits, and the agent stages {machine.staging_slots}; split it"
        )
    return flits, steps


def flit_bytes(flits: Sequence[Any]) -> bytes:
    """32 bytes for each, least significant first."""
    try:
        return b"".join([flit.to_bytes(32, "little") for flit in flits])
    except (AttributeError, OverflowError):
        return b"".join([number(flit, 256).to_bytes(32, "little") for flit in flits])


def unit_indices(machine: Machine) -> dict[tuple[int, int], int]:
    return {node: index for index, node in enumerate(machine.clusters + machine.cores)}


def port_indices(machine: Machine) -> list[int]:
    return [machine.ports.index(machine.port_of(node)) for node in machine.clusters + machine.cores]


def unit_names(machine: Machine) -> tuple[str, ...]:
    clusters = [f"cluster ({x},{y})" for x, y in machine.clusters]
    return (*clusters, *(f"core ({x},{y})" for x, y in machine.cores), "mover")


def resource_names(machine: Machine) -> tuple[str, ...]:
    """All that can be busy, in the cycle model's order."""
    ports = [f"port ({x},{y})" for x, y in machine.ports]
    readers, writers = ([f"{port} {engine}" for port in ports] for engine in ("reader", "writer"))
    return (*unit_names(machine), *readers, "host", *writers, "dram reader", "dram writer")


def _signed(value: Any) -> int:
    unsigned = number(value, 64)
    return unsigned - (unsigned >> 63 << 64)


def _count(value: Any, bits: int = 16) -> int:
    if isinstance(value, str):
        raise KohakuError(f"{_shown(value)} must be an integer")
    return value if type(value) is int and not value >> bits else number(value, bits)


def _unit(x: Any, y: Any, units: Mapping[tuple[int, int], int]) -> int:
    index = units.get((_count(x), _count(y)))
    if index is None:
        raise KohakuError(f"the machine has no cluster or core at ({x},{y})")
    return index


def _parse_poll(offset: int, want: int, mask: int, units: Mapping[tuple[int, int], int]) -> Step:
    if offset == mover.STATUS.code:
        return (POLL_MOVER, 0, 0, 0, _signed(want), _signed(mask))
    if offset == agent.KICK_STATUS.code:
        if (want, mask) != (0, agent.KICK_STATUS(sending=1)):
            raise KohakuError("the kick register can be polled only for 0 under the mask 1")
        return (POLL_KICK, 0, 0, 0, 0, 0)
    node, within = divmod(offset - agent.NODE_STATUS.code, 8)
    if within or not 0 <= node < 256:
        raise KohakuError(
            f"only the kick register ({agent.KICK_STATUS.code:#x}), the mover's status "
            f"({mover.STATUS.code:#x}) and a unit's status ({agent.NODE_STATUS.code:#x} + 8 * node byte) "
            "can be polled"
        )
    if (want | mask) & ~agent.COUNT_MASK:
        raise KohakuError(f"of a unit's status only the count, mask {agent.COUNT_MASK:#x}, can be polled")
    return (POLL_COUNT, _unit(node & 15, node >> 4, units), 0, 0, want >> _COUNT_SHIFT, mask >> _COUNT_SHIFT)


def parse_step(step: Any, machine: Machine, units: Mapping[tuple[int, int], int]) -> Step:
    match step:
        case ["kick", x, y, base, count]:
            base, count = _count(base), _count(count)
            if base + count > machine.staging_slots:
                raise KohakuError(f"the kick reaches past the {machine.staging_slots} staging slots")
            return (KICK, _unit(x, y, units), base, count, 0, 0)
        case ["await", x, y, count]:
            return (AWAIT, _unit(x, y, units), 0, _count(count, 32), 0, 0)
        case ["wr", offset, value]:
            if not machine.mover:
                raise KohakuError("this machine has mover=False")
            if (offset := number(offset, 64)) not in mover.FORMATS:
                raise KohakuError(f"the mover has no register to write at offset {offset:#x}")
            return (WRITE, 0, offset, 0, _signed(value), 0)
        case ["seed", credits]:
            return (SEED, 0, 0, _count(credits), 0, 0)
        case ["poll", offset, want, mask]:
            return _parse_poll(number(offset, 64), number(want, 64), number(mask, 64), units)
        case ["barrier"]:
            return (KICK, 0, 0, 0, 0, 0)
    raise KohakuError(f"a step is one of {_FORMS}")


def parse_steps(steps: Sequence[Any], machine: Machine, units: Mapping[tuple[int, int], int]) -> list[Step]:
    parsed: list[Step] = []
    try:
        for step in steps:
            parsed.append(parse_step(step, machine, units))
    except KohakuError as error:
        raise KohakuError(f"step {len(parsed)}, {_shown(steps[len(parsed)])}: {error}") from None
    return parsed


def flit_text(machine: Machine, unit: int, flit: int) -> str:
    return (cluster if unit < len(machine.clusters) else core).disassemble(flit)


def step_text(machine: Machine, step: Step) -> str:
    kind, unit, first, count, want, mask = step
    name = unit_names(machine)[unit]
    if kind == KICK:
        return f"kick {name} with slots {first} to {first + count - 1}" if count else "barrier"
    if kind == WRITE:
        return f"write {mover.disassemble(first, want % 2**64)}"
    if kind == POLL_KICK:
        return "poll until the kick is sent"
    if kind == POLL_COUNT:
        whole = mask << _COUNT_SHIFT == agent.COUNT_MASK
        return f"poll count={want} of {name}" if whole else f"poll count&{mask:#x}={want:#x} of {name}"
    if kind == POLL_MOVER:
        wanted = mover.STATUS.decode(want % 2**64).values
        tested = [key for key, bits in mover.STATUS.decode(mask % 2**64).values.items() if bits]
        return " ".join(["poll", *(f"{key}={wanted[key]}" for key in tested)])
    return f"seed {count}" if kind == SEED else f"await {count} of {name}"
