"""The search on machines that have more than the measured ones, and what it remembers."""

import numpy as np
import pytest

import kohaku_ir as kir
from kohaku_ir.machine import resolve_machine
from kohaku_ir.machine.keys import varied
from kohaku_ir.passes.plan.selection import Factor, cheapest


def cycles(build, shape, **keys):
    b = kir.Builder()
    module = b.finish({"y": build(b, b.input("x", shape))})
    return kir.compile(module, machine=varied(resolve_machine("6+4"), keys)).estimate().total_cycles


def test_a_fusion_takes_further_cores_only_if_they_help():
    def tanh(b, x):
        return b.tanh(x)

    fast = {"reads_in_flight": 8, "writes_in_flight": 8}
    assert cycles(tanh, (16, 32), cores=16) <= 1.03 * cycles(tanh, (16, 32))
    assert cycles(tanh, (256, 256), cores=8, **fast) < 0.8 * cycles(tanh, (256, 256), **fast)


@pytest.mark.parametrize(
    "keys",
    [{"core_burst_words": 8}, {"reads_in_flight": 4}, {"writes_in_flight": 4}, {"rows": 4, "core_ports": 4}],
)
def test_each_key_speeds_up_what_the_ports_limit(keys):
    def negated(b, x):
        return b.mul(x, -1)

    assert cycles(negated, (256, 256), **keys) < 0.75 * cycles(negated, (256, 256))


@pytest.mark.parametrize("size", [3, 20])
def test_a_selection_that_remembers_picks_as_a_fresh_one_does(size):
    """With 20 choices the tables are too large for it to be exact."""
    rng, earlier = np.random.default_rng(size), {}
    scopes = [tuple(rng.integers(8, size=2).tolist()) for _ in range(40)]
    factors = [Factor(scope, rng.random((size, size))) for scope in scopes]
    for changed in rng.integers(len(factors), size=20):
        factors[changed] = Factor(scopes[changed], 3 * rng.random((size, size)))
        assert cheapest([size] * 8, factors, earlier) == cheapest([size] * 8, factors)
