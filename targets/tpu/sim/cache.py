"""Kernels kept on disk between processes.

numba's own cache notices changes to one source file only, fails where it cannot write, and loads
damaged machine code. Here a kernel is one checksummed file, named after everything it depends on.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import compiler, serialize
from numba.core.caching import NullCache

from kohaku_ir.machine import mxfp7, ports
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.files import write_files
from kohaku_ir.targets.tpu import isa
from kohaku_ir.targets.tpu.sim.jit import entry_point

_CHECKSUM_BYTES = 32
_KEPT_VERSIONS = 8


def _source_digest() -> bytes:
    sources = [*Path(__file__).parent.rglob("*.py"), *Path(isa.__file__).parent.glob("*.py")]
    constants = [Path(mxfp7.__file__), Path(ports.__file__)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in [*sorted(sources), *constants])).digest()


# Taken as the sources are imported, so that it describes the code in memory.
_SOURCES = _source_digest()


def _folders() -> Iterator[Path]:
    """The places to try, best first. They hold code, so each must be the user's own."""
    user = os.getuid() if hasattr(os, "getuid") else None
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    places = [os.path.expanduser(os.environ.get("KOHAKU_IR_CACHE") or os.path.join(caches, "kohaku_ir"))]
    with contextlib.suppress(OSError):
        places.append(os.path.join(tempfile.gettempdir(), f"kohaku_ir-{user}"))
    # "~" stays as it is for a user who has no home.
    for folder in (Path(place) for place in places if not place.startswith("~")):
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = folder.stat()
        except OSError:
            continue
        if user is None or (status.st_uid == user and not status.st_mode & 0o002):
            yield folder


@functools.cache
def _announce() -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print("Compiling the simulator for this computer, once. It takes about 20 seconds.", file=sys.stderr)


class _KernelCache(NullCache):
    def __init__(self, name: str) -> None:
        self._name = name

    def _paths(self, context: Any) -> Iterator[Path]:
        tools = (sys.version, numba.__version__, np.__version__, context.codegen().magic_tuple())
        key = hashlib.sha256(_SOURCES + repr(tools).encode()).hexdigest()[:24]
        return (folder / f"{self._name}-{key}.kernel" for folder in _folders())

    def load_overload(self, signature: Any, context: Any) -> Any:
        for path in self._paths(context):
            with contextlib.suppress(OSError):
                stored = path.read_bytes()
                checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
                if hashlib.sha256(payload).digest() == checksum:
                    context.refresh()
                    return compiler.CompileResult._rebuild(context, *pickle.loads(payload))
        _announce()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        payload = serialize.dumps(result._reduce())
        for path in self._paths(result.target_context):
            with contextlib.suppress(KohakuError):
                write_files({path: hashlib.sha256(payload).digest() + payload})
                self._prune(path.parent)
                return

    def _prune(self, folder: Path) -> None:
        with contextlib.suppress(OSError):
            versions = sorted(folder.glob(f"{self._name}-*.kernel"), key=lambda path: path.stat().st_mtime)
            for path in versions[:-_KEPT_VERSIONS]:
                path.unlink()


def kernel(function: Callable[[int], None]) -> Callable[[int], None]:
    """A compiled function that Python calls with the address of the state."""
    dispatcher = entry_point(function)
    dispatcher._cache = _KernelCache(function.__name__)
    return dispatcher
