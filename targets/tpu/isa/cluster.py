"""The instructions of a matmul cluster. Counts of 0 mean 1."""

from collections.abc import Sequence

from kohaku_ir.targets.tpu.isa.fields import (
    FLIT_OPCODE,
    EncodingError,
    Format,
    Instruction,
    bit,
    bits,
    decode_flit,
    node_byte,
)

SIDE_A, SIDE_B = 0, 1
TRUE_ANCHOR = 40
"""The `anchor` of a true product. Each step below it doubles the GEMM's terms."""
TO_CORE_L1, TO_ACCUMULATOR = 0, 2
"""Values of `dbuf`."""
ACKNOWLEDGE = 1
"""The bit of `dflags` that makes the receiver acknowledge each burst."""
MAX_PEERS = 3

_ADDR = bits(251, 218, upper=(68, 63))
_COUNT = bits(217, 202)
_DESTINATION = {
    "dnode": bit(111),
    "dst_x": bits(110, 107),
    "dst_y": bits(106, 103),
    "dbuf": bits(102, 95),
    "dflags": bits(94, 87),
    "dack_x": bits(82, 79),
    "dack_y": bits(86, 83),
}

FILL = Format(
    "FILL",
    1,
    FLIT_OPCODE,
    addr=_ADDR,
    n=_COUNT,
    sel=bit(201),
    fbank=bit(112),
    eoff=bits(140, 133),
    preq=bit(141),
    peers=bits(167, 144),
    npeer=bits(143, 142),
)
GEMM = Format(
    "GEMM",
    2,
    FLIT_OPCODE,
    gm=bits(199, 192),
    gn=bits(191, 184),
    nk=bits(183, 176),
    acc=bit(200),
    anchor=bits(175, 168),
    abank=bit(114),
    aoff=bits(132, 125),
    bbank=bit(113),
    boff=bits(124, 117),
    emit=bit(116),
    addr=_ADDR,
    **_DESTINATION,
)
DRAIN = Format(
    "DRAIN",
    3,
    FLIT_OPCODE,
    addr=_ADDR,
    n=_COUNT,
    fuse=bit(115),
    **_DESTINATION,
    dmesh=bits(78, 77),
    dfin=bits(76, 69),
)

FORMATS = {form.code: form for form in (FILL, GEMM, DRAIN)}


def shared_with(peers: Sequence[tuple[int, int]]) -> dict[str, int]:
    """The fields of a FILL that is shared with the other clusters at `peers`."""
    if len(peers) > MAX_PEERS:
        raise EncodingError(f"FILL: at most {MAX_PEERS} peers can share a fetch, not {len(peers)}")
    return {"peers": sum(node_byte(peer) << 8 * i for i, peer in enumerate(peers)), "npeer": len(peers)}


def sent_to(unit: tuple[int, int], dbuf: int, ack: tuple[int, int] | None) -> dict[str, int]:
    """The fields of a DRAIN or emitting GEMM whose results go to `unit`, acknowledged to `ack`."""
    fields = {"dnode": 1, "dst_x": unit[0], "dst_y": unit[1], "dbuf": dbuf}
    return fields if ack is None else fields | {"dflags": ACKNOWLEDGE, "dack_x": ack[0], "dack_y": ack[1]}


def decode(payload: int) -> Instruction:
    return decode_flit(payload, FORMATS)


def disassemble(payload: int) -> str:
    return str(decode(payload))
