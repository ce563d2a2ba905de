"""Named arrays as `.npz` files: the same bytes every time, and no code run on loading."""

import io
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from kohaku_ir.errors import KohakuError


def npz_bytes(arrays: Mapping[str, np.ndarray]) -> bytes:
    # np.savez stamps members with the time, and takes some names for its own arguments.
    raw = io.BytesIO()
    with zipfile.ZipFile(raw, "w") as archive:
        for key, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
    return raw.getvalue()


def read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                for name in archive.namelist()
            }
    except OSError as error:
        raise KohakuError(f"cannot read {path}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, NotImplementedError, MemoryError) as error:
        raise KohakuError(f"{path} is damaged or is not an .npz file: {error}") from error
