"""Writing files so that a failure leaves the old ones intact."""

import contextlib
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from kohaku_ir.errors import KohakuError


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write every file in full beside its place, and only then move them all in."""
    staged = {path: path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp") for path in contents}
    path = None
    try:
        for path, data in contents.items():
            if path.is_dir():
                raise IsADirectoryError(0, "it is a folder")
            staged[path].write_bytes(data)
        for path, temporary in staged.items():
            os.replace(temporary, path)
    except OSError as error:
        raise KohakuError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        for temporary in staged.values():
            with contextlib.suppress(OSError):
                temporary.unlink()
