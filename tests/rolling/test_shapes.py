"""Canonical forms, and shapes."""

import pytest
from support import relay
from support.shell import python
from support.stacks import Stack, apply, bits, residual_mlp

import kohaku_ir as kir
from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.canonical import digest


def two_layers(**second):
    stack = Stack()
    for kind in ({}, second):
        stack.call(stack.weights(4), stack.weights(), **kind)
    return stack.finish()


@pytest.mark.parametrize(
    ("second", "same_shape", "merged"),
    [
        ({}, True, True),
        ({"shuffle": 1}, True, True),
        ({"site": "core1"}, True, False),
        ({"stride": 2}, False, False),
        ({"depth": 2}, False, False),
        ({"weight": 0.25}, False, False),
    ],
)
def test_a_shape_forgets_placement_and_a_merge_does_not(second, same_shape, merged):
    module = two_layers(**second)
    shapes = kir.section_shapes(module)
    assert (shapes[1] == shapes[2]) == same_shape
    canonical = apply(module, "canonicalize-sections")
    assert len(list(canonical.walk(choreo.Section))) == 3 - merged
    assert kir.section_shapes(canonical) == shapes
    before, after = (kir.compile(each, "interp", pipeline=[]).run() for each in (module, canonical))
    assert bits(before) == bits(after)


def test_a_shape_forgets_which_tensor_is_read():
    module = two_layers()
    *_, second_read = module.walk(choreo.ReadTiles)
    kir.Rewriter(module).update(second_read, tensor=second_read.enclosing(choreo.Section).params[0])
    assert len(set(kir.section_shapes(module)[1:])) == 1


def test_groups_are_listed_by_their_first_section():
    module = relay.module((8, 4, 4, 2, 2, 2))
    shapes = kir.section_shapes(module)
    assert kir.section_repeat_groups(module) == [
        (shapes[0], [0]),
        (shapes[1], [1, 2]),
        (shapes[3], [3, 4, 5]),
    ]
    assert kir.section_shapes(apply(module, "roll-loops")) == shapes


def test_tensor_ops_have_no_shapes():
    assert kir.section_shapes(residual_mlp(2)) == kir.section_repeat_groups(residual_mlp(2)) == []
    with pytest.raises(kir.KohakuError, match="expected a Module"):
        kir.section_shapes("model.kir")


def test_renumbering_forgets_the_order_of_declarations_and_keeps_the_proof():
    module, other = relay.module((4,)), relay.module((4,))
    (section,) = other.walk(choreo.Section)
    for semaphore in list(other.walk(choreo.Semaphore)):
        kir.Rewriter(other).move(semaphore, before=section.body.first)
    assert str(module) != str(other)
    canonical = apply(other, "canonicalize-sections")
    assert str(canonical) == str(apply(module, "canonicalize-sections"))
    assert str(canonical) == str(apply(canonical, "canonicalize-sections"))
    assert digest(next(canonical.walk(choreo.Section))) == digest(section)


def test_shapes_are_the_same_in_every_process(tmp_path):
    module = relay.module()
    module.save(tmp_path / "relay.kir")
    script = "import sys, kohaku_ir as kir; print(kir.section_shapes(kir.load(sys.argv[1])))"
    assert python("-c", script, tmp_path / "relay.kir").out.strip() == str(kir.section_shapes(module))
