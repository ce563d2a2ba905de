"""The keys that describe a machine, in its file or along an axis of a sweep."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import attrs

from kohaku_ir.machine.hardware import RANGES, Machine, mesh, range_fault
from kohaku_ir.support.errors import KohakuError, unknown
from kohaku_ir.support.integers import ceil_div

_COORDINATE = "an instruction gives a unit's x and y with 4 bits each"
_MOST_ROWS, _MOST_IN_A_ROW = 14, 15
_NUMBERS = {
    "rows": (1, _MOST_ROWS, _COORDINATE),
    "clusters": (1, _MOST_ROWS * _MOST_IN_A_ROW, _COORDINATE),
    "cores": (1, 2 * _MOST_IN_A_ROW, _COORDINATE),
    "core_ports": (1, _MOST_ROWS, _COORDINATE),
} | RANGES
_FIELDS = (*RANGES, "mover")
KEYS = (*_NUMBERS, "core_rows", "mover")
_DOUBLED = [key for key in _NUMBERS if key not in ("dram_latency", "host_wait_cycles", "dram_bytes")]


class KeyConflict(KohakuError):
    """The value of `key` does not go with the others."""

    key: str = ""


def key_fault(key: object, value: object) -> str | None:
    """What is wrong with a value, whatever the other keys are."""
    if key == "mover":
        return None if isinstance(value, bool) else f"mover must be true or false, not {value!r:.40}"
    if key == "core_rows":
        if not isinstance(value, list | tuple) or not 1 <= len(value) <= _NUMBERS["cores"][1]:
            return f"core_rows must list the row of each core, such as [1, 2, 2, 3], not {value!r:.40}"
        return next(
            filter(None, (range_fault("a core's row", row, *_NUMBERS["rows"]) for row in value)), None
        )
    if isinstance(key, str) and key in _NUMBERS:
        return range_fault(key, value, *_NUMBERS[key])
    return str(unknown("key", key, KEYS))


def described(name: str, keys: Mapping[str, Any]) -> Machine:
    """What the keys leave out is as on "6+4", but for rows, which hold two clusters."""
    clusters = keys.get("clusters") or 2 * keys.get("rows", 3)
    rows = keys.get("rows") or min(ceil_div(clusters, 2), _MOST_ROWS)
    if clusters < rows:
        message = f"clusters counts those of all rows, and each of the {rows} needs one to fence its writes"
        raise _conflict("clusters", message)
    if clusters > rows * _MOST_IN_A_ROW:
        raise _conflict("clusters", f"a row holds at most {_MOST_IN_A_ROW} clusters: {_COORDINATE}")
    cores = keys.get("cores") or len(keys.get("core_rows", ())) or 4
    machine = mesh(name, rows, clusters, cores, _core_rows(keys, rows, cores))
    if max(x for x, _ in machine.cores) > _MOST_IN_A_ROW:
        key = "core_rows" if "core_rows" in keys else "core_ports"
        raise _conflict(key, f"{key} puts more than {_MOST_IN_A_ROW} units in a row: {_COORDINATE}")
    return attrs.evolve(machine, **{key: keys[key] for key in _FIELDS if key in keys})


def _core_rows(keys: Mapping[str, Any], rows: int, cores: int) -> list[int]:
    """Empty if the keys do not say."""
    if "core_ports" in keys:
        ports = keys["core_ports"]
        if "core_rows" in keys:
            raise _conflict("core_ports", "give core_ports or core_rows, not both")
        if ports > min(rows, cores):
            raise _conflict(
                "core_ports", f"core_ports is {ports}, and there are {rows} rows and {cores} cores"
            )
        return [1 + core % ports * (rows - 1) // max(1, ports - 1) for core in range(cores)]
    listed = [*keys.get("core_rows", ())]
    if listed and (len(listed) != cores or max(listed) > rows):
        raise _conflict("core_rows", f"core_rows must give each of the {cores} cores a row from 1 to {rows}")
    return listed


def _conflict(key: str, message: str) -> KeyConflict:
    error = KeyConflict(message)
    error.key = key
    return error


def key_values(machine: Machine) -> dict[str, Any]:
    return {
        "rows": len(machine.ports),
        "clusters": len(machine.clusters),
        "cores": len(machine.cores),
        "core_ports": machine.core_ports,
        "core_rows": tuple(1 + machine.ports.index(machine.port_of(core)) for core in machine.cores),
    } | {key: getattr(machine, key) for key in _FIELDS}


def varied(machine: Machine, changes: Mapping[str, Any]) -> Machine:
    """The machine with other values for some keys. All other counts stay, so more rows are more ports."""
    own = key_values(machine)
    fields = {key: value for key, value in changes.items() if key in _FIELDS}
    if any(key not in fields and value != own[key] for key, value in changes.items()):
        keys = {key: own[key] for key in ("rows", "clusters", "cores")} | dict(changes)
        if "core_rows" in changes:
            keys["cores"] = changes.get("cores", len(changes["core_rows"]))
        elif "core_ports" not in changes:
            keys |= _attachment(own, keys["rows"], keys["cores"])
        placed = described(machine.name, keys)
        fields |= {name: getattr(placed, name) for name in ("clusters", "cores", "ports", "far")}
    return attrs.evolve(machine, **fields)


def _attachment(own: Mapping[str, Any], rows: int, cores: int) -> dict[str, Any]:
    """The key that attaches the cores of another mesh most like these."""
    usual = key_values(mesh("", own["rows"], own["clusters"], own["cores"]))
    if Counter(own["core_rows"]) == Counter(usual["core_rows"]):
        return {}
    if (rows, cores) == (own["rows"], own["cores"]):
        return {"core_rows": own["core_rows"]}
    return {"core_ports": min(own["core_ports"], rows, cores)}


def improvements(machine: Machine) -> dict[str, Any]:
    """For each key that can be better: twice as much, half the delay, or as near to that as is possible."""
    own = key_values(machine)
    most = {key: bounds[1] for key, bounds in _NUMBERS.items()} | {
        "rows": min(_MOST_ROWS, own["clusters"]),
        "clusters": own["rows"] * _MOST_IN_A_ROW,
        "core_ports": min(own["rows"], own["cores"]),
    }
    better = {key: min(2 * own[key], most[key]) for key in _DOUBLED if own[key] < most[key]}
    better |= {"dram_latency": max(1, own["dram_latency"] // 2), "mover": True}
    better |= {"host_wait_cycles": own["host_wait_cycles"] // 2}
    return {key: value for key, value in better.items() if value != own[key]}
