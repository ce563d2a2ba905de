"""All that the code generator makes of a module, and its form in a `.kexe` file."""

import operator
from typing import Any, NamedTuple

import attrs

from kohaku_ir.dialects import choreo
from kohaku_ir.module import Module
from kohaku_ir.targets.tpu.codegen.actions import CONSTANTS, Base, Indirection
from kohaku_ir.targets.tpu.codegen.rounds import Round
from kohaku_ir.targets.tpu.codegen.stream import Flit, Relocated

_FLIT_BITS = 256


class Use(NamedTuple):
    """Calls that agree in these run the same instructions on other addresses."""

    section: choreo.Section
    aliases: tuple[tuple[int, int], ...]
    trips: tuple[int, ...]


class Routine(NamedTuple):
    rounds: list[Round]
    unfenced: int
    """How many of the rounds do the work. The rest are the fence that makes its writes land."""
    constants: int
    """Its first word among the constants."""


@attrs.define
class Code:
    """Addresses are in words."""

    scratch: int
    constants_address: int
    constants: bytes = b""
    routines: dict[Use, Routine] = attrs.Factory(dict)

    def as_json(self, module: Module) -> dict[str, Any]:
        numbers = {section: number for number, section in enumerate(_sections(module))}
        routines = [
            {
                "section": numbers[use.section],
                "aliases": use.aliases,
                "trips": use.trips,
                "unfenced": routine.unfenced,
                "constants": routine.constants,
                "rounds": list(map(_round_as_json, routine.rounds)),
            }
            for use, routine in list(self.routines.items())
        ]
        return {
            "scratch": self.scratch,
            "constants_address": self.constants_address,
            "constants": self.constants.hex(),
            "routines": routines,
        }

    @staticmethod
    def from_json(saved: Any, module: Module) -> "Code":
        sections = _sections(module)
        scratch, constants_address = _integers([saved["scratch"], saved["constants_address"]])
        code = Code(scratch, constants_address, bytes.fromhex(saved["constants"]))
        for each in saved["routines"]:
            section = sections[each["section"]]
            aliases = tuple((first, shift) for first, shift in map(_integers, each["aliases"]))
            params = len(section.params)
            rounds = [_round_from_json(round_, params) for round_ in each["rounds"]]
            routine = Routine(rounds, *_integers([each["unfenced"], each["constants"]]))
            code.routines[Use(section, aliases, _integers(each["trips"]))] = routine
        return code


def _sections(module: Module) -> list[choreo.Section]:
    return [op for op in module.body if isinstance(op, choreo.Section)]


def _integers(values: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, values))


def _round_as_json(round_: Round) -> dict[str, Any]:
    steps = [(*step[:2], _flit_as_json(step[2])) if step[0] == "wr" else step for step in round_.steps]
    return {"flits": list(map(_flit_as_json, round_.flits)), "steps": steps}


def _round_from_json(saved: Any, params: int) -> Round:
    steps = [
        (kind, operator.index(rest[0]), _flit_from_json(rest[1], params))
        if kind == "wr"
        else (kind, *_integers(rest))
        for kind, *rest in saved["steps"]
    ]
    return Round([_flit_from_json(flit, params) for flit in saved["flits"]], steps)


def _flit_as_json(flit: Flit) -> Any:
    if isinstance(flit, int):
        return f"{flit:x}"
    return [f"{flit.value:x}", flit.low, flit.base.param, int(flit.word), *(flit.base.indirection or ())]


def _flit_from_json(saved: Any, params: int) -> Flit:
    if isinstance(saved, str):
        return int(saved, 16)
    low, param, word, *rest = _integers(saved[1:])
    indirection = Indirection(*rest) if rest else None
    if not (0 <= low < _FLIT_BITS and CONSTANTS.param <= param < params) or (
        indirection and not 0 <= indirection.param < params
    ):
        raise ValueError("an instruction's address has no tensor or no field")
    return Relocated(int(saved[0], 16), low, Base(param, indirection), word)
