"""Keeps a command from writing over a file that it reads, or over one of its outputs with another.

`support.files` reports each read and write here, so no command lists its inputs.
"""

import contextlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path

import attrs

from kohaku_ir.support.errors import KohakuError


@attrs.frozen
class _Command:
    inputs: list[Path] = attrs.Factory(list)
    outputs: list[Path] = attrs.Factory(list)
    own: set[Path] = attrs.Factory(set)
    """What it has written or is meant to rewrite. Reading these does not make them inputs."""


_command: ContextVar[_Command | None] = ContextVar("command", default=None)


class SharedOutputError(KohakuError):
    """Two outputs are one file."""


@contextlib.contextmanager
def guarding_inputs() -> Iterator[None]:
    """Within the block, a file that is read cannot be written."""
    token = _command.set(_Command())
    try:
        yield
    finally:
        _command.reset(token)


def note_input(path: Path) -> None:
    command = _command.get()
    if command and path not in command.own and path not in command.inputs:
        _refuse_inputs(command.outputs, [path])
        command.inputs.append(path)


def note_outputs(paths: Iterable[Path]) -> None:
    if command := _command.get():
        command.outputs.extend(paths)
        _refuse_shared(command.outputs)


def allow_rewriting(*paths: Path) -> None:
    if command := _command.get():
        command.own.update(paths)


def refuse_overwriting(paths: Sequence[Path]) -> None:
    _refuse_shared(paths)
    if command := _command.get():
        present = [path for path in paths if path not in command.own and os.path.exists(path)]
        _refuse_inputs(paths, command.inputs)
        _refuse_inputs(present, _imported_files() if present else [])


def _imported_files() -> list[Path]:
    """Plugins, and whatever they import, are read by Python itself."""
    specs = (getattr(module, "__spec__", None) for module in [*sys.modules.values()])
    return [Path(spec.origin) for spec in specs if spec and spec.has_location]


def _refuse_inputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    for output, read in itertools.product(outputs, inputs):
        if _same(output, read):
            what = "it" if output == read else f"it as {read}"
            raise KohakuError(f"cannot write {output}: this command reads {what}; choose another name")


def _refuse_shared(outputs: Iterable[Path]) -> None:
    for first, second in itertools.combinations(outputs, 2):
        if _same(first, second):
            what = "it" if first == second else f"it as {first}"
            raise SharedOutputError(
                f"cannot write {second}: another output takes {what}; choose another name"
            )


def _same(first: Path, second: Path) -> bool:
    try:
        return os.path.samefile(first, second)
    except OSError:
        return _place(first) == _place(second)
    except ValueError:  # a name with a null character is no file's
        return False


def _place(path: Path) -> tuple[str, str]:
    """Whatever the case of the suffix, since a new `model.npz` would be read in place of `model.NPZ`."""
    stem, suffix = os.path.splitext(os.path.realpath(path))
    return stem, suffix.lower()
