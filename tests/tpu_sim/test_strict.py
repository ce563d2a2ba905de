"""Each hazard is a function of `safe`. The unsafe form must be refused, and its safe twin must run."""

import re

import numpy as np
import pytest
from support.tpu_programs import AGENT, command, copy, gemm, kick, program, round_of, run, wait, walk

from kohaku_ir.support.errors import KohakuWarning
from kohaku_ir.targets.tpu import SimulationError, Simulator
from kohaku_ir.targets.tpu.isa import cluster, core, mover, node_byte
from kohaku_ir.targets.tpu.isa import vector as v
from kohaku_ir.targets.tpu.isa.cluster import DRAIN, FILL, sent_to, shared_with

# Two clusters and two cores on the first port, and a cluster on the second.
C0, C1, V0, V1, C2 = (1, 1), (2, 1), (1, 0), (2, 0), (1, 2)
ONES, X, SCRATCH = 0x10000, 0x100000, 0x200000
MEMORY = {ONES: np.ones(8192, np.float16)}
HAZARDS = []


def hazard(*fragments):
    def register(function):
        HAZARDS.append(pytest.param(function, fragments, id=function.__name__))
        return function

    return register


def only_if(condition, *items):
    return items if condition else ()


def to_core(unit, first, n, ack=AGENT):
    return DRAIN(addr=32 * first, n=n, **sent_to(unit, cluster.TO_CORE_L1, ack))


def shared(*peers, **fields):
    return FILL(**{"n": 4, **fields}, **shared_with(peers))


LOAD = v.LD(type=v.FP16, desc=7)


@hazard("round 0, cluster (1,1), slot 1 (FILL n=2 eoff=1)", "sweeping")
def fill_into_a_running_sweep(safe):
    return [kick(C0, gemm(gm=2), FILL(n=2, eoff=2 if safe else 1))]


@hazard("sweeping")
def an_await_does_not_end_a_sweep(safe):
    return [kick(C0, gemm(), *only_if(safe, gemm(abank=1))), wait(C0), kick(C0, FILL())]


@hazard("sweeping")
def a_closing_drain_ends_only_its_own_sweep(safe):
    return [kick(C0, gemm(nk=2, emit=1), *only_if(not safe, gemm()), DRAIN(fuse=1), FILL(addr=X))]


@hazard("hang", "255 entries")
def long_fill(safe):
    return [kick(C0, FILL(n=255 if safe else 256))]


@hazard("wrap", "eoff + n")
def fill_past_the_bank(safe):
    return [kick(C0, FILL(n=10, eoff=246 if safe else 247))]


@hazard("wrap", "entry 256")
def operand_past_the_bank(safe):
    return [kick(C0, gemm(gn=5, nk=2, boff=246 if safe else 247))]


@hazard("wrap", "4160 sub-tiles")
def tile_past_the_accumulator(safe):
    return [kick(C0, gemm(64 if safe else 65, 64))]


@hazard("wrap", "4097 sub-tiles")
def drain_past_the_accumulator(safe):
    return [kick(C0, DRAIN(n=4096 if safe else 4097))]


@hazard("wrap", "exponent")
def exponent_wrap(safe):
    return [kick(C0, FILL(addr=ONES), FILL(addr=ONES, sel=1), gemm(anchor=60 if safe else 120))]


@hazard("multiple of 32")
def unaligned_fill(safe):
    return [kick(C0, FILL(addr=32 if safe else 16))]


@hazard("multiple of 32")
def unaligned_drain(safe):
    return [kick(C0, DRAIN(addr=32 if safe else 33))]


@hazard("outside", "DRAM")
def past_the_end_of_dram(safe):
    return [kick(C0, DRAIN(addr=2**32 - 64, n=2 if safe else 3))]


@hazard("hang", "nothing is emitted")
def emit_of_a_first_block(safe):
    return [kick(C0, gemm(emit=1, acc=safe), DRAIN(fuse=1))]


@hazard("destination differs")
def closing_with_another_address(safe):
    return [kick(C0, gemm(nk=2, emit=1, addr=X), DRAIN(fuse=1, addr=X if safe else 0))]


@hazard("last emitting GEMM")
def second_emit_before_closing(safe):
    emit, close = gemm(nk=2, emit=1), DRAIN(fuse=1)
    return [kick(C0, emit, *only_if(safe, close), emit, close)]


@hazard("hang", "plain DRAIN")
def plain_drain_before_closing(safe):
    drains = [DRAIN(fuse=1), DRAIN(addr=X)]
    return [kick(C0, gemm(nk=2, emit=1), *(drains if safe else drains[::-1]))]


@hazard("hang", "waits for 5")
def closing_too_many(safe):
    return [kick(C0, gemm(2, 2, 2, emit=1), DRAIN(fuse=1, n=4 if safe else 5))]


@hazard("only 3 of the 4")
def closing_too_few(safe):
    return [kick(C0, gemm(2, 2, 2, emit=1), DRAIN(fuse=1, n=4 if safe else 3))]


@hazard("never closed", "cluster (1,1)")
def emit_never_closed(safe):
    return [kick(C0, gemm(nk=2, emit=1), *only_if(safe, DRAIN(fuse=1)))]


@hazard("stale read", "192 more words")
def cluster_reads_its_own_drain(safe):
    return [kick(C0, DRAIN(addr=X, n=8), DRAIN(addr=SCRATCH, n=192 if safe else 191), FILL(addr=X))]


@hazard("stale read", "cluster (1,2), slot 2", "write by cluster (1,1)")
def fence_not_awaited(safe):
    fenced = kick(C0, DRAIN(addr=X, n=8), DRAIN(addr=SCRATCH, n=192))
    return [fenced, *only_if(safe, wait(C0)), kick(C2, FILL(addr=X))]


@hazard("stale read", "0x100100")
def real_output_fences_all_but_its_end(safe):
    return [kick(C0, DRAIN(addr=X, n=200)), wait(C0), kick(C2, FILL(addr=X, n=1 if safe else 2))]


@hazard("stale read")
def an_emit_fences_only_once_closed(safe):
    emit, close = gemm(16, 12, 2, emit=1, addr=SCRATCH), DRAIN(fuse=1, addr=SCRATCH, n=192)
    rest = [close, FILL(addr=X, fbank=1)]
    return [kick(C0, DRAIN(addr=X), emit, *(rest if safe else rest[::-1]))]


@hazard("stale read")
def fence_through_another_port(safe):
    fencer = C1 if safe else C2
    fence = kick(fencer, DRAIN(addr=SCRATCH, n=192))
    return [kick(C0, DRAIN(addr=X)), wait(C0), fence, wait(fencer), kick(C0, FILL(addr=X))]


@hazard("stale read")
def fence_kicked_before_the_writer_is_awaited(safe):
    steps = [wait(C0), kick(V0, *walk(0, SCRATCH, 46, 0), *program(v.DRAIN()))]
    return [kick(C0, DRAIN(addr=X)), *(steps if safe else steps[::-1]), wait(V0), kick(C2, FILL(addr=X))]


@hazard("stale read", "core (1,0)", "at word 2: FILL", "46 more words")
def core_reads_its_own_drain(safe):
    walks = [*walk(0, X, 4), *walk(1, SCRATCH, 46 if safe else 45, 0)]
    return [kick(V0, *walks, *program(v.DRAIN(), v.DRAIN(desc=1), v.FILL()))]


@hazard("stale read", "mover")
def mover_reads_a_drain(safe):
    return [kick(C0, DRAIN(addr=X, n=193 if safe else 192)), wait(C0), copy(X, 0, 1)]


@hazard("stale read")
def burst_counter_as_a_fence(safe):
    poll = [["poll", mover.STATUS.code, mover.STATUS(bursts=2), mover.STATUS(bursts=0xFFFF)]]
    return [kick(C0, DRAIN(addr=X, n=16)), wait(C0), *only_if(safe, poll), kick(C2, FILL(addr=X))]


@hazard("race", "cluster (1,1) may still be reading")
def overwrite_while_one_of_three_reads(safe):
    readers = [kick(unit, FILL(addr=X)) for unit in (C1, C0, C2)]
    return [*readers, wait(C2), *only_if(safe, wait(C0)), wait(C1), kick(C1, DRAIN(addr=X + 64))]


@hazard("race", "the mover may still be reading")
def overwrite_while_the_mover_reads(safe):
    return [copy(X, 0, 4, poll=safe), kick(C0, DRAIN(addr=X))]


@hazard("race", "no fixed order")
def two_writers(safe):
    ones = kick(C0, FILL(addr=ONES), FILL(addr=ONES, sel=1), gemm(), DRAIN(addr=X, n=200))
    return [ones, *only_if(safe, wait(C0)), kick(C2, DRAIN(addr=X, n=200)), wait(C0), wait(C2), copy(X, 0, 1)]


@hazard("hang", "kick followers before leaders")
def leader_kicked_first(safe):
    n = 128 if safe else 129
    return [kick(C0, shared(C1, n=n)), kick(C1, shared(C0, n=n))]


@hazard("hang", "cluster (2,1), slot 0", "shared FILL")
def follower_without_a_leader(safe):
    return [kick(C1, shared(C0)), *only_if(safe, kick(C0, shared(C1)))]


@hazard("no FILL of cluster (2,1) takes")
def leader_without_a_follower(safe):
    return [*only_if(safe, kick(C1, shared(C0))), kick(C0, shared(C1))]


@hazard("race", "fetching for itself")
def private_fill_before_a_shared_one(safe):
    follower = [kick(C1, FILL(sel=1)), *only_if(safe, wait(C1)), kick(C1, shared(C0))]
    return [*follower, kick(C0, shared(C1))]


@hazard("race", "fetches for itself")
def private_fill_with_shared_entries_queued(safe):
    flits = [shared(C0), FILL(sel=1)]
    return [kick(C0, shared(C1)), kick(C1, *(flits if safe else flits[::-1]))]


@hazard("race", "change of leader")
def two_leaders(safe):
    first = [kick(C2, shared(C0)), kick(C0, shared(C2)), *only_if(safe, wait(C2))]
    return [*first, kick(C2, shared(C1)), kick(C1, shared(C2))]


@hazard("eoff differs")
def shared_fills_that_differ(safe):
    return [kick(C1, shared(C0, fbank=1, eoff=0 if safe else 1)), kick(C0, shared(C1))]


@hazard("race", "may still be writing L1 word 0")
def run_before_the_acknowledgements(safe):
    steps = [wait(V0, acks=1), kick(V0, *program(LOAD))]
    return [kick(C0, to_core(V0, 0, 8)), wait(C0), *(steps if safe else steps[::-1])]


@hazard("race", "L1 word 0 of core (1,0)")
def send_into_words_in_use(safe):
    return [kick(V0, *program(LOAD)), kick(C0, to_core(V0, 1 if safe else 0, 8)), wait(V0, acks=1)]


@hazard("race", "one sender at a time")
def two_senders(safe):
    steps = [wait(V0, acks=1), kick(C1, to_core(V0, 8, 8))]
    return [kick(C0, to_core(V0, 0, 8)), wait(C0), *(steps if safe else steps[::-1]), wait(V0, acks=1)]


@hazard("drops bursts")
def send_past_the_end_of_l1(safe):
    return [kick(C0, to_core(V0, 504 if safe else 505, 8, ack=None))]


@hazard("not to the agent")
def acknowledgement_elsewhere(safe):
    return [kick(C0, to_core(V0, 0, 8, ack=AGENT if safe else C0)), wait(V0, acks=1)]


def add_to(unit, addr=0):
    return DRAIN(addr=addr, n=4, **sent_to(unit, cluster.TO_ACCUMULATOR, AGENT))


@hazard("race", "using its accumulator")
def add_into_a_busy_accumulator(safe):
    return [kick(C1, gemm()), *only_if(safe, wait(C1)), kick(C0, add_to(C1)), wait(C1, acks=1)]


@hazard("race", "still be adding")
def drain_before_the_add_arrives(safe):
    steps = [wait(C1, acks=1), kick(C1, DRAIN())]
    return [kick(C0, add_to(C1)), *(steps if safe else steps[::-1])]


@hazard("multiple of 64")
def add_at_half_a_sub_tile(safe):
    return [kick(C0, add_to(C1, 64 if safe else 32)), wait(C1, acks=1)]


def send(buffer, first=0, words=4):
    """Core V0 sends to cluster C2."""
    drain = v.DRAIN(to_unit=1, ack=1, x=C2[0], y=C2[1], buffer=buffer)
    return kick(V0, *walk(0, node_byte(AGENT) << 16 | first, words), *program(drain))


@hazard("race", "a FILL of cluster (1,2) may still be running")
def entries_from_a_core_during_a_fill(safe):
    return [kick(C2, FILL(sel=1)), *only_if(safe, wait(C2)), send(cluster.SIDE_A), wait(C2, acks=1)]


@hazard("race", "core (1,0) may still be sending entries to this cluster")
def fill_during_entries_from_a_core(safe):
    steps = [wait(C2, acks=1), kick(C2, FILL(sel=1))]
    return [send(cluster.SIDE_A), wait(V0), *(steps if safe else steps[::-1])]


@hazard("race", "entries to its follower")
def shared_fill_during_entries_from_a_core(safe):
    steps = [wait(C2, acks=1), kick(C0, shared(C2))]
    return [send(cluster.SIDE_A), *(steps if safe else steps[::-1]), kick(C2, shared(C0))]


@hazard("race", "a bank that it reads")
def sweep_during_entries_from_a_core(safe):
    return [send(cluster.SIDE_B), kick(C2, gemm(bbank=safe)), wait(C2, acks=1)]


@hazard("race", "may still be sweeping")
def entries_from_a_core_into_a_running_sweep(safe):
    return [kick(C2, gemm(2)), wait(C2), send(cluster.SIDE_A, 8 if safe else 4), wait(C2, acks=1)]


@hazard("race", "may still be sweeping")
def entries_from_a_core_into_an_earlier_sweep(safe):
    sweeps = kick(C2, gemm(), gemm(abank=1))
    return [sweeps, *only_if(safe, wait(C2)), send(cluster.SIDE_A), wait(C2, acks=1)]


@hazard("race", "using its accumulator")
def core_adds_into_a_busy_accumulator(safe):
    return [kick(C2, gemm()), *only_if(safe, wait(C2)), send(cluster.TO_ACCUMULATOR), wait(C2, acks=1)]


@hazard("race", "core (1,0) may still be adding")
def drain_before_the_add_of_a_core_arrives(safe):
    steps = [wait(C2, acks=1), kick(C2, DRAIN())]
    return [send(cluster.TO_ACCUMULATOR), *(steps if safe else steps[::-1])]


@pytest.mark.parametrize(
    ("buffer", "first", "words", "message"),
    [(0, 2, 4, "multiples of 4"), (1, 2044, 8, "end of the L1"), (2, 0, 3, "even"), (3, 0, 4, "not 3")],
)
def test_a_core_must_send_a_cluster_whole_entries_or_sub_tiles(buffer, first, words, message):
    with pytest.raises(SimulationError, match=message):
        run(send(buffer, first, words), strict=False)


def lagging(drained=1024, entries=129):
    """The follower drains before it takes its entries."""
    return [kick(C1, DRAIN(addr=X, n=drained), shared(C0, n=entries)), kick(C0, shared(C1, n=entries))]


def core_read(unit=V0, words=64):
    return kick(unit, *walk(0, 0, words), *program(v.FILL()))


@hazard("hang", "cluster (2,1) can fall 129 entries behind its leader cluster (1,1)", "core (1,0) reading")
def follower_lags_while_a_core_reads(safe):
    return [core_read(), *lagging(entries=128 if safe else 129)]


@hazard("deadlock")
def core_reads_while_a_follower_lags(safe):
    return [*lagging(), *only_if(safe, wait(C1)), core_read()]


@hazard("deadlock")
def follower_lags_after_a_core_has_read(safe):
    return [core_read(), *only_if(safe, wait(V0)), *lagging()]


@hazard("deadlock")
def a_drain_that_fits_the_queue_cannot_hold_a_follower(safe):
    return [core_read(), *lagging(drained=448 if safe else 464)]


@hazard("deadlock")
def only_reads_that_fill_the_port_of_the_leader_block(safe):
    return [*lagging(), core_read((1, 4)), core_read(V0, 28 if safe else 29)]


@hazard("deadlock")
def follower_awaited_before_its_leader_is_kicked(safe):
    follower = [kick(C1, DRAIN(addr=X, n=1024)), *only_if(safe, wait(C1)), kick(C1, *[shared(C0, n=100)] * 2)]
    return [core_read(), *follower, kick(C0, *[shared(C1, n=100)] * 2)]


@hazard("race", "BAR", "at word 1: LD")
def load_before_the_barrier(safe):
    return [kick(V0, *program(v.FILL(), *only_if(safe, v.BAR()), LOAD))]


@hazard("race", "FP32")
def fp32_store_during_a_fill(safe):
    return [kick(V0, *program(v.FILL(first=9), *only_if(safe, v.BAR()), v.ST(type=v.FP32)))]


@hazard("stale read", "sets P1")
def predicate_used_at_once(safe):
    return [kick(V0, *program(v.CMPLT(pr=1), *only_if(safe, v.MOV(vd=5)), v.MOV(vd=1, pr=1, pm=v.WHERE_SET)))]


@hazard("stale read", "sets P0")
def any_straight_after_a_compare(safe):
    return [kick(V0, *program(v.CMPLT(), *only_if(safe, v.SETMD()), v.RED(vc=v.RED_ANY)))]


def chain(depth, last, va=0, vd=1):
    stage = {"sa": v.FROM_CHAIN, "sb": v.FROM_K, "sc": v.FROM_K}
    return [v.MOV(va=va), *[v.NEG(**stage)] * (depth - 2), last(vd=vd, **stage)]


@hazard("race", "stages of a chain")
def different_chains_back_to_back(safe):
    mode = v.SETMD(va=v.D2)
    return [kick(V0, *program(mode, *chain(2, v.NEG), *only_if(safe, mode), *chain(2, v.ABS)))]


@hazard("stale read", "D4 chain")
def result_of_a_full_d4_chain(safe):
    mode = v.SETMD(va=v.D4)
    return [kick(V0, *program(mode, *chain(4, v.NEG), *only_if(safe, mode), *chain(4, v.NEG, va=1)))]


@hazard("TREE")
def arithmetic_in_tree_mode(safe):
    return [kick(V0, *program(v.SETMD(va=v.FLAT if safe else v.TREE), v.MOV()))]


@hazard("not an ALU instruction")
def load_inside_a_chain(safe):
    return [kick(V0, *program(v.SETMD(va=v.FLAT if safe else v.D2), v.MOV(), LOAD))]


@hazard("LOOP")
def empty_loop(safe):
    return [kick(V0, *program(v.LOOP(vb=1 if safe else 0), v.MOV()))]


@hazard("CVT")
def conversion_to_fp16(safe):
    return [kick(V0, *program(v.CVT(type=v.FP32 if safe else v.FP16)))]


@hazard("HALT")
def program_without_an_end(safe):
    return [kick(V0, *program(v.MOV(), halt=safe))]


@hazard("race", "mover", "poll")
def mover_written_while_busy(safe):
    return [copy(0, X, 4, poll=safe), copy(0, X, 4)]


@hazard("race", "overlap")
def mover_copies_upwards_onto_its_source(safe):
    return [copy(X, X + (128 if safe else 96), 4)]


@hazard("race", "overlap")
def mover_copies_downwards_onto_its_source(safe):
    return [copy(X, X - (128 if safe else 96), 4)]


@hazard("stale read", "write by the mover")
def read_before_the_poll(safe):
    return [copy(0, X, 4, poll=safe), kick(C0, FILL(addr=X))]


@hazard("stale read", "one burst of pattern words")
def read_after_an_early_done(safe):
    return [command(mover.FILL, (X, [(129 if safe else 128, 32)])), kick(C0, FILL(addr=X))]


@hazard("race", "reported done early")
def pattern_after_an_early_done(safe):
    pattern = [mover.write_step(mover.PATTERN, pattern=1)]
    return [command(mover.FILL, (X, [(4, 32)])), *only_if(safe, copy(0, SCRATCH, 1)), pattern]


@hazard("hang", "1 commands done")
def poll_for_too_many_commands(safe):
    return [copy(0, X, 1), [mover.poll_step(1 if safe else 2)]]


@hazard("hang", "step 2 (await 2 of cluster (1,1))", "only 1 will come")
def await_too_many(safe):
    return [kick(C0, core.NOP), wait(C0, acks=0 if safe else 1)]


@hazard("hang", "may miss")
def await_a_partial_count(safe):
    return [kick(C0, core.NOP, core.NOP), wait(C0, acks=0 if safe else -1), wait(C0, acks=0 if safe else 1)]


@hazard("end of round 0", "0 of the 1 completions of core (1,0)")
def completion_left_over(safe):
    return [kick(C0, to_core(V0, 0, 8)), *only_if(safe, wait(V0, acks=1))]


@hazard("hang", "credits")
def too_few_credits(safe):
    return [[["seed", 2 if safe else 1]], kick(C0, core.NOP, core.NOP), kick(C1, core.NOP, core.NOP)]


@hazard("stale read", "slot 1")
def slot_of_an_earlier_round(safe):
    return [kick(C0, core.NOP), [["kick", *C1, 0 if safe else 1, 1], ["await", *C1, 1]]]


@pytest.mark.parametrize(("actions", "fragments"), HAZARDS)
def test_a_hazard_is_refused_and_its_safe_twin_runs(actions, fragments):
    _, report = run(*actions(True), memory=MEMORY)
    assert report.total_cycles > 0
    with pytest.raises(SimulationError) as caught:
        run(*actions(False), memory=MEMORY)
    message = str(caught.value)
    assert [fragment for fragment in fragments if fragment not in message] == [], message
    assert "round 0" in message and "\n" not in message


@pytest.mark.parametrize(("actions", "fragments"), HAZARDS)
def test_without_strict_mode_only_what_has_no_result_is_refused(actions, fragments):
    try:
        assert run(*actions(False), memory=MEMORY, strict=False)[1].total_cycles > 0
    except SimulationError as error:
        assert re.search("hang|outside|CVT|LOOP|not an ALU", str(error))


def test_the_error_names_its_round_unit_and_instruction():
    rounds = [round_of(kick(C0, DRAIN(addr=X))), round_of(), round_of(kick(C2, FILL(addr=X)))]
    with pytest.raises(SimulationError, match="stale read") as caught:
        Simulator().run(rounds)
    error = caught.value
    assert (error.round, error.unit, error.instruction) == (2, "cluster (1,2)", "FILL addr=0x100000")


def test_a_round_must_seed():
    with pytest.raises(SimulationError, match="seed"):
        Simulator().run([round_of(), {"flits": [0], "steps": [["kick", *C0, 0, 1], ["await", *C0, 1]]}])


def test_the_mover_stays_unordered_across_rounds_until_polled():
    rounds = [round_of(copy(X, 0, 4, poll=False)), round_of(), round_of(kick(C0, DRAIN(addr=X)))]
    with pytest.raises(SimulationError, match=r"round 2.*mover may still be reading"):
        Simulator().run(rounds)
    rounds[1] = round_of([mover.poll_step()])
    assert Simulator().run(rounds).rounds == 3


def test_units_may_share_scratch_that_nobody_reads():
    ones = kick(C0, FILL(addr=ONES), FILL(addr=ONES, sel=1), gemm(), DRAIN(addr=SCRATCH, n=192))
    simulator, _ = run(ones, kick(C2, DRAIN(addr=SCRATCH, n=192)), memory=MEMORY)
    assert simulator.read(SCRATCH + 32, 32) == bytes(32)
    with pytest.raises(SimulationError, match="0x200000 in no fixed order"):
        simulator.read(SCRATCH, 32)
    simulator.write(SCRATCH, bytes(32))
    assert simulator.read(SCRATCH, 32) == bytes(32)


def test_everything_has_landed_between_runs_even_after_an_error():
    simulator, _ = run(kick(C0, DRAIN(addr=X), gemm()))
    with pytest.raises(SimulationError, match="hang"):
        simulator.run([round_of(kick(C1, shared(C0)))])
    again = [round_of(kick(C0, FILL(addr=X)), kick(C1, FILL(addr=X)))]
    assert simulator.run(again) == Simulator().run(again)


def test_faults_and_stale_gathers_have_defined_results_and_warn():
    with pytest.warns(KohakuWarning, match=r"core \(1,0\): fault 1, .* at word 0"):
        assert len(run(kick(V0, *program(v.LD())))[1].faults) == 1
    with pytest.warns(KohakuWarning, match="mover: fault 6"):
        run(copy(0, X + 8, 1))
    rows = [mover.write_step(mover.INDICES, count=9), mover.write_step(mover.ROWS, pitch=32, words=1)]
    with pytest.warns(KohakuWarning, match="stale index"):
        assert run(rows, command(mover.GATHER, (X, [(9, 32)])))[1].faults == ()


def test_a_dropped_burst_faults_the_next_run():
    actions = [kick(C0, to_core(V0, 500, 16)), wait(V0, acks=1), kick(V0, *program())]
    assert [fault.code for fault in run(*actions, strict=False)[1].faults] == [9]
