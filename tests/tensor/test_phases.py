import numpy as np
import pytest
from support.scatter import random_geometry, scatter

import kohaku_ir as kir
from kohaku_ir.dialects.phase import AxisPhase, axis_phases


@pytest.mark.parametrize("seed", range(80))
def test_phases_match_a_scatter_loop(seed):
    d, w, geometry = random_geometry(seed)
    b = kir.Builder()
    module = b.finish({"dx": b.conv2d_input_grad(b.input("d", d.shape), w, *geometry)})
    for pipeline in ([], ["conv-grad-to-phases"]):
        exe = kir.compile(module, "reference", pipeline=pipeline)
        np.testing.assert_allclose(exe.run({"d": d})["dx"], scatter(d, w, *geometry), rtol=1e-6, atol=1e-6)
    assert not list(exe.module.walk("tensor.conv2d_input_grad"))


def test_known_phases():
    assert axis_phases(8, 3, 2, 1, 1) == [AxisPhase(0, 4, ((1, 0),)), AxisPhase(1, 4, ((2, 0), (0, 1)))]
    assert axis_phases(8, 1, 2, 0, 1) == [AxisPhase(0, 4, ((0, 0),)), AxisPhase(1, 4, ())]
    assert [(p.count, p.taps[0], len(p.taps)) for p in axis_phases(224, 7, 2, 3, 1)] == [
        (112, (5, -1), 3),
        (112, (6, -1), 4),
    ]


@pytest.mark.parametrize("kernel, jobs", [(1, 1), (3, 4), (4, 4)])
def test_no_inserted_zero_is_multiplied(kernel, jobs):
    b = kir.Builder()
    dx = b.conv2d_input_grad(
        b.input("d", (1, 2, 4, 4)), np.ones((2, 3, kernel, kernel)), (1, 3, 8, 8), 2, (kernel - 1) // 2
    )
    found = list(kir.Pipeline(["conv-grad-to-phases"]).run(b.finish({"dx": dx})).walk("phase.job"))
    assert len(found) == jobs
    assert (
        sum(job.y.count * job.x.count * len(job.y.taps) * len(job.x.taps) for job in found) == 16 * kernel**2
    )
