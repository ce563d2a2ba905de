"""The agent's registers that a round can poll. A format's `code` is its offset in the control window."""

from kohaku_ir.targets.tpu.isa.fields import EncodingError, Format, bit, bits, node_byte

QUEUE_INSTRUCTIONS = 512
"""The unfinished instructions that a unit can hold."""
COUNT_BITS = 16

KICK_STATUS = Format("KICK_STATUS", 0x58, None, sending=bit(0))
NODE_STATUS = Format("NODE_STATUS", 0x1000, None, count=bits(23, 8))
"""One for each node; see `status_offset`. `count` is its completions since reset, modulo 65536."""
COUNT_MASK = NODE_STATUS(count=(1 << COUNT_BITS) - 1)


def status_offset(node: tuple[int, int]) -> int:
    return NODE_STATUS.code + 8 * node_byte(node)


def sent_step() -> list[str | int]:
    """The step that waits until the last kick has been sent, which frees the staging slots."""
    return ["poll", KICK_STATUS.code, "0", f"{KICK_STATUS(sending=1):x}"]


def count_step(node: tuple[int, int], count: int) -> list[str | int]:
    """The step that waits until the node has reported exactly `count` completions since reset."""
    want = NODE_STATUS(count=count % (1 << COUNT_BITS))
    return ["poll", status_offset(node), f"{want:x}", f"{COUNT_MASK:x}"]


def bit_step(node: tuple[int, int], position: int, value: int = 1) -> list[str | int]:
    """The step that waits until one bit of the node's count is `value`. The node may run on."""
    if not 0 <= position < COUNT_BITS or value not in (0, 1):
        raise EncodingError(f"a count has bits 0 to {COUNT_BITS - 1}, and bit {position} cannot be {value}")
    want, mask = NODE_STATUS(count=value << position), NODE_STATUS(count=1 << position)
    return ["poll", status_offset(node), f"{want:x}", f"{mask:x}"]
