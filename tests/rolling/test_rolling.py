"""Which calls become loops, that nothing else changes, and the reasons where they do not."""

import itertools
import random

import numpy as np
import pytest
from support.stacks import WORDS, Stack, apply, bits, outline, unrolled

import kohaku_ir as kir
from kohaku_ir.dialects import choreo
from kohaku_ir.repetition.runs import runs_in

KINDS = {"A": {"weight": 0.5}, "B": {"weight": -0.75}, "C": {"weight": 0.875}, "D": {"site": "core1"}}


def spelt(letters):
    stack = Stack()
    for letter in letters:
        stack.layer(**KINDS[letter])
    return stack


def rolled(stack, *outputs, target="tpu"):
    """The rolled module, once it is known to mean what the stack does."""
    module = stack.finish(*outputs)
    looped = apply(module, "roll-loops")
    assert str(apply(looped, "unroll-loops", "canonicalize-sections")) == str(
        apply(module, "canonicalize-sections")
    )
    assert (
        str(kir.parse(str(looped))) == str(looped.copy()) == str(apply(looped, "roll-loops")) == str(looped)
    )
    result = kir.compile(module, target).run()
    assert bits(result) == bits(unrolled(module, target).run())
    for key, expected in stack.expected.items():
        np.testing.assert_allclose(result[key], expected, atol=0.01)
    return looped


def test_runs_match_a_search_of_every_place_and_period():
    rng = random.Random(0)
    for _ in range(300):
        items = rng.choices("abc"[: rng.randint(1, 3)], k=rng.randint(0, 30))
        expected = {}
        for period in range(1, len(items)):
            pairs = range(len(items) - period)
            for equal, group in itertools.groupby(pairs, lambda at: items[at] == items[at + period]):  # noqa: B023
                places = list(group)
                if equal and len(places) >= period:
                    expected.setdefault((places[0], places[-1] + 1 + period), period)
        assert runs_in(items) == sorted((*span, period) for span, period in expected.items())


@pytest.mark.parametrize(
    ("letters", "expected"),
    [
        ("ABC", [1, 1, 1]),
        ("AAAA", [(4, [1])]),
        ("CABABABD", [1, (3, [1, 1]), 1]),
        ("ABBBCABBBC", [(2, [1, (3, [1]), 1])]),
        ("ABAABAABA", [(3, [1, 1, 1])]),
        ("AAABCBC", [(3, [1]), (2, [1, 1])]),
        ("AABAABCAABAABC", [(2, [(2, [(2, [1]), 1]), 1])]),
    ],
)
def test_the_longest_runs_roll(letters, expected):
    assert outline(rolled(spelt(letters)))[1:] == expected


def test_weights_go_through_a_table_and_activations_are_carried():
    (call,) = (op for op in rolled(spelt("AAAA")).walk(choreo.Call) if op.parent)
    carried, weights, result = call.tensors
    assert isinstance(carried, choreo.Carry) and carried.table is result
    assert [tensor.role for tensor in weights.tensors] == ["constant"] * 4
    assert call.origins == ("call1", "call2", "call3", "call4")


def test_a_loop_starts_where_fewest_activations_cross():
    stack = Stack()
    stack.call(stack.top, stack.top, **KINDS["C"])
    stack.call(stack.top, stack.call(stack.weights(), stack.weights()), **KINDS["B"])
    for _ in range(3):
        skip = stack.top
        stack.call(stack.layer(**KINDS["A"]), skip, **KINDS["B"])
    (repeat,) = rolled(stack).walk(choreo.Repeat)
    assert repeat.origin == "call4"


def test_least_keeps_short_runs_apart():
    module = spelt("AABBBB").finish()
    assert outline(apply(module, "roll-loops{least=3}")) == [1, 1, 1, (4, [1])]
    with pytest.raises(kir.KohakuError, match="least must be 2 or more"):
        apply(module, "roll-loops{least=1}")


def random_stack(rng):
    """Nested repetitions of random layers, a few of them disturbed."""
    stack, outputs = Stack(), []
    shared, stacked = stack.weights(), stack.weights(40)
    history = [stack.top]
    layers = []
    for _ in range(rng.randint(1, 3)):
        unit = [(rng.choice("ABCD"), rng.choice(["own", "own", "shared", "skip", "slice"])) for _ in range(3)]
        layers = (layers + unit[: rng.randint(1, 3)]) * rng.randint(1, 3)
    for number, (letter, operand) in enumerate(layers[:36]):
        disturbance = rng.randrange(40)
        operand = {0: "shared", 1: "skip", 2: "own"}.get(disturbance, operand)
        other = {"shared": shared, "skip": history[-2:][0], "slice": stacked}.get(operand) or stack.weights()
        base = number + (disturbance == 3) if operand == "slice" else 0
        out = history[-1] if disturbance == 4 else None
        history.append(stack.call(stack.top, other, out, base, shuffle=rng.randrange(9), **KINDS[letter]))
        outputs += [stack.top] * (disturbance == 5)
    return stack, outputs


@pytest.mark.parametrize("seed", range(24))
def test_random_stacks(seed):
    stack, outputs = random_stack(random.Random(seed))
    looped = rolled(stack, *outputs, target="interp" if seed % 3 == 0 else "tpu")
    planned = apply(looped, "plan-memory")
    kir.certify(planned).recheck(planned)
    assert all(near.values[0] != near.values[1] for near in kir.near_repeats(looped))
    assert "choreo.repeat" in kir.to_dot(looped).source or not list(looped.walk(choreo.Repeat))


def reasons(module):
    """Leaving out the first call, which has no twin."""
    found = [near for near in kir.near_repeats(module) if near.calls[0]]
    return [(near.calls, near.op.name, near.field, near.values) for near in found]


def test_another_stride_stays_apart():
    stack = Stack()
    for stride in (1, 1, 1, 2):
        stack.call(stack.weights(4), stack.top, stride=stride)
    module = rolled(stack)
    assert outline(module) == [1, (3, [1]), 1]
    assert reasons(module) == [((3, 4), "choreo.read_tiles", "pattern.dims", ("[[2, 1]]", "[[2, 2]]"))]
    assert str(kir.near_repeats(module)[-1]) == (
        "call 3 (call3) and call 4 (call4) differ in pattern.dims of choreo.read_tiles: "
        "[[2, 1]] against [[2, 2]]"
    )


def test_near_twins_outside_any_loop_get_a_reason():
    module = rolled(spelt("AD"))
    assert reasons(module) == [((1, 2), "choreo.engine", "site", ('"core0"', '"core1"'))]


def test_two_units_that_differ_in_their_last_call_get_a_reason():
    stack = spelt("ABC" + "AB")
    stack.layer(weight=0.875, depth=2)
    assert reasons(rolled(stack)) == [((3, 6), "choreo.fifo", "depth", ("1", "2"))]


def test_an_aliased_tensor_stays_apart():
    stack = spelt("AAA")
    stack.call(stack.top, stack.weights(), out=stack.top)
    module = rolled(stack)
    assert outline(module) == [1, (3, [1]), 1]
    values = ("a tensor of its own", "the same as tensors[0]")
    assert reasons(module) == [((3, 4), "choreo.call", "tensors[2]", values)]


def test_weights_shared_within_one_unit_keep_it_apart():
    stack = spelt("ABAB")
    weights = stack.weights()
    for letter in "AB":
        stack.call(stack.top, weights, **KINDS[letter])
    module = rolled(stack)
    assert outline(module) == [1, (2, [1, 1]), 1, 1]
    values = ("a tensor of its own", "the same as tensors[1] of the call 1 before")
    assert reasons(module) == [((4, 6), "choreo.call", "tensors[1]", values)]


@pytest.mark.parametrize(("picks", "slot"), [((0, 0, 0, 0), choreo.Tensor), ((0, 1, 1, 2), choreo.Table)])
def test_weights_shared_between_units_roll(picks, slot):
    stack = Stack()
    weights = [stack.weights() for _ in range(3)]
    for pick in picks:
        stack.call(stack.top, weights[pick])
    module = rolled(stack)
    assert outline(module) == [1, (4, [1])]
    assert isinstance(list(module.walk(choreo.Call))[-1].tensors[1], slot)


def test_an_intermediate_that_is_an_output_rolls_and_is_kept():
    stack = spelt("AA")
    middle = stack.top
    for _ in range(5):
        stack.layer()
    assert outline(rolled(stack, middle)) == [1, (7, [1])]


def test_bases_roll_only_in_even_steps():
    stack = Stack()
    stacked = stack.weights(20)
    for base in (0, 2, 4, 6, 9):
        stack.call(stack.top, stacked, base=base)
    module = rolled(stack)
    assert outline(module) == [1, (4, [1]), 1]
    assert "bases=[0, 2*%repeat0, 0]" in str(module)
    assert reasons(module) == [
        ((4, 5), "choreo.call", "bases[1]", ("a step of 2 in the loop", "a step of 3"))
    ]


def test_bases_in_two_dimensions_make_two_loops():
    stack = Stack()
    stacked = stack.weights(40)
    for row, column in itertools.product(range(3), range(4)):
        stack.call(stack.top, stacked, base=11 * row + WORDS * column)
    assert outline(rolled(stack)) == [1, (3, [(4, [1])])]


def first(module, kind):
    return next(module.walk(kind))


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        (choreo.Repeat, lambda op: {"count": 5}, "4 tensors do not fit 5 iterations"),
        (choreo.Repeat, lambda op: {"count": 0}, "cannot run 0 times"),
        (choreo.Repeat, lambda op: {"count": 10**12}, "repeat_iterations"),
        (choreo.Table, lambda op: {"tensors": ()}, "0 tensors do not fit"),
        (choreo.Carry, lambda op: {"initial": op.initial * 2}, "2 tensors do not fit"),
        (
            choreo.Carry,
            lambda op: {"initial": op.table.tensors[-1:]},
            r"read before .* iteration 0 \(call1\)",
        ),
    ],
)
def test_a_broken_repeat_is_refused_and_can_be_drawn(kind, change, message):
    module = apply(spelt("AAAA").finish(), "roll-loops")
    op = first(module, kind)
    kir.Rewriter(module).update(op, **change(op))
    with pytest.raises(kir.VerifyError, match=message) as caught:
        kir.verify(module)
    assert "penwidth" in kir.to_dot(module, mark=caught.value.ops).source


def test_a_carried_tensor_that_is_overwritten_while_live_is_refused():
    module = apply(spelt("AAAA").finish(), "roll-loops", "plan-memory")
    tensors = first(module, choreo.Carry).table.tensors
    assert [t.address for t in tensors[:2]] == [t.address for t in tensors[2:]]
    kir.Rewriter(module).update(tensors[2], address=tensors[1].address)
    with pytest.raises(kir.VerifyError, match=r"aliased-memory.*iteration 2"):
        kir.verify(module)
