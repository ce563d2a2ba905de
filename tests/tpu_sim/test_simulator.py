import signal
import subprocess
import sys

import numpy as np
import pytest
from support.tpu_programs import command, copy, gemm, kick, program, round_of, run, walk

from kohaku_ir.support.errors import KohakuError
from kohaku_ir.targets.tpu import Simulator
from kohaku_ir.targets.tpu.isa import core, mover
from kohaku_ir.targets.tpu.isa import vector as v
from kohaku_ir.targets.tpu.isa.cluster import DRAIN, FILL

C0, V0 = (1, 1), (1, 0)


def test_memory_is_zeros_and_keeps_any_bytes_at_any_address():
    simulator, top = Simulator(), 2**32
    simulator.write(top - 3, b"abc")
    simulator.write(5, np.arange(6, dtype=np.int16).reshape(2, 3).T)
    assert simulator.read(top - 4, 4) == b"\0abc"
    assert np.frombuffer(simulator.read(5, 12), np.int16).tolist() == [0, 3, 1, 4, 2, 5]
    assert Simulator().read(top - 4, 4) == bytes(4)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda s: s.write(2**32 - 1, b"ab"), "not within"),
        (lambda s: s.write(0, "text"), "bytes or a numpy array"),
        (lambda s: s.write(0, 5), "bytes or a numpy array"),
        (lambda s: s.read(-1, 1), "not within"),
        (lambda s: s.read(0.5, 1), "integers"),
        (lambda s: s.run(round_of()), "iterable of rounds"),
        (lambda s: s.run([], uncounted=3), "uncounted"),
        (lambda s: s.run([[]]), "round 0: a round is a mapping"),
        (lambda s: s.run([{"flits": [0] * 129, "steps": []}]), "129 flits"),
        (lambda s: s.run([{"flits": ["xyz"], "steps": []}]), "256-bit"),
        (lambda s: s.run([{"flits": [-1], "steps": []}]), "256-bit"),
        (lambda s: s.run([{"flits": [1 << 256], "steps": []}]), "256-bit"),
        (lambda s: s.run([round_of(), {"steps": [["jump"]]}]), "round 1: step 0"),
        (lambda s: s.run([{"steps": [["kick", 3, 3, 0, 1]]}]), r"no cluster or core at \(3,3\)"),
        (lambda s: s.run([{"steps": [["kick", 1, 1, 127, 2]]}]), "staging slots"),
        (lambda s: s.run([{"steps": [["await", 1, 1, -1]]}]), "unsigned"),
        (lambda s: s.run([{"steps": [["wr", 0x40, 0]]}]), "no register"),
        (lambda s: s.run([{"steps": [["poll", 0x60, 0, 1]]}]), "can be polled"),
        (lambda s: s.run([{"steps": [["poll", 0x58, 1, 1]]}]), "only for 0"),
        (lambda s: s.run([{"steps": [["poll", 0x1088, 1, 1]]}]), "only the count"),
        (lambda s: s.run([{"steps": [["poll", 0x1089, 0, 0x100]]}]), "node byte"),
        (lambda s: s.run([{"steps": [["poll", 0x1198, 0, 0x100]]}]), r"no cluster or core at \(3,3\)"),
        (lambda s: s.run([], uncounted=[(0, 1), 2]), "sequence of those"),
        (lambda s: s.run([], uncounted=[(2, 1)]), "not within"),
        (lambda s: s.run([{"steps": [], "uncounted": "ab"}]), "round 0: uncounted"),
        (lambda s: Simulator("6+5"), "did you mean"),
        (lambda s: Simulator(dram_latency=0), "dram_latency"),
    ],
)
def test_bad_input_is_refused(misuse, message):
    with pytest.raises(KohakuError, match=message):
        misuse(Simulator())


def test_rounds_are_taken_one_at_a_time_in_either_spelling():
    plain = round_of(kick(C0, FILL(fbank=1), gemm()), [["barrier"]])
    spelt = plain | {"flits": [f"{flit:064x}" for flit in plain["flits"]]}
    events = []

    def stream():
        for round_ in (plain, spelt):
            events.append("made")
            yield round_

    report = Simulator().run(stream(), progress=lambda *counts: events.append(counts))
    assert events == ["made", (1, 0), "made", (2, 0)]
    assert report == Simulator().run([plain, plain], progress=lambda *counts: events.append(counts))
    assert events[-1] == (2, 2)


def test_a_round_may_have_any_number_of_steps():
    steps = [["seed", 2000], *[["kick", *C0, 0, 1], ["await", *C0, 1]] * 1500]
    assert Simulator().run([{"flits": [core.NOP], "steps": steps}]).host_waits == 1500


def test_results_are_counted_by_round_outside_the_scratch():
    a, b = np.zeros((2, 4, 32), np.float16)
    a[:3, 0], b[:2, 0] = (63 * 32, 63 / 2**14, 63 / 32), (63, 63 / 2**14)
    product = kick(C0, FILL(), FILL(addr=256, sel=1), gemm(), DRAIN(addr=4096), DRAIN(addr=8192, n=192))
    # 63 * 2^-14 is loaded into all eight chunks, and squared twice.
    words = v.FILL(desc=1), v.BAR(), v.LD(type=v.FP16), v.MUL(), v.MUL(), v.ST(type=v.FP16)
    simulator = Simulator()
    simulator.write(0, np.stack([a, b]))
    rounds = [round_of(product), round_of(kick(V0, *walk(1, 64, 1), *program(*words)))]
    report = simulator.run(rounds, uncounted=(8192, 8192 + 192 * 32))
    assert (report.round_saturated, report.round_flushed, report.round_nonzero) == ((1, 0), (1, 8), (5, 0))
    assert report.round_peak == (65504.0, 0.0)
    assert simulator.run(rounds).saturated == 2


def test_uncounted_ranges_may_be_many_and_differ_by_round():
    product = kick(C0, FILL(n=8), FILL(sel=1), gemm(8), DRAIN(addr=4096, n=8))
    simulator = Simulator()
    simulator.write(0, np.ones(1024, np.float16))

    def words(first, stop):
        return 4096 + 32 * first, 4096 + 32 * stop

    plain = round_of(product)
    rounds = [
        plain,
        plain | {"uncounted": [words(6, 9), words(1, 3)]},
        plain | {"uncounted": words(7, 8)},
        plain,
    ]
    assert simulator.run(rounds, uncounted=[]).round_nonzero == (16 * 8, 16 * 4, 16 * 7, 16 * 8)
    report = simulator.run(rounds, uncounted=[words(4, 5), words(0, 2), words(3, 3)])
    assert report.round_nonzero == (16 * 5, 16 * 2, 16 * 4, 16 * 5)


def test_bursts_that_cross_4_kb_are_counted():
    _, report = run(
        kick(C0, FILL(addr=4096 - 64, n=17), FILL(addr=4096 - 128, preq=1), DRAIN(addr=4096 * 9 - 32, n=9))
    )
    assert report.crossings == 3
    emit = kick(C0, gemm(4, 2, 2, emit=1, addr=4096 - 32), DRAIN(fuse=1, n=8, addr=4096 - 32))
    assert run(emit)[1].crossings == 1


def test_the_mover_and_the_cores_make_no_burst_across_4_kb():
    walks = [*walk(0, 3 * 4096 - 64, 4), *walk(1, 4 * 4096 - 64, 4)]
    words = v.FILL(), v.BAR(), v.DRAIN(desc=1)
    assert run(copy(4096 - 64, 8192 - 32, 8), kick(V0, *walks, *program(*words)))[1].crossings == 0


ENDLESS = {
    "loop": [kick(V0, *program(*[v.SETI(), 2**24 - 1, v.LOOP(vb=15), *[v.EXP2()] * 15]))],
    "mover": [command(mover.FILL, (0, [(65535, 0)] * 3))],
    "sweeps": [kick(C0, *[gemm(255, 255, 255)] * 128)],
}


@pytest.mark.parametrize("name", ENDLESS)
def test_ctrl_c_stops_a_round_that_would_take_minutes(name):
    simulator = Simulator(strict=False)
    simulator.run([])
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            simulator.run([round_of(*ENDLESS[name])])
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    assert simulator._engine.state["instructions"] < 100
    assert simulator.run([round_of(kick(C0, DRAIN()))]).total_cycles == 77


def test_only_the_simulator_itself_loads_numba():
    code = "import sys, kohaku_ir.targets.tpu.cases; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
