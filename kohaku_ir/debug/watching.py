"""Instruments that show or keep what each pass did."""

import difflib
import sys
import time
from collections import Counter
from collections.abc import Collection
from typing import TextIO

import attrs

from kohaku_ir.machine import Machine
from kohaku_ir.manager.registry import Pass
from kohaku_ir.manager.running import Instrument
from kohaku_ir.module import Module

ALL = "all"


def text_diff(before: str, after: str) -> list[str]:
    """The hunks of a unified diff."""
    return list(difflib.unified_diff(before.splitlines(), after.splitlines(), n=2, lineterm=""))[2:]


class PrintIR(Instrument):
    """Prints the module before or after the passes of those names, or "all".

    `changed` prints it after each pass that changed it, and `diff` prints only the changes.
    """

    def __init__(
        self,
        *,
        before: Collection[str] = (),
        after: Collection[str] = (),
        changed: bool = False,
        diff: bool = False,
        file: TextIO | None = None,
    ) -> None:
        self._before, self._after = (
            [names] if isinstance(names, str) else names for names in (before, after)
        )
        self._changed, self._diff, self._file = changed, diff, file
        self._text = ""

    def start(self, module: Module, machine: Machine) -> None:
        self._text = str(module) if self._changed or self._diff else ""

    def before(self, step: Pass, module: Module) -> None:
        if step.name in self._before or ALL in self._before:
            self._print(f"before {step}", str(module))

    def after(self, step: Pass, module: Module) -> None:
        previous, self._text = self._text, self._text and str(module)
        if step.name in self._after or ALL in self._after or (self._changed and previous != self._text):
            self._print(f"after {step}", self._text or str(module))
        if self._diff and previous != self._text:
            self._print(f"changed by {step}", "\n".join([*text_diff(previous, self._text), ""]))

    def _print(self, heading: str, text: str) -> None:
        print(f"// ---- {heading} ----\n{text}", file=self._file or sys.stderr)


@attrs.frozen
class PassStatistics:
    name: str
    seconds: float
    """The time of the pass and of verifying after it."""
    changed: bool
    before: Counter[str]
    """The number of ops of each name before the pass."""
    after: Counter[str]

    @property
    def difference(self) -> dict[str, int]:
        """The names whose counts changed, and by how much."""
        changes = {name: self.after[name] - self.before[name] for name in sorted(self.before | self.after)}
        return {name: change for name, change in changes.items() if change}


class Statistics(Instrument):
    """Keeps the time and op counts of each pass in `passes`. List it last to time only the passes."""

    def __init__(self) -> None:
        self.passes: list[PassStatistics] = []

    def start(self, module: Module, machine: Machine) -> None:
        self.passes = []
        self._counts = Counter(op.name for op in module.walk())

    def before(self, step: Pass, module: Module) -> None:
        self._version, self._started = module.version, time.perf_counter()

    def after(self, step: Pass, module: Module) -> None:
        seconds = time.perf_counter() - self._started
        before, self._counts = self._counts, Counter(op.name for op in module.walk())
        self.passes.append(
            PassStatistics(str(step), seconds, module.version != self._version, before, self._counts)
        )


class Snapshots(Instrument):
    """Keeps in `modules` the input and a copy after each pass, as (name, module).

    A pass that changed nothing shares the copy before it.
    """

    def __init__(self) -> None:
        self.modules: list[tuple[str, Module]] = []

    def start(self, module: Module, machine: Machine) -> None:
        self.modules = [("input", module.copy())]
        self._version = module.version

    def after(self, step: Pass, module: Module) -> None:
        self.modules.append(
            (step.name, self.modules[-1][1] if module.version == self._version else module.copy())
        )
        self._version = module.version
