"""Bugs reported against tt-metal, tt-mlir, tt-lang and KohakuTPU: each is refused, and runs once mended."""

import numpy as np
import pytest
from support.mutants import inputs_for, run_everywhere
from support.small_programs import apply, kernel, load, store, word

import kohaku_ir as kir
from kohaku_ir.dialects.choreo import Access, Kernel, Pattern, View
from kohaku_ir.formula import Formula, argument
from kohaku_ir.layouts import Flat

CASES = {}
SUM = Kernel(Formula.of(argument(0) + argument(1)), (), (Access(0, 0, ()),), (), accumulators=1)


def case(code, *phrases, words=4, expect=lambda x: x):
    """The function writes one section from `x` to `y`, with the bug if `broken`."""

    def register(write):
        def build(broken):
            program = kir.Choreography()
            x, y = (
                program.input("x", (words, 16), Flat()),
                program.tensor(expect(np.zeros((words, 16))).shape, Flat()),
            )
            with program.section() as section:
                write(section, x, y, broken)
            return program.finish({"y": y})

        CASES[write.__name__] = build, code, phrases, expect

    return register


def reader(section, x, buffer, rounds=4):
    with section.engine(buffer.site, "read") as e, e.loop(rounds) as i:
        load(e, x, i, buffer)


def writer(section, buffer, y, rounds=4):
    with section.engine(buffer.site, "write") as e, e.loop(rounds) as i:
        store(e, buffer, y, i)


def total(x):
    return x.sum(0, keepdims=True)


@case("exceeds-depth", "113", "64", words=113)
def reservation_larger_than_the_ring(section, x, y, broken):
    buffer = section.fifo("core0", 64 if broken else 113, 1)
    with section.engine("core0", "read") as e:
        e.reserve(buffer, 113)
        with e.loop(113) as i:
            e.read_tiles(x, word(i), buffer)
        e.read_barrier()
        e.push(buffer, 113)
    writer(section, buffer, y, 113)


@case("shared", "more than one consumer", "core0.compute", "core0.write", words=1, expect=lambda x: x / 2)
def two_consumers(section, x, y, broken):
    buffer, out = section.fifo("core0", 1, 1), section.fifo("core0", 1, 1)
    reader(section, x, buffer, 1)
    with section.engine("core0", "compute") as e:
        apply(e, [buffer], out)
    with section.engine("core0", "write") as e:
        if broken:
            e.wait(buffer)
    writer(section, out, y, 1)


@case("deadlock", "a later op of its own", expect=lambda x: x / 4)
def waiting_on_ones_own_later_push(section, x, y, broken):
    buffer, temporary, out = (section.fifo("core0", 1, 1) for _ in range(3))
    reader(section, x, buffer)
    with section.engine("core0", "compute") as e, e.loop(4):
        e.wait(buffer)
        e.reserve(temporary)
        e.compute(kernel(), [buffer], [temporary])
        e.pop(buffer)
        if broken:
            e.wait(temporary)
        e.push(temporary)
        apply(e, [temporary], out)
    writer(section, out, y)


@case("starvation", "core0.write, round 3", "'rows'", words=3)
def truncated_trip_count(section, x, y, broken):
    buffer = section.fifo("core0", 2, 1, name="rows")
    with section.engine("core0", "read") as e:
        with e.loop(3 // 2) as block, e.loop(2) as row:
            load(e, x, 2 * block + row, buffer)
        if not broken:
            load(e, x, 2, buffer)
    writer(section, buffer, y, 3)


@case("race", "may still be reading the slot", "core0.write, round 1", "core0.read, round 3", "flush")
def pop_before_the_write_has_left(section, x, y, broken):
    buffer = section.fifo("core0", 2, 1)
    reader(section, x, buffer)
    with section.engine("core0", "write") as e:
        with e.loop(4) as i:
            e.wait(buffer)
            e.write_tiles(buffer, y, word(i))
            if not broken:
                e.flush()
            e.pop(buffer)
        e.write_barrier()


@case("race", "may still be filling", "read_barrier")
def use_before_the_read_has_landed(section, x, y, broken):
    buffer = section.fifo("core0", 4, 1)
    with section.engine("core0", "read") as e:
        with e.loop(4) as i:
            e.reserve(buffer)
            e.read_tiles(x, word(i), buffer)
            if not broken:
                e.read_barrier()
            e.push(buffer)
        e.read_barrier()
    writer(section, buffer, y)


@case("in-flight", "round 4", "write_barrier")
def finishing_with_transfers_in_flight(section, x, y, broken):
    buffer = section.fifo("core0", 2, 1)
    reader(section, x, buffer)
    with section.engine("core0", "write") as e:
        with e.loop(4) as i:
            store(e, buffer, y, i, landed=False)
        e.write_barrier(keep=int(broken))


def multicast(section, x, y, *, flush=True, ready_count=1, handshake=True):
    source, target = section.fifo("core0", 1, 1), section.fifo("core1", 1, 1)
    group, ready, valid = (
        section.group("core0", [target]),
        section.semaphore("core0"),
        section.semaphore("core1"),
    )
    with section.engine("core0", "read") as e:
        with e.loop(4) as i:
            e.reserve(source)
            e.read_tiles(x, word(i), source)
            e.read_barrier()
            if handshake:
                e.sem_wait(ready, ready_count, exact=True)
                e.sem_set(ready, 0)
            e.mcast_send(source, group, hold_path=not flush)
            if flush:
                e.flush()
            e.mcast_set_valid(valid, group)
            e.push(source)
        e.flush()
    with section.engine("core0", "compute") as e, e.loop(4):
        e.wait(source)
        e.pop(source)
    with section.engine("core1", "read") as e, e.loop(4):
        e.reserve(target)
        e.sem_set(valid, 0)
        if handshake:
            e.sem_inc(ready, "core0")
        e.sem_wait(valid, 1, exact=True)
        e.push(target)
    writer(section, target, y)


@case("race", "choreo.mcast_send", "may still be reading the slot")
def multicast_source_reused(section, x, y, broken):
    multicast(section, x, y, flush=not broken)


@case("starvation", "8 posts in all, but 4", "== 2, and it is 1")
def wrong_receiver_count(section, x, y, broken):
    multicast(section, x, y, ready_count=1 + broken)


@case("schedule-dependent", "choreo.sem_inc")
def reset_that_eats_a_post(section, x, y, broken):
    buffer, posted = section.fifo("core0", 2, 1), section.semaphore("core0")
    with section.engine("host", "host") as e, e.loop(4):
        e.sem_inc(posted, "core0")
    with section.engine("core0", "read") as e, e.loop(4) as i:
        if broken:
            e.sem_wait(posted, 1, exact=True)
            e.sem_set(posted, 0)
        else:
            e.sem_wait(posted, i + 1)
        load(e, x, i, buffer)
    writer(section, buffer, y)


@case("schedule-dependent", "nothing orders")
def momentary_release(section, x, y, broken):
    """Two engines meet in every round. A third opens the way once both have arrived."""
    buffer, arrived, released = (
        section.fifo("core0", 2, 1),
        section.semaphore("core0"),
        section.semaphore("core0"),
    )
    with section.engine("core0", "compute") as e, e.loop(4) as i:
        e.sem_wait(arrived, 2 if broken else 2 * i + 2)
        e.sem_set(arrived, 0) if broken else e.sem_inc(released, "core0")
    for kind in ("read", "write"):
        with section.engine("core0", kind) as e, e.loop(4) as i:
            load(e, x, i, buffer) if kind == "read" else store(e, buffer, y, i)
            e.sem_inc(arrived, "core0")
            e.sem_wait(arrived, 0, exact=True) if broken else e.sem_wait(released, i + 1)


def summed(section, x, y, compute):
    buffer, out = section.fifo("cluster0", 2, 1), section.fifo("cluster0", 1, 1)
    reader(section, x, buffer)
    with section.engine("cluster0", "compute") as e:
        compute(e, buffer, section.fifo("cluster0", 1, 1, dtype="fp22"))
        e.reserve(out)
        e.pack_acc(out, 1)
        e.push(out)
        e.release_acc()
    writer(section, out, y, 1)


def add_page(e, buffer, **more):
    e.wait(buffer)
    e.compute(SUM, [buffer], **more)
    e.pop(buffer)


@case("accumulator-overflow", "8192", "4096", expect=total)
def accumulator_overflow(section, x, y, broken):
    def compute(e, buffer, partial):
        e.acquire_acc(8192 if broken else 4096)
        with e.loop(4):
            add_page(e, buffer)

    summed(section, x, y, compute)


@case("not-visible", "choreo.compute", expect=total)
def reload_without_a_hand_off(section, x, y, broken):
    def compute(e, buffer, partial):
        e.acquire_acc(1)
        add_page(e, buffer)
        with e.loop(3):
            e.reserve(partial)
            e.pack_acc(partial, 1)
            e.release_acc()
            e.acquire_acc(1)
            if broken:
                add_page(e, buffer, acc_reload=partial)
            e.push(partial)
            e.wait(partial)
            if not broken:
                add_page(e, buffer, acc_reload=partial)
            e.pop(partial)

    summed(section, x, y, compute)


@case("not-reserved", "choreo.pack_acc", expect=total)
def accumulating_packs_that_overlap(section, x, y, broken):
    def compute(e, buffer, partial):
        for block in range(3):
            e.acquire_acc(1)
            add_page(e, buffer)
            if not (broken and block):
                e.reserve(partial)
            e.pack_acc(partial, 1, accumulate=block > 0)
            e.release_acc()
            if not broken or block == 2:
                e.push(partial)
                e.wait(partial)
            if not broken and block < 2:
                e.pop(partial)
        e.acquire_acc(1)
        add_page(e, buffer, acc_reload=partial)
        e.pop(partial)

    summed(section, x, y, compute)


@case("out-of-page", "0 to 31", "has 16", words=32)
def filling_more_than_was_reserved(section, x, y, broken):
    buffer, out = section.fifo("core0", 1, 32), section.fifo("core0", 1, 16 if broken else 32)
    with section.engine("core0", "compute") as e:
        e.reserve(buffer)
        e.read_tiles(x, Pattern.run(0, 32), buffer)
        e.read_barrier()
        e.push(buffer)
        e.acquire_acc(32)
        e.wait(buffer)
        e.compute(Kernel(SUM.formula, (32,), (Access(0, 0, (1,)),), (), accumulators=1), [buffer])
        e.pop(buffer)
        e.reserve(out)
        e.pack_acc(out, 32)
        e.push(out)
        e.release_acc()
        e.wait(out)
        e.write_tiles(out, y, Pattern.run(0, 32))
        e.write_barrier()
        e.pop(out)


@case("race", "choreo.mcast_send", "reserve")
def multicast_without_a_ready_handshake(section, x, y, broken):
    multicast(section, x, y, handshake=not broken)


@case("exceeds-depth", "3 pages", "has 2", words=6, expect=lambda x: x[:4] / 2 + x[1:5] + x[2:])
def window_wider_than_the_ring(section, x, y, broken):
    buffer, out = section.fifo("core0", 2 if broken else 3, 1), section.fifo("core0", 1, 1)
    reader(section, x, buffer, 6)
    with section.engine("core0", "compute") as e:
        with e.loop(4):
            e.wait(buffer, 3)
            e.reserve(out)
            e.compute(kernel(3), [View(buffer, min(page, buffer.depth - 1)) for page in range(3)], [out])
            e.push(out)
            e.pop(buffer)
        e.wait(buffer, 2)
        e.pop(buffer, 2)
    writer(section, out, y)


@case("starvation", "core0.write", "round 3", "'pages'", words=3)
def two_pages_pushed_and_three_waited_for(section, x, y, broken):
    buffer = section.fifo("core0", 2, 1, name="pages")
    reader(section, x, buffer, 3 - broken)
    writer(section, buffer, y, 3)


@pytest.mark.parametrize("name", CASES)
def test_the_bug_is_refused_at_the_line_that_has_it(name):
    build, code, phrases, _ = CASES[name]
    with pytest.raises(kir.VerifyError) as refusal:
        kir.compile(build(True), "interp")
    assert refusal.value.diagnostics[0].code == code
    for phrase in phrases:
        assert phrase in str(refusal.value)
    for op in refusal.value.ops:
        assert op.location.partition(":")[0] in ("test_known_bugs.py", "small_programs.py")


@pytest.mark.parametrize("name", CASES)
def test_the_mended_twin_is_accepted_and_runs(name):
    build, _, _, expect = CASES[name]
    module = build(False)
    inputs = inputs_for(module)
    np.testing.assert_allclose(run_everywhere(module, inputs)["y"], expect(inputs["x"]), atol=5e-3)
    kir.certify(module).recheck(module)
    assert str(kir.parse(str(module))) == str(module)


@pytest.mark.parametrize(
    "name",
    [
        "pop_before_the_write_has_left",
        "use_before_the_read_has_landed",
        "multicast_without_a_ready_handshake",
    ],
)
def test_a_race_that_is_run_anyway_shows_under_some_schedule(name):
    module = CASES[name][0](True)
    with kir.without_proofs(), pytest.raises((AssertionError, kir.VerifyError)):
        run_everywhere(module, inputs_for(module))
