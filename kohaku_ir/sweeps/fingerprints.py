"""Digests of Python values that cover their code and all that it refers to.

A pickle will not do: it gives only the name of what can be imported, and differs between processes.
"""

import contextlib
import dis
import functools
import hashlib
import importlib
import site
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

_OURS = "kohaku_ir"
_CODE_FIELDS = (
    *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_exceptiontable", "co_flags"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount"),
)
_CLASS_CACHES = ("__slotnames__", "_abc_impl")
_IMMUTABLE_TYPE = 1 << 8


def fingerprint(value: object) -> str:
    """Equal only for values that behave alike. It raises if the value leads to one that cannot be pickled."""
    return _Walk().digest(value).hex()


def compiler_digest() -> bytes:
    """Of the source, since a checkout's version number stays the same while its passes are edited."""
    package = Path(__file__).parents[1]
    return _source_digest([package, package / "passes", package / "targets"])


class _Walk:
    def __init__(self) -> None:
        # The values are kept so that no other takes their ids.
        self._known: dict[int, tuple[object, bytes]] = {}
        self._open: list[int] = []
        self._sources: dict[str, bytes] = {}

    def digest(self, value: Any) -> bytes:
        if value is None or type(value) in (bool, int, float, complex, str):
            return hashlib.sha256(ascii(value).encode()).digest()
        if type(value) in (bytes, bytearray):
            return hashlib.sha256(b"bytes " + value).digest()
        if id(value) in self._open:
            return self.digest(["cycle", len(self._open) - self._open.index(id(value))])
        if id(value) not in self._known:
            self._open.append(id(value))
            parts = [*map(self.digest, self._parts(value))]
            self._open.pop()
            content = b"".join(sorted(parts) if type(value) in (set, frozenset) else parts)
            self._known[id(value)] = value, hashlib.sha256(type(value).__name__.encode() + content).digest()
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Iterable[object]:
        if type(value) in (list, tuple, set, frozenset):
            return value
        if type(value) is dict:
            return value.items()
        if isinstance(value, CodeType):
            return [getattr(value, field) for field in _CODE_FIELDS]
        if isinstance(value, CellType):
            with contextlib.suppress(ValueError):  # it is empty
                return [value.cell_contents]
            return []
        if isinstance(value, functools.cached_property):
            return [value.func]
        if isinstance(value, ModuleType):
            names = () if _is_installed(value.__name__) else sorted(vars(value))
            members = {name: vars(value)[name] for name in names if not name.startswith("__")}
            return value.__name__, self._source(value.__name__), members
        if isinstance(value, type | FunctionType):
            return self._definition(value)
        return self._instance(value)

    def _definition(self, value: type | FunctionType) -> Iterator[object]:
        yield from (value.__module__, value.__qualname__, self._source(value.__module__))
        is_global = _named(value.__module__, value.__qualname__) is value
        is_native = isinstance(value, type) and value.__flags__ & _IMMUTABLE_TYPE
        if is_native or (is_global and _is_installed(value.__module__)):
            return
        if isinstance(value, type):
            yield value.__bases__
            yield {name: member for name, member in sorted(vars(value).items()) if name not in _CLASS_CACHES}
        # What attrs writes follows from the fields, and holds a hash that differs between processes.
        elif not value.__code__.co_filename.startswith("<attrs generated"):
            yield value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, vars(value)
            if not _is_installed(value.__globals__.get("__name__")):
                yield from _used_by(value.__code__, value.__globals__)

    def _instance(self, value: Any) -> Iterator[object]:
        import cloudpickle

        reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):  # a global, such as a ufunc or a function under `functools.cache`
            home = getattr(value, "__module__", None)
            yield from (reduced, home, self._source(home), getattr(value, "__wrapped__", None))
        else:
            yield from ([*part] if isinstance(part, Iterator) else part for part in reduced)

    def _source(self, module: str | None) -> bytes:
        """Of the module's whole package, which is what a worker imports. Scripts reach it by value."""
        name = _top_level(module)
        if name in (_OURS, "__main__", *sys.stdlib_module_names):
            return b""
        if name not in self._sources:
            self._sources[name] = _source_digest(_places(name))
        return self._sources[name]


def _named(module: str, qualified_name: str) -> object:
    found: object = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found


def _used_by(code: CodeType, namespace: dict[str, Any]) -> Iterator[object]:
    """The globals that the code names, and the modules that it imports as it runs."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in namespace:
            yield step.argval, namespace[step.argval]
        elif step.opname == "IMPORT_NAME":
            name = "." * steps[at - 2].argval + step.argval
            with contextlib.suppress(ImportError):
                yield importlib.import_module(name, namespace.get("__package__"))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _used_by(inner, namespace)


def _top_level(module: str | None) -> str:
    # The module of a file given to `--load` is named by its path, dots and all.
    name = module or ""
    return name if name.startswith("<") else name.partition(".")[0]


def _places(package: str) -> list[Path]:
    members = vars(sys.modules[package]) if package in sys.modules else {}
    return [Path(place) for place in members.get("__path__") or [members.get("__file__")] if place]


def _is_installed(module: str | None) -> bool:
    """Such code is known by its name and source. The user's own may have changed since it was imported."""
    name = _top_level(module)
    if name == _OURS or name in sys.stdlib_module_names:
        return True
    if name == "__main__":  # a script, even under a runner that is installed
        return False
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    return any(place.is_relative_to(folder) for place in _places(name) for folder in folders)


def _source_digest(places: Iterable[Path]) -> bytes:
    files = {path for place in places for path in (place, *place.rglob("*.py")) if path.is_file()}
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).digest()
