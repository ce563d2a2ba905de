"""The cycle model against figures measured on the RTL apart from the golden cases, and on other machines."""

import itertools

import attrs
import pytest
from support.tpu_programs import command, copy, gemm, kick, program, round_of, run, wait, walk

from kohaku_ir.machine import Machine, resolve_machine
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.targets.tpu import SimulationError, Simulator
from kohaku_ir.targets.tpu.isa import core, mover
from kohaku_ir.targets.tpu.isa import vector as v
from kohaku_ir.targets.tpu.isa.cluster import DRAIN, FILL

C0 = (1, 1)
JOBS = {
    "fill": kick(C0, *[FILL(n=64, preq=1)] * 4),
    "drain": kick((2, 1), *[DRAIN(n=512, addr=1 << 20)] * 3),
    "core fill": kick((1, 0), *walk(0, 0, 256), *program(v.FILL(), v.BAR())),
    "core drain": kick((2, 0), *walk(0, 1 << 21, 256), *program(v.DRAIN())),
    "copy": copy(1 << 22, 1 << 23, 4096),
}


def estimate(*actions, machine="6+4", latency=None, **options):
    return Simulator(machine, latency).estimate([round_of(*actions)], **options)


@pytest.mark.parametrize(("n", "seen", "landed"), [(1, 63, 77), (1024, 3474, 4162), (4096, 15762, 16450)])
def test_a_drain_completes_before_it_lands(n, seen, landed):
    report = estimate(kick(C0, DRAIN(n=n)))
    assert (report.cycles, report.total_cycles) == (seen, landed)


@pytest.mark.parametrize(("groups", "plain", "fused"), [(16, 947, 677), (32, 5555, 4517), (64, 23987, 19877)])
@pytest.mark.parametrize("emit", [0, 1])
def test_fused_emit(groups, plain, fused, emit):
    report = estimate(kick(C0, gemm(groups, groups, 2, emit=emit), DRAIN(n=groups**2, fuse=emit)))
    assert report.cycles == pytest.approx(fused if emit else plain, abs=1)


@pytest.mark.parametrize(
    ("jobs", "cycles"),
    [
        ("fill", 6047),
        ("fill, drain", 6292),
        ("fill, core fill", 11358),
        ("fill, core drain", 6526),
        ("fill, copy", 9987),
        ("drain, core fill", 11586),
        ("drain, core drain", 12610),
        ("drain, copy", 9867),
        ("core fill, core drain", 11864),
        ("core fill, copy", 9481),
        ("core drain, copy", 10346),
        ("fill, drain, core fill, core drain", 23076),
    ],
)
def test_what_adds_and_what_overlaps_on_one_port(jobs, cycles):
    assert estimate(*map(JOBS.get, jobs.split(", "))).total_cycles == pytest.approx(cycles, rel=0.01)


@pytest.mark.parametrize(
    ("latency", "words", "reading", "writing"),
    [(2, 1, 19.2, 7.7), (2, 4, 5.7, 2.8), (2, 16, 2.3, 1.9), (30, 2, 24.2, 4.3), (30, 64, 2.0, 1.9)],
)
def test_scattered_copies(latency, words, reading, writing):
    scattered, flat = [(1024 // words, 64 * words), (words, 32)], [(1024, 32)]
    for source, destination, rate in ((scattered, flat, reading), (flat, scattered, writing)):
        report = estimate(command(mover.COPY, (1 << 24, destination), (0, source)), latency=latency)
        assert report.total_cycles / 1024 == pytest.approx(rate, rel=0.06)


def test_busy_cycles_name_the_limit_of_each_round():
    jobs = [JOBS["fill"], JOBS["drain"], kick((2, 3), gemm(64, 64, 2), gemm()), JOBS["copy"]]
    report = Simulator().estimate(map(round_of, jobs))
    limits = [max(report.round_busy, key=lambda name: report.round_busy[name][i]) for i in range(4)]
    assert limits == ["port (0,1) reader", "port (0,1) writer", "cluster (2,3)", "mover"]
    assert report.busy["port (0,1) reader"] == 4 * (64 * 23 + 6)
    assert report.busy["port (0,1) writer"] == 3 * 64 * 32
    assert report.round_macs == (0, 0, 512 * (2 * 64 * 64 + 1), 0)
    assert report.round_ends == tuple(sorted(report.round_ends))
    assert (report.round_ends[-1], report.host_waits, report.instructions) == (report.total_cycles, 4, 9)


def test_the_timeline():
    report = estimate(*JOBS.values(), kick((1, 2), gemm(8, 8)), trace=True)
    assert {span.kind for span in report.timeline} == {
        "FILL",
        "GEMM",
        "DRAIN",
        "RUN",
        "read",
        "write",
        "move",
        "kick",
    }
    busy = {name for name, n in report.busy.items() if n} - {"dram reader", "dram writer"}
    assert {span.resource for span in report.timeline} == busy | {"cluster (1,1)", "cluster (2,1)"}
    writer = [span for span in report.timeline if span.resource == "port (0,1) writer"]
    assert all(a.end <= b.start for a, b in itertools.pairwise(writer))
    assert estimate(*JOBS.values()).timeline == ()


def test_few_credits_make_the_agent_wait():
    flits = kick(C0, *[core.NOP] * 20)
    assert estimate([["seed", 1]], flits).total_cycles > 4 * estimate(flits).total_cycles


def test_each_host_wait_costs_what_the_machine_says():
    actions = kick(C0, FILL()), wait(C0), kick(C0, FILL()), wait(C0), copy(0, 64, 1)
    slow = attrs.evolve(resolve_machine("6+4"), host_wait_cycles=1000)
    assert estimate(*actions, machine=slow).total_cycles == estimate(*actions).total_cycles + 3000


def mesh(rows, columns):
    clusters = tuple((x, y) for y in range(1, rows + 1) for x in range(1, columns + 1))
    far = tuple(unit for unit in clusters if unit[0] > 1)
    return Machine("mesh", clusters, (), tuple((0, y) for y in range(1, rows + 1)), far)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 6), (4, 3), (5, 2)])
def test_other_meshes_share_each_port_among_its_row(rows, columns):
    machine = mesh(rows, columns)
    jobs = [
        kick(unit, FILL(n=200, preq=1), DRAIN(n=8, addr=(i + 1) << 20))
        for i, unit in enumerate(machine.clusters)
    ]
    _, report = run(*jobs, machine=machine)
    assert report.total_cycles == pytest.approx(columns * 200 * 23, rel=0.05)
    assert report == estimate(*jobs, machine=machine)


def test_capacities_come_from_the_machine():
    large = attrs.evolve(mesh(1, 1), bank_entries=512, fill_entries=512, acc_subtiles=8192)
    job = kick(C0, FILL(n=512), gemm(128, 64, 4), DRAIN(n=8192))
    assert run(job, machine=large)[1].macs == 512 * 8192 * 4
    with pytest.raises(SimulationError, match="accumulator has 512"):
        run(job, machine=attrs.evolve(large, acc_subtiles=512))
    with pytest.raises(KohakuError, match="l1_banks must be 1 to 2"):
        Simulator(attrs.evolve(large, l1_banks=3))
    with pytest.raises(KohakuError, match="place of its own"):
        Simulator(attrs.evolve(large, cores=(C0,)))


def test_an_estimate_refuses_a_loop_that_depends_on_data():
    with pytest.raises(SimulationError, match="S0 comes from the data"):
        estimate(kick((1, 0), *program(v.BCAST(), v.LOOP(vb=1), v.MOV())))
