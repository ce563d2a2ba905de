import attrs
import numpy as np
import pytest

from kohaku_ir.targets.cpu import costs, executable, memory
from kohaku_ir.targets.cpu.forms import kernel_of
from kohaku_ir.targets.cpu.host import this_host

GUARD = 4096


def hosts():
    """This processor, and each one with narrower vectors whose code it can execute."""
    host = this_host()
    narrower = [
        attrs.evolve(host, name="", features="+avx,+avx2,+fma", lanes=8, registers=16),
        attrs.evolve(host, name="", features="", lanes=4, registers=16, has_fma=False),
    ]
    return [host, *(each for each in narrower if each.lanes < host.lanes)]


def pytest_generate_tests(metafunc):
    """Every test runs at each vector width. A seeded one deals its seeds among them."""
    if "seed" not in metafunc.fixturenames:
        metafunc.parametrize("vector_width", hosts(), ids=lambda host: f"{host.lanes} lanes", indirect=True)


@pytest.fixture(autouse=True)
def vector_width(request, monkeypatch):
    if "seed" in request.fixturenames:
        # Tests vary their cases by small remainders of the seed, so the width goes by a quotient.
        host = hosts()[request.getfixturevalue("seed") // 4 % len(hosts())]
    else:
        host = request.param
    monkeypatch.setattr(executable, "this_host", lambda: host)


@pytest.fixture
def always_split(monkeypatch):
    """Threads cost nothing to wake, so that even a small shape is shared among them."""
    monkeypatch.setattr(costs, "LEAST_SHARED_WORK", 1)
    monkeypatch.setattr(costs, "WAKE", 0)
    kernel_of.cache_clear()
    yield
    kernel_of.cache_clear()


@pytest.fixture
def guards(monkeypatch):
    """Every buffer starts as NaNs, between guard bytes that must be intact when the test ends."""
    blocks = []
    allocate = memory.allocate

    def guarded(size):
        block = allocate(size + 2 * GUARD)
        block.fill(0xFF)
        blocks.append(block)
        return block[GUARD : GUARD + size]

    monkeypatch.setattr(memory, "allocate", guarded)
    monkeypatch.setattr(memory, "scratch", lambda size: memory.address(guarded(size)))
    yield
    for block in blocks:
        assert np.all(block[:GUARD] == 0xFF) and np.all(block[-GUARD:] == 0xFF)
