"""Named arrays as `.npz` files: the same bytes every time, and no code run on loading."""

import contextlib
import io
import math
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.files import companion, require_readable
from kohaku_ir.support.limits import limits


def npy_bytes(array: np.ndarray) -> bytes:
    raw = io.BytesIO()
    np.save(raw, array, allow_pickle=False)
    return raw.getvalue()


def npz_bytes(arrays: Mapping[str, np.ndarray]) -> bytes:
    # np.savez stamps members with the time, and takes some names for its own arguments.
    raw = io.BytesIO()
    with zipfile.ZipFile(raw, "w") as archive:
        for key, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
    return raw.getvalue()


def json_and_npz(path: str | os.PathLike[str]) -> tuple[Path, Path]:
    """The two files of an exported program, from the name of either or from their stem."""
    path = Path(path)
    if not path.name:
        raise KohakuError(f"{str(path)!r} is not the name of a file, such as case.json")
    if path.suffix.lower() == ".json":
        return path, companion(path, ".npz")
    if path.suffix.lower() == ".npz":
        return companion(path, ".json"), path
    return json_and_npz(companion(path.with_name(f"{path.name}.json"), ".json"))


def read_npz(path: Path, kind: str = ".npz") -> dict[str, np.ndarray]:
    with _reading(path, kind), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        size = sum(member.file_size for member in members)
        limits.require("file_bytes", size, f"{path}, at {size} bytes when decompressed,")
        return {m.filename.removesuffix(".npy"): _read_array(archive.open(m), m.file_size) for m in members}


def read_npy(path: Path) -> np.ndarray:
    with _reading(path, ".npy"), path.open("rb") as file:
        return _read_array(file, path.stat().st_size)


@contextlib.contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    require_readable(path)
    try:
        yield
    except KohakuError:
        raise
    except Exception as error:  # zipfile and numpy's header parser raise a dozen kinds between them
        article = "an" if kind.startswith(".np") else "a"
        raise KohakuError(f"{path} is damaged or is not {article} {kind} file: {error!s:.200}") from error


def _read_array(file: IO[bytes], size: int) -> np.ndarray:
    # numpy would allocate whatever the header claims before it finds the data missing.
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which are never loaded")
    if math.prod(shape) * dtype.itemsize > size - file.tell():
        raise ValueError(f"it ends before its array of shape {shape} does")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)
