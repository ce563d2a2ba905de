"""What a pass is given beside the module."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.machine import Machine
from kohaku_ir.module import Module

T = TypeVar("T")


class Context:
    """The rewriter, the machine and the analyses of one run of a pipeline."""

    def __init__(self, module: Module, machine: Machine, instruments: Sequence[Any] = ()) -> None:
        self.rewriter = Rewriter(module)
        self.machine = machine
        self.instruments = instruments
        self._module = module
        self._analyses: dict[Callable[[Module], Any], Any] = {}
        self._version = module.version

    def analysis(self, analyse: Callable[[Module], T]) -> T:
        """`analyse(module)`, computed again only if the module has been edited since."""
        if self._version != self._module.version:
            self._analyses, self._version = {}, self._module.version
        if analyse not in self._analyses:
            self._analyses[analyse] = analyse(self._module)
        result: T = self._analyses[analyse]
        return result
