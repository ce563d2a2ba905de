import numpy as np
import pytest

from kohaku_ir.targets.cpu import memory

GUARD = 4096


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
