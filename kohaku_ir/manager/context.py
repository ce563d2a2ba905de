"""What a pass is given beside the module."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, cast, get_args

from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.machine import Machine
from kohaku_ir.module import Module
from kohaku_ir.support.errors import unknown
from kohaku_ir.support.plugins import load_plugins

T = TypeVar("T")

Precision = Literal["high", "fast"]

CostModel = Callable[[Module, Machine], int]
"""The cycles that a lowered module takes."""

_DEFAULT_COST_MODEL: list[CostModel] = []


def checked_precision(name: object) -> Precision:
    for known in get_args(Precision):
        if name == known:
            return cast(Precision, known)
    raise unknown("precision", name, get_args(Precision))


def register_cost_model(model: CostModel) -> CostModel:
    """Offer it to pipelines that run without a target, or for a target that has no model of its own."""
    _DEFAULT_COST_MODEL.append(model)
    return model


class Context:
    """The rewriter, the machine and the analyses of one run of a pipeline."""

    def __init__(
        self,
        module: Module,
        machine: Machine,
        instruments: Sequence[Any] = (),
        cost_model: CostModel | None = None,
        precision: Precision = "high",
    ) -> None:
        self.rewriter = Rewriter(module)
        self.machine = machine
        self.precision = precision
        """With "fast", a pass may round to MXFP7 once more where that saves cycles."""
        self.instruments = instruments
        self._cost_model = cost_model
        self._module = module
        self._analyses: dict[Callable[[Module], Any], Any] = {}
        self._version = module.version

    @property
    def cost_model(self) -> CostModel:
        """The target's, by which the search times its trials."""
        load_plugins()
        return self._cost_model or _DEFAULT_COST_MODEL[0]

    def analysis(self, analyse: Callable[[Module], T]) -> T:
        """`analyse(module)`, computed again only if the module has been edited since."""
        if self._version != self._module.version:
            self._analyses, self._version = {}, self._module.version
        if analyse not in self._analyses:
            self._analyses[analyse] = analyse(self._module)
        result: T = self._analyses[analyse]
        return result
