"""The flits of a vector core: they load its program, set its descriptors and run it."""

from kohaku_ir.targets.tpu.isa import vector
from kohaku_ir.targets.tpu.isa.fields import (
    FLIT_OPCODE,
    EncodingError,
    Format,
    Instruction,
    bits,
    decode_flit,
)

NOP = 0
DIMENSIONS = 4

_PC = bits(251, 243)
_WHICH = {"desc": bits(251, 249), "field": bits(248, 246)}

IMEM = Format("IMEM", 1, FLIT_OPCODE, pc=_PC, word=bits(31, 0))
DESC_BASE = Format("DESC", 2, FLIT_OPCODE, **_WHICH, base=bits(245, 212, upper=(68, 63)))
"""With `field` 0."""
DESC_DIM = Format("DESC", 2, FLIT_OPCODE, **_WHICH, stride=bits(245, 228, signed=True), bound=bits(227, 212))
"""With `field` 1 to 4, for dimensions 0 (the fastest) to 3."""
RUN = Format("RUN", 3, FLIT_OPCODE, pc=_PC)

FORMATS = {form.code: form for form in (IMEM, DESC_BASE, RUN)}


def set_base(desc: int, base: int) -> int:
    return DESC_BASE(desc=desc, base=base)


def set_dimension(desc: int, dimension: int, stride: int, bound: int) -> int:
    if not 0 <= dimension < DIMENSIONS:
        raise EncodingError(f"DESC: dimension {dimension} is outside 0 to {DIMENSIONS - 1}")
    return DESC_DIM(desc=desc, field=dimension + 1, stride=stride, bound=bound)


def decode(payload: int) -> Instruction:
    instruction = decode_flit(payload, FORMATS)
    if instruction.format is DESC_BASE and instruction["field"]:
        return DESC_DIM.decode(payload)
    return instruction


def disassemble(payload: int) -> str:
    instruction = decode(payload)
    if instruction.format is IMEM:
        word = instruction["word"]
        return f"IMEM [{instruction['pc']}] = {word:#010x} ({vector.disassemble(word)})"
    if instruction.format is DESC_BASE:
        return f"DESC D{instruction['desc']} base={instruction['base']:#x}"
    if instruction.format is DESC_DIM:
        desc, field, stride, bound = instruction.values.values()
        return f"DESC D{desc} dim{field - 1} stride={stride} bound={bound}"
    return f"RUN pc={instruction['pc']}" if instruction.format is RUN else str(instruction)
