"""Reading files with clear errors, and writing them so that a failure leaves the old ones intact."""

import codecs
import contextlib
import itertools
import os
from collections.abc import Mapping
from pathlib import Path

from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.limits import limits
from kohaku_ir.support.overwriting import allow_rewriting, note_input, note_outputs, refuse_overwriting

_LFS_POINTER = b"version https://git-lfs"


def require_readable(path: Path) -> None:
    """Refuse a path that is missing, is no file, is empty or too large, or holds a Git LFS pointer."""
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise KohakuError(f"cannot read {path}: it is {'a folder' if path.is_dir() else 'not a file'}")
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except (OSError, ValueError) as error:
        raise KohakuError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    note_input(path)
    if not start:
        raise KohakuError(f"{path} is empty")
    if start == _LFS_POINTER:
        raise KohakuError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    limits.require("file_bytes", size, f"{path}, at {size} bytes,")


def read_text(path: Path) -> str:
    """A text file in UTF-8, or in UTF-16 with a byte-order mark, as Windows shells write it."""
    require_readable(path)
    raw = path.read_bytes()
    try:
        return raw.decode("utf-16" if raw[:2] in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise KohakuError(f"{path} is not a text file: line {line} is not UTF-8") from None


def companion(path: Path, suffix: str) -> Path:
    """The file of the same stem with `suffix`: in whatever case it exists, or else in lower case."""
    cases = itertools.product(*((letter, letter.upper()) for letter in suffix))
    spellings = (path.with_suffix("".join(letters)) for letters in cases)
    return next(filter(os.path.exists, spellings), path.with_suffix(suffix))


def require_writable(*paths: Path) -> None:
    """Refuse early the paths that `write_files` would refuse only after long work."""
    for path in paths:
        if os.path.isdir(path):
            raise KohakuError(f"cannot write {path}: it is a folder")
        if os.path.exists(path) and not os.path.isfile(path):
            raise KohakuError(f"cannot write {path}: it is not a file")
        if not os.path.isdir(path.parent):
            raise KohakuError(f"cannot write {path}: there is no folder {path.parent}")
    refuse_overwriting(paths)


def reserve_outputs(*paths: Path | None) -> None:
    """Name a command's outputs before it writes any. To read one of them is an error from then on."""
    named = [path for path in paths if path is not None]
    require_writable(*named)
    note_outputs(named)


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write every file in full beside its place, and only then move them all in."""
    require_writable(*contents)
    allow_rewriting(*contents)
    staged = {path: path.with_name(f".{path.name:.50}.{os.urandom(4).hex()}.tmp") for path in contents}
    try:
        for path, data in contents.items():
            staged[path].write_bytes(data)
        for path, temporary in staged.items():
            os.replace(temporary, path)
    except OSError as error:
        raise KohakuError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        for temporary in staged.values():
            with contextlib.suppress(OSError):
                temporary.unlink()
