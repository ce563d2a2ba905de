"""`.kir` files, whose large constants are in an `.npz` of the same name."""

import contextlib
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

import numpy as np

from kohaku_ir.ir.module import BaseModule
from kohaku_ir.support.archives import npz_bytes, read_npz
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.files import companion, require_writable, write_files
from kohaku_ir.text.printer import large_constants, print_module


def save_module(module: BaseModule, path: str | os.PathLike[str]) -> None:
    path = Path(path)
    if path.suffix.lower() != ".kir":
        raise KohakuError(f"a module is saved as a .kir file, not as {str(path)!r}")
    constants, archive = large_constants(module), companion(path, ".npz")
    if constants:
        _refuse_to_overwrite_others(archive)
    beside = {archive: npz_bytes(constants)} if constants else {}
    write_files(beside | {path: print_module(module).encode()})


def _refuse_to_overwrite_others(path: Path) -> None:
    """`model.npz` is also a likely name for a user's own inputs."""
    require_writable(path)
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if not all(re.fullmatch(r"[0-9a-f]{24}\.npy", name) for name in archive.namelist()):
            raise KohakuError(
                f"the constants belong in {path}, which holds other arrays; choose another name"
            )


class ConstantsBeside(Mapping[str, np.ndarray]):
    """The constants of a `.kir` file. The `.npz` is opened only if the text names one."""

    def __init__(self, path: Path) -> None:
        self._path = companion(path, ".npz")

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        return read_npz(self._path)

    def __getitem__(self, digest: str) -> np.ndarray:
        return self._arrays[digest]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)
