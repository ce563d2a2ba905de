"""Proves that a choreography ends, and gives the same bits, under every schedule. Part of `kir.verify`."""

from kohaku_ir.ir.verifier import PROOFS
from kohaku_ir.proof.calls import prove
from kohaku_ir.proof.certify import certify

PROOFS.append(prove)

__all__ = ["certify"]
