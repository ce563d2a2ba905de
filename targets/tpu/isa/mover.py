"""The memory mover's registers. A format's `code` is its offset in the agent's control window."""

from kohaku_ir.targets.tpu.isa.fields import EncodingError, Format, Instruction, bit, bits

COPY, GATHER, RANDOM, FILL = 0, 2, 3, 4
"""Values of `mode`."""
SOURCE, DESTINATION = 0, 1
"""Values of `side`."""
DIMENSIONS = 6
MAX_INDICES = 2048

CONTROL = Format(
    "CONTROL", 0x800, None, mode=bits(2, 0), width=bits(4, 3), bursts=bit(11), cap=bits(15, 13), start=bit(16)
)
HEADER = Format("HEADER", 0x810, None, side=bit(0), base=bits(43, 4), dims=bits(46, 44))
DIMENSION = Format(
    "DIMENSION", 0x818, None, side=bit(0), dim=bits(3, 1), count=bits(19, 4), stride=bits(51, 20, signed=True)
)
"""Dimension 0 is the outermost. It is stored by the COMMIT that follows."""
COMMIT = Format("COMMIT", 0x820, None, axis=bits(1, 0), step=bits(17, 2, signed=True))
"""`axis` is 1 or 2, or 0 for none."""
BOUND = Format(
    "BOUND", 0x828, None, side=bit(0), axis=bit(1), start=bits(17, 2, signed=True), extent=bits(33, 18)
)
"""Here `axis` is 0 for axis 1. An `extent` of 0 is unbounded."""
INDICES = Format("INDICES", 0x830, None, addr=bits(39, 0), count=bits(55, 40))
SEED = Format("SEED", 0x838, None, low=bits(31, 0), high=bits(63, 32))
PATTERN = Format("PATTERN", 0x840, None, pattern=bits(31, 0))
ROWS = Format("ROWS", 0x850, None, pitch=bits(31, 0), words=bits(47, 32))
STATUS = Format("STATUS", 0x078, None, busy=bit(0), fault=bits(7, 4), bursts=bits(23, 8), done=bits(63, 40))
"""Read only. `done` counts the commands finished without a fault since reset."""

FORMATS = {
    form.code: form for form in (CONTROL, HEADER, DIMENSION, COMMIT, BOUND, INDICES, SEED, PATTERN, ROWS)
}


def write_step(register: Format, /, **fields: int) -> list[str | int]:
    """The step of a round that writes one register."""
    return ["wr", register.code, f"{register(**fields):x}"]


def poll_step(done: int | None = None) -> list[str | int]:
    """The step that waits until the mover is idle and, if given, has finished `done` commands since reset."""
    if done is None:
        return ["poll", STATUS.code, "0", f"{STATUS(busy=1):x}"]
    counts = STATUS.fields["done"].values
    want, mask = STATUS(done=done % len(counts)), STATUS(busy=1, done=counts[-1])
    return ["poll", STATUS.code, f"{want:x}", f"{mask:x}"]


def decode(offset: int, value: int) -> Instruction:
    if offset not in FORMATS:
        raise EncodingError(f"the mover has no register to write at offset {offset:#x}")
    return FORMATS[offset].decode(value)


def disassemble(offset: int, value: int) -> str:
    return str(decode(offset, value))
