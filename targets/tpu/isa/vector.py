"""The 32-bit words of a vector program."""

from collections.abc import Iterable

from kohaku_ir.targets.tpu.isa.fields import Format, Instruction, bit, bits

FROM_V, FROM_S, FROM_CHAIN, FROM_K = range(4)
"""Operand sources, for `sa`, `sb` and `sc`."""
FP16, FP32 = 1, 2
"""Values of `type`."""
FLAT, D2, D4, TREE = range(4)
"""Modes, for the `va` of SETMD."""
ALWAYS, WHERE_SET, WHERE_CLEAR = range(3)
"""Values of `pm`."""
RED_SUM, RED_MAX, RED_MIN, RED_SUMSQ, RED_DOT, RED_EXPSUM, RED_ANY, RED_ALL = range(8)
"""Kinds of reduction, for the `vc` of RED."""

OPCODE = bits(31, 27)
GENERAL_FIELDS = {
    "vd": bits(20, 17),
    "sa": bits(26, 25),
    "va": bits(16, 13),
    "sb": bits(24, 23),
    "vb": bits(12, 9),
    "sc": bits(22, 21),
    "vc": bits(8, 5),
    "pr": bits(4, 3),
    "pm": bits(2, 1),
}
_TYPE = bits(26, 24)
_DESC = bits(23, 21)
_L1_ACCESS = {"type": _TYPE, "desc": _DESC, "reg": GENERAL_FIELDS["vd"], "offset": bits(13, 0, signed=True)}
_WALK = {"desc": _DESC, "first": bits(8, 0)}


def _general(name: str, code: int) -> Format:
    return Format(name, code, OPCODE, **GENERAL_FIELDS)


MOV = _general("MOV", 0)
NEG = _general("NEG", 1)
ABS = _general("ABS", 2)
ADD = _general("ADD", 3)
SUB = _general("SUB", 4)
MUL = _general("MUL", 5)
FMA = _general("FMA", 6)
FNMA = _general("FNMA", 7)
MAX = _general("MAX", 8)
MIN = _general("MIN", 9)
SEL = _general("SEL", 10)
CMPLT = _general("CMPLT", 11)
CMPGT = _general("CMPGT", 12)
CMPEQ = _general("CMPEQ", 13)
EXP2 = _general("EXP2", 14)
LOG2 = _general("LOG2", 15)
INV = _general("INV", 16)
RSQRT = _general("RSQRT", 17)
CVT = Format("CVT", 18, OPCODE, type=_TYPE, vd=GENERAL_FIELDS["vd"], va=GENERAL_FIELDS["va"])
RED = _general("RED", 19)
LD = Format("LD", 20, OPCODE, **_L1_ACCESS)
ST = Format("ST", 21, OPCODE, **_L1_ACCESS)
BCAST = _general("BCAST", 22)
SHUF = _general("SHUF", 23)
SETVL = _general("SETVL", 24)
SETMD = _general("SETMD", 25)
SETI = _general("SETI", 26)
LOOP = _general("LOOP", 27)
BAR = _general("BAR", 28)
FILL = Format("FILL", 29, OPCODE, **_WALK)
DRAIN = Format(
    "DRAIN",
    30,
    OPCODE,
    **_WALK,
    to_unit=bit(24),
    x=bits(20, 17),
    y=bits(16, 13),
    buffer=bits(12, 9),
    ack=bit(25),
)
HALT = _general("HALT", 31)

IMMEDIATE = Format("IMMEDIATE", 0, None, value=bits(23, 0))
"""The word after a SETI."""
UNIT_BASE = Format("UNIT_BASE", 0, None, first=bits(15, 0), ack_node=bits(23, 16), mesh=bits(33, 24))
"""The base of the descriptor of a DRAIN to a unit."""

ALU_OPERANDS = {
    **dict.fromkeys((MOV, NEG, ABS, EXP2, LOG2, INV, RSQRT), "a"),
    **dict.fromkeys((MUL, MAX, MIN, CMPLT, CMPGT, CMPEQ), "ab"),
    **dict.fromkeys((ADD, SUB), "ac"),
    **dict.fromkeys((FMA, FNMA, SEL), "abc"),
}
"""The operand slots that each ALU opcode reads."""
COMPARES = (CMPLT, CMPGT, CMPEQ)
_OTHERS = (CVT, RED, LD, ST, BCAST, SHUF, SETVL, SETMD, SETI, LOOP, BAR, FILL, DRAIN, HALT)
FORMATS = {form.code: form for form in (*ALU_OPERANDS, *_OTHERS)}

_MODES = ("FLAT", "D2", "D4", "TREE")
_REDUCTIONS = ("SUM", "MAX", "MIN", "SUMSQ", "DOT", "EXPSUM", "ANY", "ALL")


def decode(word: int) -> Instruction:
    return FORMATS[OPCODE.read(word)].decode(word)


def _alu_text(instruction: Instruction) -> str:
    form, f = instruction.format, instruction.values
    operands = ", ".join(
        (f"V{f['v' + slot]}", f"S{f['v' + slot]}", "chain", f"K{f['v' + slot] % 4}")[f["s" + slot]]
        for slot in ALU_OPERANDS[form]
    )
    if form in COMPARES:
        return f"{form.name} P{f['pr']} = {operands}"
    predicate = f" where {'' if f['pm'] == WHERE_SET else 'not '}P{f['pr']}" if f["pm"] else ""
    return f"{form.name} V{f['vd']} = {operands}{predicate}"


def disassemble(word: int) -> str:
    instruction = decode(word)
    form, f = instruction.format, instruction.values
    if form in ALU_OPERANDS:
        return _alu_text(instruction)
    kind = {FP16: "FP16", FP32: "FP32"}.get(f.get("type", 0), f"type{f.get('type')}")
    match form.name:
        case "LD" | "ST":
            operands = f"V{f['reg']}, {kind}, D{f['desc']}{f['offset']:+}"
        case "CVT":
            operands = f"V{f['vd']} = V{f['va']}, {kind}"
        case "RED":
            operands = f"S{f['vd']} = {_REDUCTIONS[f['vc'] % 8]} V{f['va']}, V{f['vb']}"
        case "BCAST":
            operands = f"V{f['vd']} = S{f['va']}" if f["sa"] == FROM_S else f"S{f['vd']} = V{f['va']}"
        case "SHUF":
            operands = f"V{f['vd']} = V{f['va']} by S{f['vb']}"
        case "SETVL":
            operands = f"S{f['va']}"
        case "SETMD":
            operands = _MODES[f["va"] % 4]
        case "SETI":
            operands = "K3" if f["sa"] == FROM_K else f"S{f['vd']}"
        case "LOOP":
            operands = f"{f['vb']} words, S{f['va']} times"
        case "DRAIN" if f["to_unit"]:
            operands = f"L1[{f['first']}] to ({f['x']},{f['y']}), D{f['desc']}{', ack' if f['ack'] else ''}"
        case "FILL" | "DRAIN":
            operands = f"L1[{f['first']}], D{f['desc']}"
        case _:
            return form.name
    return f"{form.name} {operands}"


def disassemble_program(words: Iterable[int]) -> list[str]:
    """One line for each word, so that a line's index is its address."""
    lines = []
    is_immediate = False
    for word in words:
        lines.append(f"  = {IMMEDIATE.decode(word)['value']:#08x}" if is_immediate else disassemble(word))
        is_immediate = not is_immediate and OPCODE.read(word) == SETI.code
    return lines
