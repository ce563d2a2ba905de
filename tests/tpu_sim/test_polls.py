"""Rounds that await nothing. Each hazard is a function of `safe` that gives a list of rounds."""

import numpy as np
import pytest
from support.tpu_programs import AGENT, gemm, kick, program, round_of

from kohaku_ir.targets.tpu import SimulationError, Simulator
from kohaku_ir.targets.tpu.isa import EncodingError, cluster
from kohaku_ir.targets.tpu.isa import vector as v
from kohaku_ir.targets.tpu.isa.agent import bit_step, count_step, sent_step
from kohaku_ir.targets.tpu.isa.cluster import DRAIN, FILL, sent_to, shared_with
from kohaku_ir.targets.tpu.isa.core import NOP

C0, C1, C2, V0 = (1, 1), (2, 1), (1, 2), (1, 0)
X, SCRATCH = 0x100000, 0x200000
FENCE = DRAIN(addr=SCRATCH, n=192)
HAZARDS = []


def hazard(*fragments):
    def register(function):
        HAZARDS.append(pytest.param(function, fragments, id=function.__name__))
        return function

    return register


def open_round(*actions, sent=True):
    """Kicks and single steps, with nothing awaited."""
    flits, steps = [], [["seed", 512]]
    for action in actions:
        if isinstance(action, list):
            steps.append(action)
        else:
            steps.append(["kick", *action[1], len(flits), len(action[2])])
            flits += action[2]
    return {"flits": flits, "steps": [*steps, sent_step()] if sent else steps}


def nops(count, unit=C0):
    return kick(unit, *[NOP] * count)


def to_core(first, n):
    return DRAIN(addr=32 * first, n=n, **sent_to(V0, cluster.TO_CORE_L1, AGENT))


@hazard("round 4", "513 unfinished instructions")
def full_queue(safe):
    return [
        *[open_round(nops(128))] * 4,
        open_round(*[count_step(C0, 512)] * safe, nops(1), count_step(C0, 513)),
    ]


@hazard("513 unfinished instructions")
def a_bit_frees_only_the_places_up_to_it(safe):
    more = [nops(128), bit_step(C0, 8)]
    last = open_round(nops(1 - safe), count_step(C0, 769 - safe))
    return [open_round(nops(128)), open_round(*more), *[open_round(nops(128))] * 4, last]


@hazard("640 unfinished instructions")
def credits_bound_the_queue_within_a_round(safe):
    steps = [["seed", 512 if safe else 1000], *[["kick", *C0, 0, 128]] * 5, ["await", *C0, 640]]
    return [{"flits": [NOP] * 128, "steps": steps}]


@hazard("staging round 1", "may still be being sent")
def restaging(safe):
    return [open_round(nops(4), sent=safe), open_round(nops(1), count_step(C0, 5))]


@hazard("the last kick, to cluster (2,1)")
def only_the_last_kick_need_be_awaited(safe):
    first = open_round(nops(2), nops(2, C1), count_step(C1 if safe else C0, 2), sent=False)
    return [first, open_round(nops(1), count_step(C0, 3), count_step(C1, 2))]


@hazard("round 1", "bring it to rest in an earlier round")
def await_after_a_poll_in_the_same_round(safe):
    rest = count_step(C0, 2)
    return [open_round(nops(2), *[rest] * safe), open_round(rest, nops(1), ["await", *C0, 1])]


@hazard("poll count=3 of cluster (1,1)", "may miss that on the way to 4")
def count_that_can_be_passed(safe):
    return [open_round(nops(4), count_step(C0, 4 if safe else 3))]


@hazard("hang", "goes from 0 to 4")
def count_that_never_comes(safe):
    return [open_round(nops(4), count_step(C0, 4 if safe else 5))]


@hazard("poll count&0x8=0x8", "passes this test at 15", "way to 16")
def bit_that_clears_again(safe):
    count = 15 if safe else 16
    return [open_round(nops(count), bit_step(C0, 3), count_step(C0, count))]


@hazard("too early, at 8 instead of 24")
def bit_that_is_set_too_early(safe):
    earlier = [bit_step(C0, 4)] * safe
    return [open_round(nops(26), *earlier, bit_step(C0, 3), count_step(C0, 26))]


@hazard("too early, at 0 instead of 16")
def bit_that_is_still_clear(safe):
    first = open_round(nops(12), *[bit_step(C0, 3)] * safe)
    return [first, open_round(nops(8), bit_step(C0, 3, 0), count_step(C0, 20))]


@hazard("ends with work unfinished", "only 8 of the 9")
def unfinished_at_the_end(safe):
    return [open_round(nops(9), bit_step(C0, 3), *[count_step(C0, 9)] * safe)]


@hazard("stale read", "write by cluster (1,1)")
def a_bit_tells_of_the_fences_before_it(safe):
    flits = [NOP, NOP, DRAIN(addr=X, n=8), *([FENCE, NOP] if safe else [NOP, FENCE])]
    reader = open_round(bit_step(C0, 2), kick(C2, FILL(addr=X)), count_step(C0, 5), count_step(C2, 1))
    return [open_round(kick(C0, *flits)), reader]


@hazard("race", "cluster (1,1) may still be reading")
def a_bit_tells_of_the_reads_before_it(safe):
    flits = [NOP, FILL(addr=X), NOP] if safe else [NOP, NOP, FILL(addr=X)]
    writer = open_round(bit_step(C0, 1), kick(C2, DRAIN(addr=X)), count_step(C0, 3), count_step(C2, 1))
    return [open_round(kick(C0, *flits)), open_round(), writer]


@hazard("race", "fetching for itself")
def a_bit_lets_a_cluster_become_a_follower(safe):
    own = [NOP, FILL(sel=1)] if safe else [NOP, NOP, FILL(sel=1)]
    follower = open_round(kick(C1, *own, FILL(**shared_with([C0]))))
    rest = count_step(C0, 1), count_step(C1, len(own) + 1)
    return [follower, open_round(bit_step(C1, 1), kick(C0, FILL(**shared_with([C1]))), *rest)]


@hazard("race", "may still be writing L1 word 32")
def a_bit_tells_of_the_transfers_before_it(safe):
    load = program(v.LD(type=v.FP16, offset=0 if safe else 32))
    drains = kick(C0, to_core(0, 32), to_core(32, 8))
    return [open_round(drains, bit_step(V0, 2), kick(V0, *load), count_step(V0, 8), count_step(C0, 2))]


@hazard("race", "may still be writing L1 word 0")
def instructions_may_count_in_place_of_acknowledgements(safe):
    earlier = [nops(1, V0)] * (not safe)
    steps = [kick(C0, to_core(0, 32)), bit_step(V0, 2), kick(V0, *program(v.LD(type=v.FP16)))]
    return [open_round(*earlier, *steps, count_step(V0, 7 + len(earlier)), count_step(C0, 1))]


@pytest.mark.parametrize(("rounds", "fragments"), HAZARDS)
def test_a_hazard_is_refused_and_its_safe_twin_runs(rounds, fragments):
    assert Simulator().run(rounds(True)).total_cycles == Simulator().estimate(rounds(True)).total_cycles
    with pytest.raises(SimulationError) as caught:
        Simulator().run(rounds(False))
    message = str(caught.value)
    assert [fragment for fragment in fragments if fragment not in message] == [], message


@pytest.mark.parametrize(("rounds", "fragments"), HAZARDS)
def test_without_strict_mode_only_a_certain_hang_is_refused(rounds, fragments):
    if rounds is count_that_never_comes:
        with pytest.raises(SimulationError, match="never passes"):
            Simulator(strict=False).run(rounds(False))
    else:
        assert Simulator(strict=False).run(rounds(False)).total_cycles > 0


def test_units_work_while_the_host_stages():
    work = kick(C0, *[FILL(preq=1)] * 100)
    awaited = Simulator().run([round_of(work)] * 4)
    streamed = Simulator().run([*[open_round(work)] * 3, open_round(work, count_step(C0, 400))])
    assert awaited.total_cycles - streamed.total_cycles == pytest.approx(3 * (5 * 100 + 16 + 40), rel=0.02)
    reader = "port (0,1) reader"
    assert streamed.busy[reader] == awaited.busy[reader]
    assert streamed.round_ends[2] < awaited.round_ends[0]


def test_counts_wrap_at_65536_and_last_into_the_next_run():
    simulator = Simulator()
    simulator.run([open_round(nops(128), count_step(C0, 128 * (i + 1))) for i in range(511)])
    last = [open_round(nops(127)), open_round(nops(2), count_step(C0, 1))]
    assert simulator.run(last).instructions == 129


def test_a_follower_may_wait_for_a_leader_of_a_later_round():
    simulator = Simulator()
    simulator.write(0, np.full(128, 63 / 64, np.float16))
    product = FILL(**shared_with([C0])), FILL(sel=1, **shared_with([C0])), gemm(), DRAIN(addr=X)
    leader = kick(C0, FILL(**shared_with([C1])), FILL(sel=1, **shared_with([C1])))
    simulator.run([open_round(kick(C1, *product)), open_round(leader, count_step(C0, 2), count_step(C1, 4))])
    assert np.allclose(np.frombuffer(simulator.read(X, 32), np.float16), 32 * (63 / 64) ** 2, rtol=1e-3)


def test_a_queue_that_nothing_empties_is_a_hang_in_an_estimate():
    waiting = open_round(kick(C1, *[FILL(**shared_with([C0]))] * 128))
    with pytest.raises(SimulationError, match="hang: the queues of the mesh are full"):
        Simulator().estimate([waiting] * 5)


def test_a_count_has_sixteen_bits():
    with pytest.raises(EncodingError, match="bits 0 to 15"):
        bit_step(C0, 16)
