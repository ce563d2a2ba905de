"""The verifier on loops, tensors, aliases, barriers and trips."""

import itertools
import random

import double_buffered_matmul
import multicast_matmul
import numpy as np
import pytest
import variable_length
from support.interleavings import is_safe
from support.mutants import inputs_for, is_well_formed, run_everywhere, small_mutant, verdict
from support.small_programs import load, store, word

import kohaku_ir as kir
from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo import Bound, Lookup, Pattern, Trip
from kohaku_ir.dialects.choreo.access import bits, walk
from kohaku_ir.dialects.choreo.builder import read
from kohaku_ir.layouts import Flat
from kohaku_ir.safety.proof import periods, sections
from kohaku_ir.safety.proof.words import Words, reach_of, words_of


def refusal(module):
    with pytest.raises(kir.VerifyError) as caught:
        kir.verify(module)
    return caught.value.diagnostics[0].code, str(caught.value)


def test_verdicts_agree_with_a_search_of_all_interleavings():
    modules = [module for seed in range(200) if is_well_formed(module := small_mutant(seed, (1, 2, 3)))]
    outcomes = [(verdict(module) is None, is_safe(module)) for module in modules]
    assert (True, False) not in outcomes
    assert outcomes.count((False, False)) > 80
    assert outcomes.count((False, True)) * 5 < outcomes.count((True, True))


def test_skipping_periods_changes_no_verdict(monkeypatch):
    skipped = 0
    for seed in range(150):
        module, verdicts = small_mutant(seed, range(12, 24)), []
        for worthwhile in (10**9, 0):
            monkeypatch.setattr(periods, "_WORTHWHILE_STEPS", worthwhile)
            sections.forget_proofs()
            verdicts.append(verdict(module.copy()))
        assert verdicts[0] == verdicts[1], seed
        if verdicts[0] is None:
            certificate = kir.certify(module)
            certificate.recheck(module)
            skipped += "since" in str(certificate.orders)
    assert skipped > 10


@pytest.mark.parametrize(
    "build",
    [
        lambda: double_buffered_matmul.build(2000, 2000),
        lambda: multicast_matmul.build(4, 1_000_000),
        lambda: variable_length.build(1 << 30),
    ],
)
def test_long_loops_are_not_unrolled(build, monkeypatch):
    monkeypatch.setattr(kir.limits, "proof_steps", 5000)
    kir.verify(build())


def test_a_fault_after_skipped_rounds_names_the_right_one():
    module = double_buffered_matmul.build(1, 100_000)
    kir.Rewriter(module).update(list(module.walk("choreo.loop"))[1], count=99_999)
    code, text = refusal(module)
    assert code == "starvation" and "cluster0.compute, round 1.100000" in text


def path_beside_bypass(rounds):
    """Eight buffers, each read with `wait 2; pop 1`, beside three that are read plainly. All have depth 2."""
    program = kir.Choreography()
    with program.section() as section:
        path = ["source", *(f"path{n}" for n in range(7)), "sink"]
        bypass = ["source", "bypass0", "bypass1", "sink"]
        ins, outs = {site: [] for site in path + bypass}, {site: [] for site in path + bypass}
        for sites, window, kind in ((path, 2, "read"), (bypass, 1, "write")):
            for sender, site in itertools.pairwise(sites):
                buffer = section.fifo(site, 2, 1)
                channel = section.channel(sender, [buffer])
                ins[site].append((buffer, window))
                outs[sender].append((channel, section.fifo(sender, 1, 1)))
                with section.engine(site, kind) as e, e.loop(rounds):
                    e.add(*channel.receive(buffer))
        for site in ins:
            for count, widest in ((rounds - 1, 2), (1, 1)):
                with section.engine(site, "compute") as e, e.loop(count):
                    for buffer, window in ins[site]:
                        e.wait(buffer, min(window, widest))
                    for channel, page in reversed(outs[site]):
                        e.add(*read(None, word(0), page), *channel.send(page, discard=True))
                    for buffer, _ in ins[site]:
                        e.pop(buffer)
    return program.finish({})


def test_a_hang_that_a_short_window_would_miss():
    verdicts = {rounds: verdict(path_beside_bypass(rounds)) for rounds in (4, 6, 7, 10**6)}
    assert verdicts == {4: None, 6: None, 7: "deadlock", 10**6: "deadlock"}


def with_trips(most, write):
    program = kir.Choreography()
    trip = Trip(program.index("n"), least=1, most=most)
    with program.section() as section:
        write(section, trip, section.fifo("core0", 5, 1), section.fifo("core0", 1, 1))
    return program.finish({})


def test_a_trip_is_proved_for_every_count():
    def second_first(section, trip, first, second):
        with section.engine("core0", "read") as e:
            with e.loop(trip):
                load(e, None, 0, first)
            load(e, None, 0, second)
        with section.engine("core0", "compute") as e:
            e.wait(second)
            e.pop(second)
            with e.loop(trip):
                e.wait(first)
                e.pop(first)

    assert verdict(with_trips(5, second_first)) is None
    code, text = refusal(with_trips(1000, second_first))
    assert code == "deadlock" and "make 6 rounds" in text


def test_totals_that_agree_only_at_the_greatest_count_are_refused():
    def fixed_consumer(section, trip, first, second):
        with section.engine("core0", "read") as e, e.loop(trip):
            load(e, None, 0, first)
        with section.engine("core0", "compute") as e, e.loop(8):
            e.wait(first)
            e.pop(first)

    assert refusal(with_trips(8, fixed_consumer))[0] == "trip"


@pytest.mark.parametrize("inner", ["trip", "post"])
def test_what_a_trip_cannot_hold(inner):
    def write(section, trip, first, second):
        with section.engine("core0", "read") as e, e.loop(trip), e.loop(trip if inner == "trip" else 2):
            e.sem_inc(section.semaphore("core0"), "core0") if inner == "post" else e.flush()

    with pytest.raises(kir.VerifyError, match=r"error\[trip\]"):
        with_trips(4, write)


@pytest.mark.parametrize("fields", [{"per": 0}, {"least": 9}, {"least": 0}, {"bias": -1}])
def test_trips_that_mean_nothing(fields):
    with pytest.raises(kir.KohakuError, match="trip"):
        Trip(choreo.Param("index"), **({"least": 1, "most": 8} | fields))


def copies(*sections_of_moves, outputs=("y",)):
    """Each section is a list of (site, source, pattern, target, pattern), which run at once."""
    program = kir.Choreography()
    tensors = {"x": program.input("x", (8, 16), Flat())}
    tensors |= {name: program.tensor((8, 16), Flat(), name=name) for name in "tuy"}
    for moves in sections_of_moves:
        with program.section() as section:
            for site, source, read_from, target, write_to in moves:
                buffer = section.fifo(site, 1, read_from.words)
                with section.engine(site, "read") as e:
                    e.add(*read(tensors[source], read_from, buffer))
                    e.push(buffer)
                    e.wait(buffer)
                    e.write_tiles(buffer, tensors[target], write_to)
                    e.write_barrier()
                    e.pop(buffer)
    return program.finish({name: tensors[name] for name in outputs})


ALL, EVEN, ODD = Pattern.run(0, 8), Pattern(0, ((4, 2),)), Pattern(1, ((4, 2),))
PAST_THE_END = Pattern(4, ((8, 1),), (Bound(4, (1,), 8),))


@pytest.mark.parametrize(
    ("code", "moves"),
    [
        (None, [[("a", "x", EVEN, "y", ODD), ("b", "x", ODD, "y", EVEN)]]),
        (None, [[("a", "x", ALL, "t", ALL), ("a", "t", ALL, "y", ALL), ("a", "y", ODD, "y", EVEN)]]),
        (None, [[("a", "x", PAST_THE_END, "y", ALL)], [("a", "x", ALL, "y", PAST_THE_END)]]),
        ("race", [[("a", "x", ALL, "y", ALL), ("b", "x", ODD, "y", EVEN)]]),
        ("race", [[("a", "x", ALL, "t", ALL), ("b", "t", ALL, "y", ALL)]]),
        ("race", [[("a", "x", ALL, "y", ALL)], [("a", "y", ALL, "t", ALL), ("b", "x", ODD, "y", ODD)]]),
        ("race", [[("a", "x", ALL, "y", Pattern(0, ((2, 0), (4, 1))))]]),
        ("undefined-read", [[("a", "x", EVEN, "y", EVEN)]]),
        ("undefined-read", [[("a", "x", EVEN, "t", EVEN)], [("a", "t", ALL, "y", ALL)]]),
        ("undefined-read", [[("a", "y", ALL, "y", ALL)]]),
        ("out-of-tensor", [[("a", "x", Pattern.run(1, 8), "y", ALL)]]),
        ("out-of-tensor", [[("a", "x", ALL, "y", Pattern(6, ((8, -1),)))]]),
        ("read-only", [[("a", "x", ALL, "y", ALL)], [("a", "y", ALL, "x", ALL)]]),
    ],
)
def test_words_of_tensors(code, moves):
    module = copies(*moves)
    assert verdict(module) == code
    if code is None:
        assert np.isfinite(run_everywhere(module, inputs_for(module))["y"]).all()
        kir.certify(module).recheck(module)


@pytest.mark.parametrize(
    ("code", "addresses"),
    [
        (None, {"x": 0, "t": 8, "u": 0, "y": 8}),
        ("aliased-memory", {"x": 0, "t": 7, "u": 20, "y": 30}),
        ("aliased-memory", {"x": 0, "t": 8, "u": 16, "y": 16}),
    ],
)
def test_tensors_share_addresses_only_one_after_the_other(code, addresses):
    module = copies(*([("a", source, ALL, target, ALL)] for source, target in ("xt", "tu", "uy")))
    for tensor in module.walk(choreo.Tensor):
        kir.Rewriter(module).update(tensor, address=addresses[tensor.origin])
    assert verdict(module) == code
    if code is None:
        inputs = inputs_for(module)
        np.testing.assert_array_equal(run_everywhere(module, inputs)["y"], inputs["x"].astype(np.float16))
        kir.certify(module).recheck(module)


def test_a_tensor_that_is_overwritten_while_it_waits_for_its_reader():
    module = copies([("a", "x", ALL, "t", ALL)], [("a", "x", ALL, "u", ALL)], [("a", "t", ALL, "y", ALL)])
    for tensor, address in zip(module.walk(choreo.Tensor), (0, 8, 12, 24), strict=True):
        kir.Rewriter(module).update(tensor, address=address)
    code, text = refusal(module)
    assert code == "aliased-memory" and "'u' takes addresses of %t1 't'" in text


def test_a_proof_is_not_reused_when_two_parameters_become_one_tensor():
    module = copies([("a", "x", ALL, "t", ALL)], [("a", "t", ALL, "u", ALL), ("b", "x", ALL, "y", ALL)])
    kir.verify(module)
    call = list(module.walk(choreo.Call))[1]
    t, _, x, y = call.tensors
    kir.Rewriter(module).update(call, tensors=(t, y, x, y))
    assert verdict(module) == "race"


def test_each_distinct_section_is_proved_once(monkeypatch):
    runs, run = [], sections.run
    monkeypatch.setattr(sections, "run", lambda programs: runs.append(1) or run(programs))
    sections.forget_proofs()
    module = copies(*([("a", source, ALL, target, ALL)] for source, target in ("xt", "tu", "uy")))
    kir.compile(module, "interp", pipeline=[lambda module, ctx: None])
    assert len(runs) == 1
    kir.Rewriter(module).update(next(module.walk(choreo.Fifo)), depth=2)
    kir.verify(module)
    assert len(runs) == 2


def test_a_pass_that_breaks_a_choreography_is_blamed():
    def forget_barriers(module, ctx):
        for op in module.walk("choreo.read_barrier"):
            ctx.rewriter.erase(op)

    with pytest.raises(kir.VerifyError, match=r"(?s)error\[race\].*forget.barriers"):
        kir.compile(double_buffered_matmul.build(), "interp", pipeline=[forget_barriers])


def test_an_error_names_the_line_of_the_text_and_can_be_drawn(tmp_path):
    lines = [line for line in str(double_buffered_matmul.build()).splitlines() if "choreo.flush" not in line]
    (tmp_path / "broken.kir").write_text("\n".join(lines))
    module = kir.load(tmp_path / "broken.kir")
    with pytest.raises(kir.VerifyError) as caught:
        kir.verify(module)
    number = next(at for at, line in enumerate(lines, 1) if "choreo.write_tiles" in line)
    assert f"broken.kir:{number}: choreo.write_tiles" in str(caught.value)
    assert kir.to_dot(module, mark=caught.value.ops).source != kir.to_dot(module).source


def test_members_of_a_barrier_must_agree_on_the_count():
    program = kir.Choreography()
    with program.section() as section:
        group = section.group("a", others=["b"])
        for site, count in (("a", 3), ("b", 2)):
            with section.engine(site, "read") as e, e.loop(count):
                e.barrier(group)
    assert "a reaches 3 barriers, b reaches 2 barriers" in refusal(program.finish({}))[1]


@pytest.mark.parametrize(
    ("code", "write"),
    [
        ("wrong-site", lambda s, e, x: e.reserve(s.fifo("core1", 1, 1))),
        ("wrong-site", lambda s, e, x: e.sem_inc(s.semaphore("core1"), "core2")),
        (
            "wrong-site",
            lambda s, e, x: e.mcast_send(s.fifo("core0", 1, 1), s.group("b", [s.fifo("c", 1, 1)])),
        ),
        ("out-of-page", lambda s, e, x: e.read_tiles(x, Pattern.run(0, 2), s.fifo("core0", 1, 2), 1)),
        ("invalid-op", lambda s, e, x: e.read_tiles(x, Pattern.run(0, 7), s.fifo("core0", 1, 2, "a"))),
        (
            "invalid-op",
            lambda s, e, x: e.read_tiles(x, Pattern(0, (), (), Lookup(x, 0, 1, 4)), s.fifo("core0", 1, 1)),
        ),
        ("invalid-op", lambda s, e, x: s.fifo("core0", 10**9, 10**9)),
        ("invalid-op", lambda s, e, x: s.fifo("core0", 2, 1, alias=s.fifo("core0", 1, 1))),
        ("invalid-field", lambda s, e, x: e.reserve(s.fifo("core0", 1, 1), "two")),
    ],
)
def test_malformed_ops_are_refused_where_they_were_written(code, write):
    program = kir.Choreography()
    x = program.input("x", (8, 16), Flat())
    with program.section() as section, section.engine("core0", "read") as e:
        write(section, e, x)
    with pytest.raises(kir.VerifyError, match=rf"(?s)error\[{code}\].*test_proof.py:"):
        program.finish({})


def test_a_counter_is_not_known_after_its_loop():
    program = kir.Choreography()
    with program.section() as section, section.engine("core0", "read") as e:
        with e.loop(2) as i:
            e.flush()
        e.sem_wait(section.semaphore("core0"), i)
    with pytest.raises(kir.VerifyError, match="no loop around it"):
        program.finish({})


def test_a_section_that_must_be_unrolled_too_far_is_refused(monkeypatch):
    monkeypatch.setattr(kir.limits, "proof_steps", 1000)
    program = kir.Choreography()
    y = program.tensor((1, 16), Flat())
    with program.section() as section, section.engine("core0", "read") as e, e.loop(10**12):
        buffer = section.fifo("core0", 1, 1)
        load(e, None, 0, buffer)
        store(e, buffer, y, 0)
    code, text = refusal(program.finish({"y": y}))
    assert code == "too-large" and "proof_steps" in text


def test_ranges_of_words_agree_with_plain_sets():
    rng, tensor, buffer = random.Random(0), choreo.Param(), choreo.Fifo("a", 1, 1)

    def as_set(words):
        return {
            word for start, stop in zip(words.starts, words.stops, strict=True) for word in range(start, stop)
        }

    previous = Words.between(0, 0)
    for _ in range(400):
        dims = tuple((rng.randint(1, 5), rng.randint(-9, 12)) for _ in range(rng.randint(0, 3)))
        bounds = (Bound(rng.randint(-1, 1), tuple(rng.randint(0, 1) for _ in dims), 3),) * rng.randint(0, 1)
        pattern = Pattern(rng.randint(120, 140), dims, bounds)
        words, inside = pattern.addresses({})
        expected = set((words if inside is None else words[inside]).tolist())
        reach = reach_of(choreo.ReadTiles(tensor, pattern, buffer), 0, ())
        found = words_of([reach] if reach else [])
        assert as_set(found) == expected
        assert found.overlaps(previous) == bool(expected & as_set(previous))
        assert found.first_outside(previous) == min(expected - as_set(previous), default=None)
        assert bits(dims, 120) == sum(1 << at for at in set((walk(dims) + 120).tolist()))
        previous = found
