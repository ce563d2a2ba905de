"""Ports and cores that the RTL does not have: longer bursts, and several reads or writes in flight."""

import attrs
import pytest
from support.tpu_programs import kick, program, round_of, run, wait, walk

from kohaku_ir.machine import resolve_machine
from kohaku_ir.machine.hardware import core_fence
from kohaku_ir.targets.tpu import SimulationError, Simulator
from kohaku_ir.targets.tpu.isa import vector as v
from kohaku_ir.targets.tpu.isa.cluster import DRAIN, FILL
from kohaku_ir.targets.tpu.sites import site_names

CLUSTER, CORE = (1, 1), (1, 0)
READER, WRITER = "port (0,1) reader", "port (0,1) writer"


def machine(**keys):
    return attrs.evolve(resolve_machine("6+4"), **keys)


def estimate(*actions, trace=False, **keys):
    return Simulator(machine(**keys)).estimate([round_of(*actions)], trace=trace)


def core_fill(words=256, stride=32, base=0):
    return kick(CORE, *walk(0, base, words, stride), *program(v.FILL(), v.BAR()))


def core_drain(words=256, base=1 << 21):
    return kick(CORE, *walk(0, base, words), *program(v.DRAIN()))


@pytest.mark.parametrize("count", [1, 2, 4])
def test_what_is_in_flight_shares_the_latency(count):
    jobs = {
        "reads_in_flight": [(kick(CLUSTER, FILL(n=255, preq=1)), 255 * 121), (core_fill(), 256 * 119)],
        "writes_in_flight": [(kick(CLUSTER, DRAIN(n=2048)), 256 * 130), (core_drain(), 256 * 123)],
    }
    for key, other in (jobs, reversed(jobs)):
        for job, alone in jobs[key]:
            report = estimate(job, dram_latency=100, **{key: count})
            assert report.total_cycles == pytest.approx(alone / count, rel=0.04)
            assert max(report.busy.values()) == pytest.approx(alone / count, rel=0.001)
            unhelped = estimate(job, dram_latency=100, **{other: count})
            assert unhelped.total_cycles == estimate(job, dram_latency=100).total_cycles


def test_memory_limits_ports_that_have_enough_in_flight():
    report = estimate(*(kick((1, row), FILL(n=255)) for row in (1, 2, 3)), reads_in_flight=8)
    assert max(report.busy, key=report.busy.get) == "dram reader"
    assert 3 * 255 * 8 == report.busy["dram reader"] <= report.total_cycles < 3 * 255 * 8 + 200


def test_a_cores_reads_still_stop_the_writes():
    jobs = core_fill(), kick(CLUSTER, DRAIN(n=2048, addr=1 << 20))
    keys = {"dram_latency": 100, "reads_in_flight": 4, "writes_in_flight": 4}
    apart = sum(estimate(job, **keys).busy[WRITER] for job in jobs)
    assert apart == estimate(*jobs, **keys).busy[WRITER] <= estimate(*jobs, **keys).total_cycles


@pytest.mark.parametrize(
    ("job", "resource", "cycles"),
    [
        (core_fill(), READER, 32 * (20 + 8)),
        (core_drain(), WRITER, 32 * (24 + 8)),
        (core_fill(stride=64), READER, 256 * 21),
        (core_fill(8, base=4096 - 3 * 32), READER, (20 + 3) + (20 + 5)),
    ],
)
def test_a_burst_is_consecutive_words_within_4_kb(job, resource, cycles):
    report = estimate(job, core_burst_words=8)
    assert report.busy[resource] == cycles < report.total_cycles < cycles + 300


@pytest.mark.parametrize(("burst", "fence"), [(1, 46), (2, 72), (8, 181)])
def test_a_cores_fence_grows_with_its_bursts(burst, fence):
    hardware = machine(core_burst_words=burst)
    assert core_fence(hardware) == fence

    def read_after(words):
        run(core_drain(1 + words), wait(CORE), core_fill(1, base=1 << 21), machine=hardware)

    read_after(fence)
    with pytest.raises(SimulationError, match=f"with {fence} more words"):
        read_after(fence - 1)


@pytest.mark.parametrize("in_flight", [1, 4, 16])
@pytest.mark.parametrize("burst", [1, 2, 8])
def test_no_more_than_a_fence_is_unwritten_at_a_completion(burst, in_flight):
    """The cycle model's queues know nothing of fences, so they check the count."""
    keys = {"core_burst_words": burst, "writes_in_flight": in_flight, "dram_latency": 2000}
    hardware = machine(**keys)
    jobs = [
        (core_drain(256), 256, burst, core_fence(hardware)),
        (kick(CLUSTER, DRAIN(n=512)), 512, 8, hardware.cluster_fence_words),
    ]
    for job, words, each, fence in jobs:
        written = estimate(job, **keys).cycles // (2022 + each) * in_flight * each
        assert fence / 2 < words - written <= fence


def test_every_resource_has_a_name_in_the_choreography():
    names = site_names(machine())
    assert [*names] == [*estimate(core_fill()).busy]
    assert [names[each] for each in ("core (1,4)", READER, "mover")] == ["core2", "port0 reader", "mover"]
