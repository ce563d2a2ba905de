"""One machine's state, and the Python side of driving the kernels over it."""

import ctypes
from collections.abc import Sequence

import numpy as np

from kohaku_ir.machine import WORD_BYTES, Machine
from kohaku_ir.machine.hardware import core_fence
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.integers import ceil_div
from kohaku_ir.targets.tpu.isa import node_byte, vector
from kohaku_ir.targets.tpu.sim import rounds, uncounted
from kohaku_ir.targets.tpu.sim import state as st
from kohaku_ir.targets.tpu.sim.dispatch import execute_steps
from kohaku_ir.targets.tpu.sim.errors import SimulationError
from kohaku_ir.targets.tpu.sim.jit import RefusedError
from kohaku_ir.targets.tpu.sim.report import Fault, Report
from kohaku_ir.targets.tpu.sim.timing.host import time_steps
from kohaku_ir.targets.tpu.sim.timing.recorder import Recorder

_COUNTED = ("host_waits", "instructions", "vector_instructions", "crossings")
_CORE_FAULTS = {
    1: "a type other than FP16 or FP32",
    2: "a vector operand in a later word of a chain",
    3: "a chain operand in a first word",
    4: "a reduction outside TREE mode",
    5: "a FILL or DRAIN of too many words",
    6: "a LOOP inside a loop",
    7: "a vector length outside 1 to 128",
    8: "a reduction at a length that is no multiple of 16",
    9: "an incoming burst was dropped",
}
_MOVER_FAULTS = {
    1: "too many indices",
    4: "no such mode",
    5: "no such pattern width",
    6: "a destination that is no multiple of 32",
    st.STALE_GATHER: "the gather takes the first word of rows 8, 16, ... from a stale index; "
    "gather at most 8 rows at a time, or skip one extra word in front of each row",
}


def _check(machine: Machine) -> None:
    for name, limit in st.LIMITS.items():
        if not 1 <= getattr(machine, name) <= limit:
            raise KohakuError(f"machine {machine.name!r}: {name} must be 1 to {limit} to be simulated")
    nodes = machine.clusters + machine.cores + machine.ports
    if not machine.ports or len({node_byte(node) for node in nodes}) != len(nodes):
        raise KohakuError(f"machine {machine.name!r} needs a port, and a place of its own for every unit")


class _Value(int):
    """An integer of a message, which may stand for a unit."""

    machine: Machine

    def __format__(self, spec: str) -> str:
        machine = self.machine
        if spec == "unit":
            name = rounds.unit_names(machine)[self]
            return "the mover" if name == "mover" else name
        if spec != "fence":
            return format(int(self), spec)
        if self >= len(machine.clusters + machine.cores):
            return "a poll, and if it is one burst of pattern words, with another command"
        words = machine.cluster_fence_words if self < len(machine.clusters) else core_fence(machine)
        return f"{words} more words through the same port, and await those"


class Engine:
    """`with_data=False` leaves out DRAM, arithmetic and strict mode."""

    def __init__(self, machine: Machine, *, strict: bool, with_data: bool) -> None:
        _check(machine)
        self.machine = machine
        self._indices = rounds.unit_indices(machine)
        words = ceil_div(machine.dram_bytes, WORD_BYTES)
        self.dram = st.lazy_zeros(np.uint8, WORD_BYTES * words if with_data else 1)
        self.last_writes, self._last_reads = (
            st.lazy_zeros(np.int64, words if strict else 1) for _ in range(2)
        )
        self._reads = st.lazy_zeros(st.READ_NODE, st.READS + 1 if strict else 1)
        self.units = st.lazy_zeros(st.UNIT, len(self._indices) + 1)
        states = st.lazy_zeros(st.STATE, 1)
        self.address = states.ctypes.data
        self.state = s = states[0]
        self._steps = s["steps"].view(np.int64).reshape(st.MAX_STEPS, -1)
        self._staging = s["staging"].reshape(-1).view(np.uint8).data
        for name in st.LIMITS:
            s[name] = getattr(machine, name)
        s["strict"], s["with_data"], s["n_units"] = strict, with_data, len(self.units)
        s["agent"] = node_byte(machine.agent)
        s["units"], s["dram"], s["reads"] = (a.ctypes.data for a in (self.units, self.dram, self._reads))
        s["last_writes"], s["last_reads"] = self.last_writes.ctypes.data, self._last_reads.ctypes.data
        self._reset_units()

    def _reset_units(self) -> None:
        machine, units = self.machine, self.units
        clusters, cores = slice(len(machine.clusters)), slice(len(machine.clusters), -1)
        nodes = [node_byte(node) for node in self._indices]
        self.state["unit_of"] = -1
        self.state["unit_of"][nodes] = range(len(nodes))
        units["index"], units["node"] = range(len(units)), [*nodes, -1]
        units["port"] = [*rounds.port_indices(machine), -1]
        units["kind"][cores], units["kind"][-1] = st.CORE, st.MOVER
        units["fence_words"][clusters] = machine.cluster_fence_words
        units["fence_words"][cores] = core_fence(machine)
        units["length"][cores], units["bounds"][cores] = 128, 1
        ones = slice(128 * (st.CONSTANTS + 1), 128 * (st.CONSTANTS + 3))
        units["lanes"][cores, ones] = np.repeat(np.array([1, -1], np.float32).view(np.int32), 128)

    def start(self, trace: bool, ranges: list[uncounted.Range]) -> None:
        self._ranges, self._run_edges = ranges, uncounted.edges(ranges)
        self._results: list[list[int]] = []
        self._counts: dict[str, list[int]] = {name: [] for name in _COUNTED}
        self._recorder = Recorder(self.machine, self.state, trace)
        self.run_steps([(rounds.START, 0, 0, 0, 0, 0)])

    def finish(self) -> Report:
        self.run_steps([(rounds.FINISH, 0, 0, 0, 0, 0)])
        s = self.state
        results = np.array(self._results, np.int64).reshape(-1, len(s["results"])).T
        return Report(
            machine=self.machine,
            **self._recorder.finish(),
            host_waits=int(s["host_waits"]),
            instructions=int(s["instructions"]),
            vector_instructions=int(s["vector_instructions"]),
            crossings=int(s["crossings"]),
            round_counts={
                name: tuple(np.diff([0, *counts[:-1], s[name]]).tolist()[: len(counts)])
                for name, counts in self._counts.items()
            },
            round_macs=tuple(results[st.MACS].tolist()),
            round_saturated=tuple(results[st.SATURATED].tolist()),
            round_flushed=tuple(results[st.FLUSHED].tolist()),
            round_nonzero=tuple(results[st.NONZERO].tolist()),
            round_peak=tuple(results[st.PEAK].astype(np.uint16).view(np.float16).tolist()),
            faults=tuple(fault for fault in self._notices() if fault.code != st.STALE_GATHER),
        )

    def _notices(self) -> list[Fault]:
        names = rounds.unit_names(self.machine)
        notices = []
        for number, unit, pc, code in self.state["notices"][: self.state["n_notices"]].tolist():
            reason = (_MOVER_FAULTS if names[unit] == "mover" else _CORE_FAULTS)[code]
            notices.append(Fault(number, names[unit], code, reason + (f", at word {pc}" if pc >= 0 else "")))
        return notices

    def warnings(self) -> list[str]:
        """The last run's first fault and first stale gather. Both have defined results."""
        notices = self._notices()
        faults = [str(n) for n in notices if n.code != st.STALE_GATHER]
        stale = [f"round {n.round}, mover: {n.reason}" for n in notices if n.code == st.STALE_GATHER]
        return faults[:1] + stale[:1]

    def contest(self, word: int) -> str:
        writer = rounds.unit_names(self.machine)[self.last_writes[word] & 255]
        return (
            f"race: {writer} and another unit wrote {word * WORD_BYTES:#x} in no fixed order; "
            "await and fence the first writer before kicking the second"
        )

    def run_round(self, number: int, round_: rounds.Round) -> None:
        try:
            flits, steps = rounds.parts(round_, self.machine)
            self._staging[: 32 * len(flits)] = rounds.flit_bytes(flits)
            parsed = rounds.parse_steps(steps, self.machine, self._indices)
            own = uncounted.parse_ranges(round_["uncounted"], self.machine) if "uncounted" in round_ else []
        except KohakuError as error:
            raise KohakuError(f"round {number}: {error}") from None
        edges = uncounted.edges(self._ranges + own) if own else self._run_edges
        self.state["round"], self.state["uncounted"] = number, edges.ctypes.data
        self.run_steps([(rounds.BEGIN, 0, 0, len(flits), 0, 0), *parsed, (rounds.END, 0, 0, 0, 0, 0)])
        self._results.append(self.state["results"].tolist())
        for name, counts in self._counts.items():
            counts.append(int(self.state[name]))
        self._recorder.end_round()

    def run_steps(self, steps: Sequence[rounds.Step]) -> None:
        for start in range(0, len(steps), st.MAX_STEPS):
            chunk = steps[start : start + st.MAX_STEPS]
            self._steps[: len(chunk)] = chunk
            self.state["n_steps"] = len(chunk)
            try:
                execute_steps(self.address)
                time_steps(self.address)
            except RefusedError:
                index = start + int(self.state["step"])
                raise self._error(index - 1, steps[index]) from None

    def _error(self, index: int, step: rounds.Step) -> SimulationError:
        s, machine = self.state, self.machine
        text, *numbers = s["problem"].tolist()
        values = [_Value(number) for number in numbers]
        for value in values:
            value.machine = machine
        problem = ctypes.string_at(text).decode().format(*values)
        number, unit, names = int(s["round"]), int(s["unit"]), rounds.unit_names(machine)
        if unit >= 0 and s["slot"] >= 0:
            number = int(s["flit_round"])
            instruction = rounds.flit_text(machine, unit, int.from_bytes(s["flit"].tobytes(), "little"))
            if s["pc"] >= 0:
                word = int(self.units[unit]["program"][s["pc"]]["bits"])
                instruction += f", at word {s['pc']}: {vector.disassemble(word)}"
            place = f"{names[unit]}, slot {s['slot']} ({instruction})"
        elif step[0] in (rounds.END, rounds.FINISH):
            return SimulationError(f"at the end of round {number}: {problem}", number)
        elif step[0] == rounds.BEGIN:
            return SimulationError(f"staging round {number}: {problem}", number)
        elif step[0] == rounds.POLL_KICK:
            return SimulationError(f"round {number}, step {index}: {problem}", number)
        else:
            instruction = rounds.step_text(machine, step)
            unit = step[1] if unit < 0 else unit
            place = f"{'mover, ' if names[unit] == 'mover' else ''}step {index} ({instruction})"
        return SimulationError(f"round {number}, {place}: {problem}", number, names[unit], instruction)
