"""How fast the simulator runs, warm, in strict mode and on one thread: `python benchmarks/simulator.py`.

The programs are written here, so that the figures do not move with the compiler. Times are the best
of several runs in CPU time, each on a fresh simulator.
"""

import resource
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from kohaku_ir.machine import resolve_machine
from kohaku_ir.targets.tpu import Report, Simulator
from kohaku_ir.targets.tpu.isa import cluster, core, mover, vector

MACHINE = resolve_machine("6+4")
A, B, OUT = 0, 1 << 24, 1 << 26
SIZE = 1024
Rounds = list[dict[str, Any]]


def best(work: Callable[[], object], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def one_round(programs: dict[tuple[int, int], list[int]]) -> dict[str, Any]:
    flits: list[int] = []
    kicks = []
    for unit, program in programs.items():
        kicks.append(["kick", *unit, len(flits), len(program)])
        flits += program
    awaits = [["await", *unit, len(program)] for unit, program in programs.items()]
    return {"flits": flits, "steps": [["seed", 512], *kicks, *awaits]}


def dealt(units: tuple[tuple[int, int], ...], jobs: list[list[int]]) -> Rounds:
    """Deal the jobs out to the units, and cut them into rounds."""
    streams = [[flit for job in jobs[i :: len(units)] for flit in job] for i in range(len(units))]
    share = MACHINE.staging_slots // len(units)
    return [
        one_round({u: s[at : at + share] for u, s in zip(units, streams, strict=True) if s[at:]})
        for at in range(0, len(streams[0]), share)
    ]


def matmul(groups: int, depth: int) -> Rounds:
    """Tiles of `groups` by `groups` sub-tiles, `depth` K blocks to a GEMM, from FP16 operands."""
    tiles, chunks, entries = SIZE // 4 // groups, SIZE // 32 // depth, groups * depth
    jobs = []
    for tile in range(tiles * tiles):
        job = []
        for chunk in range(chunks):
            bank = chunk % 2
            for side, (base, strip) in enumerate(zip((A, B), divmod(tile, tiles), strict=True)):
                addr = base + 256 * entries * (strip * chunks + chunk)
                job.append(cluster.FILL(addr=addr, n=entries, sel=side, fbank=bank))
            shape = {"gm": groups, "gn": groups, "nk": depth}
            job.append(cluster.GEMM(**shape, acc=chunk > 0, anchor=40, abank=bank, bbank=bank))
        jobs.append([*job, cluster.DRAIN(addr=OUT + 32 * groups**2 * tile, n=groups**2)])
    return dealt(MACHINE.clusters, jobs)


def vector_pass(batches: int, through_memory: bool = True) -> Rounds:
    """A bias, a ReLU and a lane exchange's worth of SHUF and SEL on batches of 256 words."""
    body = []
    for offset in range(0, 256, 8):
        body += [
            vector.LD(reg=0, type=vector.FP16, desc=2, offset=offset),
            vector.SHUF(vd=1, va=0, vb=0),
            vector.SEL(vd=2, va=0, vb=1, vc=0),
            vector.SEL(vd=3, va=1, vb=2, vc=0),
            vector.SHUF(vd=1, va=3, vb=0),
            vector.ADD(vd=0, va=1, vc=2),
            vector.MAX(vd=0, va=0, sb=vector.FROM_K),
            vector.ST(reg=0, type=vector.FP16, desc=2, offset=offset),
        ]
    if through_memory:
        body = [vector.FILL(desc=0), vector.BAR(), *body, vector.DRAIN(desc=1)]
    words = [vector.SETI(vd=0), 4, *body, vector.HALT()]
    setup = [core.IMEM(pc=pc, word=word) for pc, word in enumerate(words)]
    setup += [core.set_dimension(desc, 0, *walk) for desc, walk in enumerate([(32, 256), (32, 256), (1, 8)])]
    jobs = [
        [core.set_base(0, A + 8192 * (batch % 256)), core.set_base(1, OUT + 8192 * batch), core.RUN()]
        for batch in range(batches)
    ]
    return dealt(MACHINE.cores, [setup] * len(MACHINE.cores) + jobs)


def scattering_copies(count: int) -> Rounds:
    """Each copy turns 65,536 words into runs of two."""
    sides = {mover.SOURCE: (A, [(32768, 64), (2, 32)]), mover.DESTINATION: (OUT, [(32768, 128), (2, 32)])}
    steps = []
    for side, (base, dims) in sides.items():
        steps.append(mover.write_step(mover.HEADER, side=side, base=base, dims=len(dims)))
        for dim, (words, stride) in enumerate(dims):
            steps.append(mover.write_step(mover.DIMENSION, side=side, dim=dim, count=words, stride=stride))
            steps.append(mover.write_step(mover.COMMIT))
    steps += [mover.write_step(mover.CONTROL, mode=mover.COPY, bursts=1, start=1), mover.poll_step()]
    return [{"flits": [], "steps": steps}] * count


def main() -> None:
    a, b = np.random.default_rng(0).standard_normal((2, SIZE, SIZE), np.float32)
    halves = a.astype(np.float16), b.astype(np.float16)

    def run(rounds: Rounds) -> Report:
        simulator = Simulator(MACHINE)
        simulator.write(A, halves[0])
        simulator.write(B, halves[1])
        return simulator.run(rounds)

    print(f"first use, compiling or loading the kernels: {best(lambda: run([]), 1):.1f} s")
    with threadpool_limits(1):
        baseline = best(lambda: a @ b)
    print(f"numpy float32 {SIZE}x{SIZE}x{SIZE}: {baseline * 1e3:.0f} ms")
    programs = {
        "matmul, 256x256 tiles": matmul(64, 2),
        "matmul, 32x32 tiles": matmul(8, 1),
        "vector pass within L1": vector_pass(16000, through_memory=False),
        "vector pass through memory": vector_pass(2000),
        "mover": scattering_copies(32),
    }
    for name, rounds in programs.items():
        report = run(rounds)
        seconds = best(lambda rounds=rounds: run(rounds))
        estimate = best(lambda rounds=rounds: Simulator(MACHINE).estimate(rounds))
        if report.macs:
            rate = f"{seconds / baseline:.1f} times numpy, {report.macs / seconds / 1e9:.1f} GMAC/s"
        elif report.vector_instructions:
            rate = f"{report.vector_instructions / seconds / 1e6:.1f} million instructions/s"
        else:
            rate = f"{report.rounds * 65536 / seconds / 1e6:.0f} million words/s"
        print(
            f"{name}: {seconds * 1e3:.0f} ms ({rate}), estimate {estimate * 1e3:.0f} ms; "
            f"{report.rounds} rounds, {report.instructions} flits, {report.total_cycles} cycles"
        )
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MB")


if __name__ == "__main__":
    main()
