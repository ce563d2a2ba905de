"""Writes and reads the two files of a case."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from kohaku_ir.machine import Machine, resolve_machine
from kohaku_ir.machine.hardware import later_fields, stored_fields
from kohaku_ir.support.archives import json_and_npz, npz_bytes, read_npz
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.files import write_files
from kohaku_ir.targets.tpu.sim import rounds as parsing
from kohaku_ir.targets.tpu.sim.report import Report
from kohaku_ir.targets.tpu.sim.rounds import Round

VERSION = 2
"""Version 2 adds a machine's bursts and what it has in flight. A case that needs neither is of version 1.

Recorded cases carry no version, and count as 1.
"""
_RECORDED_LATENCY, _DDR_LATENCY = 2, 32
_STRUCTURE = ("version", "name", "machine", "mesh", "load", "rounds", "expect")

Regions = Mapping[int, Any] | Iterable[tuple[int, Any]]
"""Bytes, or arrays, by their address."""


@attrs.frozen(eq=False)
class Case:
    name: str
    machine: Machine
    memory: tuple[tuple[int, bytes], ...] = attrs.field(repr=False)
    """What to write before the run, as (address, bytes)."""
    rounds: tuple[Round, ...] = attrs.field(repr=False)
    expect: tuple[tuple[int, bytes], ...] = attrs.field(repr=False)
    """What DRAM holds after it."""
    notes: Mapping[str, Any] = attrs.field(repr=False)
    """The file's other keys, such as `about`, `tags` and `total_cycles`."""


def _check_region(machine: Machine, address: Any, size: int) -> int:
    if isinstance(address, bool) or not isinstance(address, int | np.integer):
        raise KohakuError(f"an address must be an integer, not {address!r:.40}")
    if not 0 <= address <= machine.dram_bytes - size:
        raise KohakuError(f"{size} bytes at {address:#x} are not within DRAM")
    return int(address)


def _plain_round(number: int, round_: Round, machine: Machine) -> dict[str, Any]:
    """The round checked, and spelt as the files spell it."""
    try:
        flits, steps = parsing.parts(round_, machine)
        parsing.parse_steps(steps, machine, parsing.unit_indices(machine))
        plain = []
        for kind, *values in steps:
            spelt: list[Any] = [parsing.number(value, 64) for value in values]
            if kind in ("wr", "poll"):
                # Not every reader of JSON keeps 64 bits of an integer.
                spelt[1:] = [f"{value:x}" for value in spelt[1:]]
            plain.append([kind, *spelt])
        return {"flits": [f"{parsing.number(flit, 256):064x}" for flit in flits], "steps": plain}
    except KohakuError as error:
        raise KohakuError(f"round {number}: {error}") from None


def _describe(machine: Machine) -> dict[str, Any]:
    """A name will do only for the two meshes that every reader knows."""
    plain = attrs.evolve(machine, dram_latency=_RECORDED_LATENCY, mover=True, host_wait_cycles=0)
    if machine.name in ("6+4", "2+2") and resolve_machine(machine.name) == plain:
        latency = {} if machine.dram_latency == _RECORDED_LATENCY else {"dram_latency": machine.dram_latency}
        return {"machine": machine.name} | ({"mesh": latency} if latency else {})
    fields = stored_fields(machine)
    return {"machine": fields.pop("name"), "mesh": fields}


def _cycles(report: Report) -> dict[str, Any]:
    return {"cycles": report.cycles, "round_cycles": report.round_cycles, "total_cycles": report.total_cycles}


def save_case(
    path: str | os.PathLike[str],
    machine: Machine | str,
    memory: Regions,
    rounds: Iterable[Round],
    expect: Regions,
    *,
    about: str = "",
    tags: Sequence[str] = (),
    reports: Iterable[Report] = (),
) -> None:
    """Write `path`, a `.json` file, and the `.npz` beside it: both or neither.

    The cycles of `reports` are recorded as the format has them: those at DRAM latency 2, and under
    `ddr` those at 32.
    """
    machine = resolve_machine(machine)
    json_path, npz_path = json_and_npz(path)
    arrays: dict[str, np.ndarray] = {}

    def listed(regions: Regions, prefix: str) -> Iterator[dict[str, Any]]:
        for index, (address, raw) in enumerate(regions.items() if isinstance(regions, Mapping) else regions):
            data = arrays[f"{prefix}{index}"] = parsing.as_bytes(raw)
            entry = {"addr": _check_region(machine, address, len(data)), "key": f"{prefix}{index}"}
            yield entry | ({"bytes": len(data)} if prefix == "out" else {})

    version = VERSION if later_fields(machine) else 1
    case = {"version": version, "name": json_path.stem, "about": about, **_describe(machine), "tags": [*tags]}
    case["load"] = list(listed(memory, "in"))
    case["rounds"] = [_plain_round(number, round_, machine) for number, round_ in enumerate(rounds)]
    case["expect"] = list(listed(expect, "out"))
    for report in reports:
        if report.machine.dram_latency == _RECORDED_LATENCY:
            case |= _cycles(report)
        elif report.machine.dram_latency == _DDR_LATENCY:
            case["ddr"] = _cycles(report)
    write_files({npz_path: npz_bytes(arrays), json_path: json.dumps(case).encode() + b"\n"})


def _machine(case: Mapping[str, Any]) -> Machine:
    mesh = case.get("mesh", {})
    if not isinstance(mesh, dict) or not isinstance(case["machine"], str):
        raise KohakuError('"machine" must be a name, and "mesh" a mapping')
    if set(mesh) <= {"dram_latency"}:
        return resolve_machine(case["machine"], mesh.get("dram_latency"))
    places = ("clusters", "cores", "ports", "far")
    try:
        fields: dict[str, Any] = {
            key: tuple((int(x), int(y)) for x, y in value) if key in places else int(value)
            for key, value in mesh.items()
        }
        return Machine(case["machine"], **fields)
    except (TypeError, ValueError, OverflowError):
        raise KohakuError('its "mesh" does not describe a machine') from None


def _regions(
    entries: Any, arrays: Mapping[str, np.ndarray], machine: Machine
) -> tuple[tuple[int, bytes], ...]:
    regions = []
    for entry in entries:
        if not isinstance(entry, dict) or not isinstance(entry.get("key"), str):
            raise KohakuError('each entry of "load" and "expect" must have an "addr" and a "key"')
        array = arrays.get(entry["key"])
        if array is None or array.dtype != np.uint8 or array.size != entry.get("bytes", array.size):
            raise KohakuError(f"its .npz has no uint8 array {entry['key']!r:.40} of the stated size")
        regions.append((_check_region(machine, entry.get("addr"), array.size), array.tobytes()))
    return tuple(regions)


def load_case(path: str | os.PathLike[str]) -> Case:
    """Read a case, given the path of either of its files."""
    json_path, npz_path = json_and_npz(path)
    try:
        case = json.loads(json_path.read_bytes())
    except OSError as error:
        raise KohakuError(f"cannot read {json_path}: {error.strerror or error}") from error
    except (ValueError, RecursionError) as error:
        raise KohakuError(f"{json_path} is damaged or is not JSON: {error}") from error
    if isinstance(case, dict) and case.get("version", 1) not in range(1, VERSION + 1):
        raise KohakuError(
            f"{json_path} has version {case['version']!r:.20}, not 1 to {VERSION}; upgrade kohaku_ir"
        )
    lists = ("load", "rounds", "expect")
    if (
        not isinstance(case, dict)
        or "machine" not in case
        or any(type(case.get(k)) is not list for k in lists)
    ):
        raise KohakuError(f'{json_path} is not a case: it needs "machine" and the lists {", ".join(lists)}')
    arrays = read_npz(npz_path)
    try:
        machine = _machine(case)
        if not isinstance(case.get("tags", []), list):
            raise KohakuError('"tags" must be a list')
        return Case(
            str(case.get("name", json_path.stem)),
            machine,
            _regions(case["load"], arrays, machine),
            tuple(_plain_round(number, round_, machine) for number, round_ in enumerate(case["rounds"])),
            _regions(case["expect"], arrays, machine),
            {key: value for key, value in case.items() if key not in _STRUCTURE},
        )
    except KohakuError as error:
        raise KohakuError(f"{json_path}: {error}") from None
