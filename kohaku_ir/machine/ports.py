"""What a memory port holds. A fence counts these places, so it does not depend on any timing."""

from kohaku_ir.support.integers import ceil_div

WRITE_SLOTS = 16
"""The bursts that a port holds, those in flight among them."""
PORT_FLITS = 60
"""A port takes no memory flit while this many reads, or this many flits of writes, wait in it."""


def held_words(burst: int) -> int:
    """The most words that a port has taken and not yet written, in bursts of a head and so many words."""
    return WRITE_SLOTS * burst + PORT_FLITS - ceil_div(PORT_FLITS, burst + 1)
