"""Hand-written choreographies give on the simulator what they give on `interp`, or are clearly refused."""

import random

import double_buffered_matmul
import multicast_matmul
import numpy as np
import pytest
import variable_length
from support import campaign
from support.mutants import inputs_for
from support.small_programs import kernel, load, running_totals, store

import kohaku_ir as kir
from kohaku_ir.dialects.choreo import Access, Bound, Gemm, Kernel, Pattern, View
from kohaku_ir.dialects.choreo.builder import read
from kohaku_ir.formula import Formula, argument
from kohaku_ir.layouts import Flat

BOTH = "runs on interp and tpu"


@pytest.mark.parametrize("example", [double_buffered_matmul, multicast_matmul, variable_length])
def test_the_examples_run(example, capsys):
    example.main()
    assert "error 1." in capsys.readouterr().out
    assert campaign.judge(example.build()) == BOTH


def test_a_second_page_saves_cycles():
    single, double = (kir.compile(double_buffered_matmul.build(depth=d)).estimate() for d in (1, 2))
    assert double.total_cycles < 0.9 * single.total_cycles


def test_one_executable_serves_every_admitted_count_and_refuses_the_others():
    module = variable_length.build(256)
    tpu, interp, inputs = kir.compile(module), kir.compile(module, "interp"), inputs_for(module)
    cycles = []
    for length in range(32, 257, 32):
        result = tpu.run(inputs | {"length": length})
        np.testing.assert_allclose(result["c"], interp.run(inputs | {"length": length})["c"], rtol=2e-3)
        cycles.append(result.report.total_cycles)
    assert cycles == sorted(set(cycles))
    for length in (0, 257):
        with pytest.raises(kir.KohakuError, match="outside 1 to 256"):
            tpu.run(inputs | {"length": length}, progress=lambda *_: pytest.fail("it had started"))


def test_a_state_lasts_from_run_to_run():
    executable, x = kir.compile(running_totals()), np.full((1, 16), 2.0)
    totals = [executable.run({"x": x, "row": row})["totals"][:, 0].tolist() for row in (0, 0, 2)]
    assert totals == [[2.5, 1, 1], [3.25, 1, 1], [3.25, 1, 2.5]]


def one_section(write, words):
    program = kir.Choreography()
    x, y = program.input("x", (256, 16), Flat()), program.tensor((words, 16), Flat())
    with program.section() as section:
        write(section, x, y)
    return program.finish({"y": y})


def hold(e, x, buffer, base=0):
    e.add(*read(x, Pattern.run(base, buffer.page_tiles * buffer.tile_words(None)), buffer))
    e.push(buffer)
    e.wait(buffer)


def drain(e, buffer, y, *runs):
    e.push(buffer)
    e.wait(buffer)
    for base, words, offset in runs:
        e.write_tiles(buffer, y, Pattern.run(base, words), offset)
    e.write_barrier()
    e.pop(buffer)


def on_a_cluster(*sums):
    """Each sum is a list of (rows, columns) to multiply and of runs of words to write, under one acquire."""

    def write(section, x, y):
        a, b, out = (section.fifo("cluster0", 1, *page) for page in ((4, "a"), (4, "b"), (16, "virtual")))
        with section.engine("cluster0", "compute") as e:
            hold(e, x, a)
            hold(e, x, b, 64)
            for steps in sums:
                e.acquire_acc(16)
                for step in steps:
                    if isinstance(step, tuple):
                        e.compute(Gemm(*step), [a, b])
                    else:
                        e.reserve(out)
                        e.pack_acc(out, max(words + offset for _, words, offset in step))
                        drain(e, out, y, *step)
                e.release_acc()
            e.pop(a)
            e.pop(b)

    return write


def on_a_core(*kernels):
    """Each (accumulators, points) adds its input to them; the last of a run stores them too."""

    def write(section, x, y):
        page, out = section.fifo("core0", 1, 8), section.fifo("core0", 1, 8)
        with section.engine("core0", "compute") as e:
            hold(e, x, page)
            for run in kernels:
                e.acquire_acc(8)
                e.reserve(out)
                for number, (count, points) in enumerate(run, 1):
                    sums = [argument(0) + argument(1 + j) for j in range(count)]
                    stores = [Access(0, j * points, (1,)) for j in range(count)] * (number == len(run))
                    formula = Formula.of(*sums[: len(stores)], *sums)
                    body = Kernel(formula, (points,), (Access(0, 0, (1,)),), tuple(stores), count)
                    e.compute(body, [page], [out] * bool(stores))
                drain(e, out, y, (0, count * points, 0))
                e.release_acc()
            e.pop(page)

    return write


def by_the_mover(source, *targets):
    def write(section, x, y):
        page = section.fifo("mover", 1, source.words, "virtual")
        with section.engine("mover", "write") as e:
            e.add(*read(x, source, page))
            e.push(page)
            e.wait(page)
            for target in targets:
                e.write_tiles(page, y, target)
            e.write_barrier()
            e.pop(page)

    return write


def to_a_core(section, x, y):
    a, b, out = (section.fifo("cluster1", 1, *page) for page in ((4, "a"), (4, "b"), (4, "virtual")))
    inbox, halved = section.fifo("core2", 2, 4), section.fifo("core2", 1, 1)
    channel = section.channel("cluster1", [inbox])
    with section.engine("cluster1", "compute") as e:
        hold(e, x, a)
        hold(e, x, b, 64)
        with e.loop(3) as i:
            e.acquire_acc(4)
            e.compute(Gemm(2, 2), [View(a, 0, i), b])
            e.reserve(out)
            e.pack_acc(out, 4)
            e.add(*channel.send(out, discard=True))
            e.release_acc()
        e.pop(a)
        e.pop(b)
    with section.engine("core2", "read") as e, e.loop(3):
        e.add(*channel.receive(inbox))
    with section.engine("core2", "compute") as e, e.loop(3) as i:
        e.wait(inbox)
        with e.loop(4) as tile:
            e.reserve(halved)
            e.compute(kernel(), [View(inbox, 0, tile)], [halved])
            e.push(halved)
            store(e, halved, y, 4 * i + tile)
        e.pop(inbox)


def there_and_back(section, x, y):
    """A core writes words, and a cluster then multiplies them and overwrites them."""
    page, written = section.fifo("core0", 1, 1), section.semaphore("cluster3")
    with section.engine("core0", "read") as e:
        with e.loop(16) as i:
            load(e, x, 15 - i, page)
            store(e, page, y, i)
        e.sem_inc(written, "cluster3")
    a, b, out = (section.fifo("cluster3", 1, *page) for page in ((2, "a"), (2, "b"), (4, "virtual")))
    with section.engine("cluster3", "compute") as e:
        e.sem_wait(written, 1)
        hold(e, y, a)
        hold(e, y, b)
        e.acquire_acc(4)
        e.compute(Gemm(2, 2), [a, b])
        e.reserve(out)
        e.pack_acc(out, 4)
        drain(e, out, y, (2, 4, 0))
        e.release_acc()
        e.pop(a)
        e.pop(b)


PROGRAMS = {
    "a sum that goes on after it is drained": (on_a_cluster([(2, 2), [(0, 4, 0)], (2, 2), [(4, 4, 0)]]), 8),
    "one tile written twice": (on_a_cluster([(2, 2), (2, 2), [(0, 4, 0), (4, 4, 0)]]), 8),
    "part of a tile": (on_a_cluster([(2, 2), (2, 2), [(0, 3, 0)]]), 3),
    "a sum that shrinks": (on_a_cluster([(4, 4), (2, 2), [(0, 16, 0)]]), 16),
    "a sum that grows": (on_a_cluster([(4, 4), [(0, 16, 0)]], [(2, 2), (4, 4), [(0, 16, 0)]]), 16),
    "the end of a tile": (on_a_cluster([(2, 2), [(0, 2, 2)]]), 2),
    "staged sums": (on_a_core([(2, 2), (2, 2)], [(2, 2), (2, 2), (2, 2)]), 4),
    "staged sums over fewer points": (on_a_core([(1, 4), (1, 2), (1, 4)]), 4),
    "staged sums that grow": (on_a_core([(2, 1), (2, 1)], [(1, 1), (2, 1)]), 2),
    "staged sums over more points": (on_a_core([(1, 4), (1, 4)], [(1, 2), (1, 4)]), 4),
    "staged sums of another shape": (on_a_core([(2, 2), (1, 4)]), 4),
    "a transposing copy": (by_the_mover(Pattern(0, ((4, 1), (8, 4))), Pattern.run(0, 32)), 32),
    "a padded copy": (by_the_mover(Pattern(-2, ((12, 1),), (Bound(-2, (1,), 8),)), Pattern.run(0, 12)), 12),
    "a clipped copy": (by_the_mover(Pattern.run(0, 12), Pattern(-2, ((12, 1),), (Bound(-2, (1,), 8),))), 8),
    "a copy to two places": (by_the_mover(Pattern.run(3, 8), Pattern.run(0, 8), Pattern.run(8, 8)), 16),
    "a copy of less than was read": (by_the_mover(Pattern(0, ((4, 8), (2, 1))), Pattern.run(0, 5)), 5),
    "a backward copy": (by_the_mover(Pattern(7, ((8, -1),)), Pattern.run(0, 8)), 8),
    "from a cluster to a core": (to_a_core, 12),
    "through memory and back": (there_and_back, 16),
}
INEXPRESSIBLE = {
    "a sum that grows": "keep to the accumulator tiles of the first",
    "the end of a tile": "from the start",
    "staged sums that grow": "keep to the accumulator tiles of the first",
    "staged sums over more points": "keep to the accumulator tiles of the first",
    "staged sums of another shape": "keep to the accumulator tiles of the first",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_agrees_with_interp_or_is_refused_at_its_line(name):
    module = one_section(*PROGRAMS[name])
    if name in INEXPRESSIBLE:
        assert campaign.judge(module) == "runs on interp"
        with pytest.raises(kir.VerifyError, match=rf"(?s){INEXPRESSIBLE[name]}.*test_on_the_tpu.py:\d+"):
            kir.compile(module)
    else:
        assert campaign.judge(module) == BOTH


@pytest.mark.parametrize("name", campaign.MODELS)
def test_compiled_models_agree_on_interp_and_tpu(name):
    assert campaign.judge(campaign.compiled(name)) == BOTH


def test_mutants_are_refused_or_run_alike_everywhere():
    outcomes = [
        campaign.judge(campaign.mutant_of(seed)[1]) for seed in random.Random(0).sample(range(999), 80)
    ]
    assert outcomes.count("refused") > 40 and outcomes.count(BOTH) > 8


@pytest.mark.parametrize("target", ["tpu", "interp"])
def test_a_loop_that_is_proved_but_could_never_be_run_is_refused_at_once(target):
    program = kir.Choreography()
    with program.section() as section, section.engine("core0", "read") as e, e.loop(10**15):
        e.flush()
    with pytest.raises(kir.VerifyError, match="section_steps"):
        kir.compile(program.finish({}), target)
