"""Vector clocks in their plainest form, and how a re-check fails."""

import math

from kohaku_ir.support.errors import KohakuError

Clock = list[int]
"""For each engine, how many of its ops are known to be over."""


class CertificateError(KohakuError):
    """A certificate does not prove a module safe."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise CertificateError(f"the certificate fails its re-check: {otherwise}")


class Mark:
    """Something that is over once an engine has run so many ops."""

    def __init__(self, engine: int, ops: float = math.inf) -> None:
        self.engine, self.ops = engine, ops

    def before(self, clock: Clock) -> bool:
        return self.ops <= clock[self.engine]
