"""The machines of a sweep: those given, and what becomes of each as its keys vary."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from kohaku_ir.machine import Machine, MachineLike, require_programmable, resolve_machine
from kohaku_ir.machine.keys import improvements, key_fault, key_values, varied
from kohaku_ir.support.errors import KohakuError

Changes = dict[str, Any]


class Variant(NamedTuple):
    base: Machine
    changes: Changes
    machine: Machine | str
    """Or why there can be no such machine."""


def axis(name: str, values: Any) -> list[Any]:
    listed = [*values] if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not listed:
        raise KohakuError(f"{name} is empty, so there is nothing to sweep")
    return listed


def variants_of(
    machines: Iterable[MachineLike] | MachineLike,
    dram_latencies: Iterable[int] | int | None,
    vary: Mapping[str, Any] | None,
    rank: bool,
) -> list[Variant]:
    """Every combination of the keys' values, or to rank them, the machine itself and each value alone."""
    latencies = axis("dram_latencies", dram_latencies)
    bases = [*dict.fromkeys(resolve_machine(m, n) for m in axis("machines", machines) for n in latencies)]
    for base in bases:
        require_programmable(base)
    for (name, _), count in Counter((each.name, each.dram_latency) for each in bases).items():
        if count > 1:
            raise KohakuError(f"{count} different machines are named {name!r}; give each a name of its own")
    if not isinstance(vary, Mapping | None):
        raise KohakuError(f"vary maps keys of a machine to their values, not {vary!r:.80}")
    axes = {key: _values(key, values) for key, values in (vary or {}).items()}
    if "dram_latency" in axes and dram_latencies is not None and not rank:
        raise KohakuError("the DRAM latency is given as an axis twice")
    grid = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    found = [_variant(base, each) for base in bases for each in (_single(base, axes) if rank else grid)]
    if all(isinstance(each.machine, str) for each in found):
        raise KohakuError(found[0].machine)
    return found


def _values(key: str, values: Any) -> list[Any]:
    listed = axis(f"{key!s:.40}", values)
    if key == "core_rows":
        is_one = not isinstance(listed[0], list | tuple)
        listed = [
            tuple(each) if isinstance(each, list) else each for each in ([listed] if is_one else listed)
        ]
    # numpy's integers and booleans become Python's.
    listed = [each.item() if getattr(each, "shape", None) == () else each for each in listed]
    for value in listed:
        if fault := key_fault(key, value):
            raise KohakuError(fault)
    return [*dict.fromkeys(listed)]


def _single(base: Machine, axes: Mapping[str, list[Any]]) -> list[Changes]:
    if not axes:
        return [{}, *({key: value} for key, value in improvements(base).items())]
    own = key_values(base)
    return [{}, *({key: value} for key, values in axes.items() for value in values if value != own[key])]


def _variant(base: Machine, changes: Changes) -> Variant:
    try:
        return Variant(base, changes, varied(base, changes))
    except KohakuError as error:
        return Variant(base, changes, str(error))
