"""`.kexe` files: a target with its options, a lowered module with its constants, and the target's code.

One is a ZIP archive of arrays, like an `.npz`. "manifest" holds JSON, "module" the text, and each other
member a large constant under its digest.
"""

import json
import os
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from kohaku_ir.archives import npz_bytes, read_npz
from kohaku_ir.compiler import Target, make_target
from kohaku_ir.errors import KohakuError, describe_exception
from kohaku_ir.executable import Executable
from kohaku_ir.files import write_files
from kohaku_ir.ir.records import fields_of, mistyped_field
from kohaku_ir.ir.verifier import verify, without_proofs
from kohaku_ir.machine import Machine
from kohaku_ir.text.parser import parse
from kohaku_ir.text.printer import large_constants

SUFFIX = ".kexe"
VERSION = 1


def kexe_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() != SUFFIX:
        raise KohakuError(f"an executable is saved as a {SUFFIX} file, not as {str(path)!r:.200}")
    return Path(path)


def save_executable(executable: Executable, path: str | os.PathLike[str]) -> None:
    path = kexe_path(path)
    if executable._target is None:
        raise KohakuError("only an executable from kir.compile or kir.load_executable can be saved")
    name, target = executable._target
    manifest = {"kexe": VERSION, "target": name, **_options(target), "code": executable._code()}
    try:
        texts = {"manifest": json.dumps(manifest, separators=(",", ":")), "module": str(executable.module)}
    except TypeError as error:
        raise KohakuError(f"the options or the code of target {name!r} cannot be saved: {error}") from error
    members = {key: np.frombuffer(text.encode(), np.uint8) for key, text in texts.items()}
    write_files({path: npz_bytes(members | large_constants(executable.module))})


def load_executable(path: str | os.PathLike[str]) -> Executable:
    """Read what `Executable.save` wrote. No pass runs, and no code from the file."""
    if not isinstance(path, str | os.PathLike):
        raise KohakuError(f"load_executable takes the path of a {SUFFIX} file, not {path!r:.80}")
    path = Path(path)
    members = read_npz(path, SUFFIX)
    if "manifest" not in members:
        raise KohakuError(f"{path} is not a {SUFFIX} file; `kohaku-ir compile` and exe.save write one")
    try:
        manifest = json.loads(members.pop("manifest").tobytes())
        if manifest["kexe"] != VERSION:
            raise KohakuError(
                f"it has version {manifest['kexe']!r:.20} of the format, and this kohaku_ir reads "
                f"version {VERSION}; upgrade it, or compile the model again"
            )
        machine = {"machine": _machine(manifest["machine"])} if "machine" in manifest else {}
        target = make_target(manifest["target"], **manifest["options"], **machine)
        module = parse(members.pop("module").tobytes().decode(), members, source=str(path))
        # It was proved when it was compiled, and the archive's checksums show that it is the same.
        with without_proofs():
            verify(module)
        executable = target.restore(module, manifest["code"])
    except KohakuError as error:
        raise KohakuError(f"cannot load {path}: {error}") from error
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise KohakuError(
            f"{path} is damaged ({describe_exception(error):.200}); compile it again"
        ) from error
    executable._target = manifest["target"], target
    return executable


def _options(target: Target) -> dict[str, Any]:
    """A machine is kept in full, since its name may be unknown, or mean another, where the file is read."""
    options = {name: getattr(target, name) for name in fields_of(type(target))}
    machine = options.pop("machine", None) and {"machine": attrs.asdict(target.hardware())}
    return {"options": options, **(machine or {})}


def _machine(fields: dict[str, Any]) -> Machine:
    given: dict[str, Any] = {
        name: tuple(map(tuple, value)) if isinstance(value, list) else value
        for name, value in dict(fields).items()
    }
    machine = Machine(**given)
    if fault := mistyped_field(machine):
        raise ValueError(fault)
    return machine
