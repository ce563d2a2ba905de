"""Compiled programs keep to what was measured on the RTL, also where strict mode would allow more."""

import itertools
from collections import Counter, defaultdict

import numpy as np
import pytest
from support.lowered import model, residual_block

import kohaku_ir as kir
from kohaku_ir.machine import resolve_machine
from kohaku_ir.targets.tpu import Simulator, cases
from kohaku_ir.targets.tpu.codegen.actions import Tick
from kohaku_ir.targets.tpu.codegen.rounds import rounds_of
from kohaku_ir.targets.tpu.codegen.stream import Send
from kohaku_ir.targets.tpu.isa import cluster, core, mover, vector

MACHINE = resolve_machine("6+4")
MODELS = {
    "block": (residual_block, (1, 64, 28, 28)),
    "changing leaders": (lambda b, w, x: b.matmul(x, w(1024, 256)), (256, 1024)),
    "many tiles": (lambda b, w, x: b.matmul(x, w(384, 500)), (500, 384)),
    "ragged": (lambda b, w, x: b.softmax(b.matmul(x, w(50, 37))), (13, 50)),
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    found = {}
    for name, (build, shape) in MODELS.items():
        module, inputs = model(build, x=shape)
        path = tmp_path_factory.mktemp("case") / "case.json"
        kir.compile(module).export(path, inputs)
        found[name] = cases.load_case(path)
    return found


def kicks(steps):
    return [((step[1], step[2]), range(step[3], step[3] + step[4])) for step in steps if step[0] == "kick"]


def on_all(units, flits):
    steps = [["kick", *unit, 0, len(flits)] for unit in units] + [["await", *u, len(flits)] for u in units]
    return {"flits": flits, "steps": [["seed", 512], *steps]}


@pytest.mark.parametrize("name", MODELS)
def test_a_slot_ends_all_its_kicks_or_none(name, exported):
    for one in exported[name].rounds:
        runs = [slots for _, slots in kicks(one["steps"])]
        assert not {slots[-1] for slots in runs} & {slot for slots in runs for slot in slots[:-1]}


def test_reused_slots_keep_a_units_queue_within_what_the_rtl_has_held():
    flit = cluster.GEMM(gm=8, gn=8, nk=1)
    rounds = rounds_of([Send({(1, 1): [flit]}), Tick()] * 1000, MACHINE)
    queued = [sum(len(slots) for _, slots in kicks(one.steps)) for one in rounds]
    assert (max(queued), sum(queued)) == (500, 1000)


def test_every_command_of_the_mover_sets_both_sides(exported):
    sides, commands = set(), 0
    for step in (step for one in exported["block"].rounds for step in one["steps"] if step[0] == "wr"):
        if step[1] == mover.HEADER.code:
            sides.add(mover.decode(step[1], int(step[2], 16))["side"])
        elif step[1] == mover.CONTROL.code:
            assert sides == {mover.SOURCE, mover.DESTINATION}
            sides, commands = set(), commands + 1
    assert commands


@pytest.mark.parametrize("name", MODELS)
def test_no_byte_depends_on_what_reset_leaves_undefined(name, tmp_path):
    """Without polls a program needs no reset, so it can follow one that leaves junk in every unit."""
    build, shape = MODELS[name]
    module, inputs = model(build, x=shape)
    kir.compile(module, mover=False).export(tmp_path / "case.json", inputs)
    case, simulator, junk = cases.load_case(tmp_path / "case.json"), Simulator(MACHINE), 1 << 26
    simulator.write(junk, np.random.default_rng(0).normal(0, 9, 1 << 14).astype(np.float16))
    sweep = [
        cluster.FILL(addr=junk, n=128, sel=side, fbank=bank, eoff=first)
        for side, bank, first in itertools.product((0, 1), (0, 1), (0, 128))
    ]
    sweep += [cluster.GEMM(gm=64, gn=64, nk=1, anchor=cluster.TRUE_ANCHOR), cluster.DRAIN(addr=2 * junk)]
    words = [vector.FILL(first=0), vector.FILL(first=256), vector.BAR()]
    for number in range(16):
        words += [vector.LD(reg=number, type=vector.FP16, desc=1, offset=number)]
        words += [vector.SETI(vd=number), vector.IMMEDIATE(value=0x7FC003)]
    run = [core.set_base(0, junk), core.set_dimension(0, 0, 32, 256), core.set_dimension(1, 0, 1, 8)]
    run += [core.IMEM(pc=pc, word=word) for pc, word in enumerate([*words, vector.HALT()])]
    simulator.run([on_all(MACHINE.clusters, sweep), on_all(MACHINE.cores, [*run, core.RUN(pc=0)])])
    for address, raw in case.memory:
        simulator.write(address, raw)
    simulator.run(case.rounds)
    assert all(simulator.read(address, len(raw)) == raw for address, raw in case.expect)


def longest_backlog(rounds, latency):
    """The most entries that wait at a follower when it starts a FILL, by the cycle model."""
    simulator = Simulator(MACHINE, latency)
    spans = defaultdict(list)
    for span in simulator.estimate(rounds, trace=True).timeline:
        if span.kind == "FILL":
            spans[span.resource].append(span)
    arrivals, starts, taken = defaultdict(list), [], Counter()
    for one in rounds:
        for (x, y), slots in kicks(one["steps"]):
            flits = [cluster.decode(int(one["flits"][slot], 16)) for slot in slots]
            for fill in (f for f in flits if f.format is cluster.FILL and (x, y) in MACHINE.clusters):
                span, node = spans[f"cluster ({x},{y})"].pop(0), 16 * y + x
                peers = [fill["peers"] >> 8 * k & 255 for k in range(fill["npeer"])]
                if any(peer < node for peer in peers):
                    starts.append((node, span.start, taken[node]))
                    taken[node] += fill["n"]
                    continue
                cycles = simulator.machine.entry_read_cycles(bool(fill["preq"]))
                for peer in peers:
                    arrivals[peer] += [span.end - cycles * k for k in range(fill["n"])]
    times = {node: np.sort(some) for node, some in arrivals.items()}
    return max((np.searchsorted(times[node], start) - before for node, start, before in starts), default=0)


def test_a_follower_behind_long_sweeps_has_a_backlog():
    gemm = cluster.GEMM(gm=64, gn=64, nk=4)
    fills = [cluster.FILL(n=200, fbank=1, **cluster.shared_with([peer])) for peer in ((1, 1), (2, 1))]
    steps = [
        ["seed", 512],
        ["kick", 2, 1, 0, 3],
        ["kick", 1, 1, 3, 1],
        ["await", 1, 1, 1],
        ["await", 2, 1, 3],
    ]
    assert longest_backlog([{"flits": [f"{f:x}" for f in (gemm, gemm, *fills)], "steps": steps}], 2) == 200


@pytest.mark.parametrize("latency", [2, 32])
@pytest.mark.parametrize("name", MODELS)
def test_followers_keep_up_with_their_leaders(name, latency, exported):
    """Past 128 entries a follower blocks the mesh, which the cycle model does not imitate."""
    assert longest_backlog(exported[name].rounds, latency) <= 64
