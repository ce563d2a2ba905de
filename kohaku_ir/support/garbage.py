"""Keeps Python's cycle collector out of work that makes many small objects."""

import contextlib
import gc
from collections.abc import Iterator

_RARE = 100_000
"""New objects between two collections."""


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Each collection would walk all of the module again. What became garbage meanwhile goes at the end."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def with_rare_collections() -> Iterator[None]:
    """For work so long that its garbage must go meanwhile. Python's default costs it a tenth of its time."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < _RARE:
        yield
        return
    gc.set_threshold(_RARE)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
