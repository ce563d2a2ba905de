import double_buffered_matmul
import multicast_matmul
import numpy as np
import pytest
import variable_length
from support.mutants import inputs_for, run_everywhere
from support.small_programs import load, running_totals, store, word

import kohaku_ir as kir
from kohaku_ir.layouts import Flat
from kohaku_ir.machine import mxfp7


def quantised(matrix):
    blocks = matrix.astype(np.float16).reshape(len(matrix), -1, 32)
    return mxfp7.dequantise(*mxfp7.quantise(blocks)).reshape(matrix.shape).astype(np.float64)


@pytest.mark.parametrize("build", [double_buffered_matmul.build, lambda: multicast_matmul.build(3)])
def test_a_matmul_is_that_of_the_quantised_operands(build):
    module = build()
    inputs = inputs_for(module)
    exact = quantised(inputs["a"].astype(np.float32)) @ quantised(inputs["b"].astype(np.float32)).T
    np.testing.assert_allclose(run_everywhere(module, inputs)["c"], exact, rtol=1e-3, atol=3e-3)


def test_one_executable_serves_every_admitted_count():
    module = variable_length.build(256)
    executable, inputs = kir.compile(module, "interp"), inputs_for(module)
    a, b = (quantised(inputs[name].astype(np.float32)) for name in "ab")
    for length, columns in ((1, 32), (32, 32), (33, 64), (256, 256)):
        result = executable.run(inputs | {"length": length})
        np.testing.assert_allclose(result["c"], a[:, :columns] @ b[:, :columns].T, rtol=1e-3, atol=3e-3)
    for length, message in ((0, "outside 1 to 256"), (257, "outside 1 to 256"), (2.5, "give it as int64")):
        with pytest.raises(kir.KohakuError, match=message):
            executable.run(inputs | {"length": length})


def test_a_state_lasts_from_run_to_run_and_a_lookup_is_checked_first():
    executable, x = kir.compile(running_totals(), "interp"), np.full((1, 16), 2.0)
    assert executable.run({"x": x, "row": 0})["totals"][:, 0].tolist() == [2.5, 1, 1]
    with pytest.raises(kir.KohakuError, match="'row' holds the index 3, outside a table of 3"):
        executable.run({"x": x, "row": 3})
    assert executable.run({"x": x, "row": -3})["totals"][:, 0].tolist() == [3.25, 1, 1]
    kir.certify(executable.module).recheck(executable.module)


def test_a_hang_that_is_run_anyway_says_who_waits_for_whom():
    program = kir.Choreography()
    y = program.tensor((3, 16), Flat())
    with program.section() as section:
        first, second = section.fifo("core0", 1, 1), section.fifo("core0", 1, 1)
        with section.engine("core0", "read") as e:
            for buffer in (first, first, second):
                load(e, None, 0, buffer)
        with section.engine("core0", "write") as e:
            for at, buffer in enumerate((second, first, first)):
                store(e, buffer, y, at)
    executable = kir.compile(program.finish({"y": y}), "interp", verify=False)
    with pytest.raises(kir.KohakuError, match=r"(?s)core0.read.*waits for core0.write.*waits for core0.read"):
        executable.run()


@pytest.mark.parametrize(("keep", "safe"), [(1, True), (2, False)])
def test_later_output_can_be_the_fence_of_a_write(keep, safe):
    program = kir.Choreography()
    x, y = program.input("x", (2, 16), Flat()), program.tensor((3, 16), Flat())
    with program.section() as section, section.engine("core0", "read") as e:
        buffer = section.fifo("core0", 1, 1)
        for at in range(2):
            load(e, x, at, buffer)
            store(e, buffer, y, at, landed=False)
        e.write_barrier(keep)
        e.reserve(buffer)
        e.read_tiles(y, word(0), buffer)
        e.read_barrier()
        e.push(buffer)
        store(e, buffer, y, 2)
    module = program.finish({"y": y})
    late = kir.compile(module, "interp", verify=False, transfers="late").run(inputs_for(module))["y"]
    assert np.array_equal(late[2], late[0]) == safe
    if not safe:
        with pytest.raises(kir.VerifyError, match="race"):
            kir.verify(module)
    else:
        kir.certify(module).recheck(module)


def test_an_unknown_scheduler_gets_a_suggestion():
    with pytest.raises(kir.KohakuError, match="did you mean 'reverse'"):
        kir.compile(variable_length.build(), "interp", scheduler="reversed")


def test_a_gradient_that_saturates_is_run_again_and_anything_else_warns():
    b = kir.Builder()
    module = b.finish({"y": b.mul(b.input("x", (4, 16)), 4000.0)})
    x = np.ones((4, 16))
    np.testing.assert_allclose(kir.compile(kir.grad(module), "interp").run({"x": x, "d_y": x})["d_x"], 4000)
    z = b.input("z", (4, 16))
    with pytest.warns(kir.KohakuWarning, match="saturated"):
        kir.compile(b.finish({"y": b.mul(z, z)}), "interp").run({"x": x, "z": 1000 * x})
