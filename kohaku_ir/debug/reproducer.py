"""One file that makes a pass fail again."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from kohaku_ir.machine import Machine
from kohaku_ir.manager.registry import Pass
from kohaku_ir.manager.running import Instrument
from kohaku_ir.module import Module
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.files import write_files
from kohaku_ir.text.printer import print_module


class Reproducer(Instrument):
    """When a pass fails, writes the module that it was given, constants and all, with the pass's name.

    `kohaku-ir opt PATH` then fails the same way. `flags` are further arguments that this command
    needs, such as `--load`; they are shown, never obeyed, as reading a file runs no code.
    """

    def __init__(self, path: str | os.PathLike[str], flags: Sequence[str] = ()) -> None:
        self._path, self._flags = Path(path), flags

    def start(self, module: Module, machine: Machine) -> None:
        self._machine, self._version = machine, -1

    def before(self, step: Pass, module: Module) -> None:
        if module.version != self._version:
            self._given, self._version = module.copy(), module.version

    def failed(self, step: Pass, error: KohakuError) -> None:
        command = shlex.join(["kohaku-ir", "opt", str(self._path), *self._flags])
        header = {
            "reproduce": command,
            "pipeline": step,
            "machine": self._machine.name,
            "dram-latency": self._machine.dram_latency,
        }
        lines = [f"// {key}: {' '.join(str(value).splitlines())}\n" for key, value in header.items()]
        text = "".join(lines) + print_module(self._given, embed=True)
        try:
            write_files({self._path: text.encode(errors="replace")})
        except KohakuError as failure:
            error.add_note(f"no reproducer was written: {failure}")
        else:
            error.add_note(f"reproduce: {command}")
