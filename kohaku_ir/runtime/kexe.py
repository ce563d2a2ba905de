"""`.kexe` files: a target with its options, a lowered module with its constants, and the target's code.

One is a ZIP archive of arrays, like an `.npz`. "manifest" holds JSON, and "module" the text. "state0.high"
and the like hold the parts of each state that has changed, and each other member a constant under its digest.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kohaku_ir.ir.records import mistyped_field
from kohaku_ir.ir.verifier import check_form
from kohaku_ir.machine import Machine
from kohaku_ir.machine.hardware import stored_fields
from kohaku_ir.module import Module, parse
from kohaku_ir.support.archives import npz_bytes, read_npz
from kohaku_ir.support.errors import KohakuError, describe_exception
from kohaku_ir.support.files import write_files
from kohaku_ir.text.printer import large_constants

SUFFIX = ".kexe"
VERSION = 2
"""Version 2 adds state, steps that poll the counts of units, and a machine's bursts and what is in flight.

Code of version 1 is read as it is.
"""

T = TypeVar("T")


class Contents(NamedTuple):
    target: str
    options: dict[str, Any]
    """The target's. A machine is kept in full, since its name may mean another where the file is read."""
    module: Module
    code: Any
    state: dict[str, dict[str, np.ndarray]]
    """By name and part."""


def kexe_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() != SUFFIX:
        raise KohakuError(f"an executable is saved as a {SUFFIX} file, not as {str(path)!r:.200}")
    return Path(path)


def write_kexe(path: Path, contents: Contents) -> None:
    name, options, module, code, state = contents
    others = {key: value for key, value in options.items() if key != "machine"}
    machine = {"machine": stored_fields(options["machine"])} if options.get("machine") else {}
    manifest = {"kexe": VERSION, "target": name, "options": others, **machine, "code": code}
    if state:
        manifest["state"] = {key: list(parts) for key, parts in state.items()}
    try:
        texts = {"manifest": json.dumps(manifest, separators=(",", ":")), "module": str(module)}
    except TypeError as error:
        raise KohakuError(f"the options or the code of target {name!r} cannot be saved: {error}") from error
    members = {key: np.frombuffer(text.encode(), np.uint8) for key, text in texts.items()}
    for number, parts in enumerate(state.values()):
        members |= {f"state{number}.{part}": array for part, array in parts.items()}
    write_files({path: npz_bytes(members | large_constants(module))})


def read_kexe(path: Path, restore: Callable[[Contents], T]) -> T:
    """What `restore` makes of the file. If it fails, the file is blamed."""
    members = read_npz(path, SUFFIX)
    if "manifest" not in members:
        raise KohakuError(f"{path} is not a {SUFFIX} file; `kohaku-ir compile` and exe.save write one")
    try:
        manifest = json.loads(members.pop("manifest").tobytes())
        if manifest["kexe"] not in range(1, VERSION + 1):
            raise KohakuError(
                f"it has version {manifest['kexe']!r:.20} of the format, and this kohaku_ir reads "
                f"up to version {VERSION}; upgrade it, or compile the model again"
            )
        machine = {"machine": _machine(manifest["machine"])} if "machine" in manifest else {}
        state = {
            key: {part: members.pop(f"state{number}.{part}") for part in parts}
            for number, (key, parts) in enumerate(dict(manifest.get("state", {})).items())
        }
        module = parse(members.pop("module").tobytes().decode(), members, source=str(path))
        # It was proved when it was compiled, and the archive's checksums show that it is the same.
        check_form(module)
        return restore(
            Contents(manifest["target"], manifest["options"] | machine, module, manifest["code"], state)
        )
    except KohakuError as error:
        raise KohakuError(f"cannot load {path}: {error}") from error
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise KohakuError(
            f"{path} is damaged ({describe_exception(error):.200}); compile it again"
        ) from error


def _machine(fields: dict[str, Any]) -> Machine:
    given: dict[str, Any] = {
        name: tuple(map(tuple, value)) if isinstance(value, list) else value
        for name, value in dict(fields).items()
    }
    machine = Machine(**given)
    if fault := mistyped_field(machine):
        raise ValueError(fault)
    return machine
