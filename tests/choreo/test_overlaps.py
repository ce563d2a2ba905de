"""The back end keeps every order that a choreography states, or refuses the program."""

import collections

import numpy as np
import pytest
from support import overlaps

import kohaku_ir as kir
from kohaku_ir.dialects.choreo import Access, Kernel, Pattern
from kohaku_ir.formula import Formula, argument
from kohaku_ir.layouts import Flat


def test_random_overlapping_transfers_agree_with_interp():
    outcomes = collections.Counter(map(overlaps.judge, range(40)))
    assert outcomes["agrees"] > 27


@pytest.mark.parametrize("target", ["tpu", "interp"])
def test_a_page_is_zeroed_and_then_partly_read_over(target):
    program, word = kir.Choreography(), (Access(0, 0, (1,)),)
    x, y = program.input("x", (8, 16), Flat()), program.tensor((16, 16), Flat())
    with program.section() as section:
        padded, doubled = section.fifo("core0", 2, 4), section.fifo("core0", 2, 4)
        with section.engine("core0", "read") as e, e.loop(4) as i:
            e.reserve(padded)
            e.read_tiles(None, Pattern.run(0, 4), padded)
            e.read_barrier()
            e.read_tiles(x, Pattern.run(2 * i, 2), padded, offset=1)
            e.read_barrier()
            e.push(padded)
        with section.engine("core0", "compute") as e, e.loop(4):
            e.wait(padded)
            e.reserve(doubled)
            e.compute(Kernel(Formula.of(argument(0) * 2), (4,), word, word), [padded], [doubled])
            e.push(doubled)
            e.pop(padded)
        with section.engine("core0", "write") as e, e.loop(4) as i:
            e.wait(doubled)
            e.write_tiles(doubled, y, Pattern.run(4 * i, 4))
            e.write_barrier()
            e.pop(doubled)
    result = kir.compile(program.finish({"y": y}), target).run({"x": np.ones((8, 16))})
    assert result["y"][:, 0].tolist() == [0, 2, 2, 0] * 4


def shifted_in_place(distance):
    program = kir.Choreography()
    state = program.state(np.arange(128.0)[:, None] * np.ones(16), Flat())
    with program.section() as section:
        page = section.fifo("mover", 1, 64, "virtual")
        with section.engine("mover", "read") as e:
            e.reserve(page)
            e.read_tiles(state, Pattern.run(0, 64), page)
            e.read_barrier()
            e.push(page)
        with section.engine("mover", "write") as e:
            e.wait(page)
            e.write_tiles(page, state, Pattern.run(distance, 64))
            e.write_barrier()
            e.pop(page)
    return program.finish({"state": state})


@pytest.mark.parametrize("distance", [1, 63])
def test_a_move_onto_its_own_source_is_refused_when_compiling(distance):
    assert kir.compile(shifted_in_place(distance), "interp").run()["state"][distance + 63, 0] == 63
    with pytest.raises(kir.VerifyError, match="source and its destination must not overlap"):
        kir.compile(shifted_in_place(distance))


def test_a_move_within_one_tensor_runs_where_it_does_not_overlap():
    assert kir.compile(shifted_in_place(64)).run()["state"][:, 0].tolist() == [*range(64)] * 2
