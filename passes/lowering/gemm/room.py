"""How one side of a cluster's L1 is shared out. Sizes may be arrays, with an element for each tiling."""

from typing import Literal, NamedTuple

import numpy as np

from kohaku_ir.machine import Machine
from kohaku_ir.passes.lowering.gemm.mappings import GemmMapping
from kohaku_ir.passes.lowering.gemm.signs import STEP_NUMBERS

Count = int | np.ndarray
FURTHER_PAGES = 2
"""Addends and the bias pass through the factor's ring. If pages stay in that, they get so many pages."""


class Room(NamedTuple):
    pages: np.ndarray
    """How many pages of the factor fit."""
    holds_tables: np.ndarray
    """The ones, the steps and the identity are fetched once, and not again for each tile."""
    has_further_ring: np.ndarray


def room_on(
    side: Literal["a", "b"],
    mapping: GemmMapping,
    groups: Count,
    page: Count,
    kept_pages: Count | None,
    machine: Machine,
) -> Room:
    """For a tile of so many groups on that side. `kept_pages` of the factor must be in L1 together."""
    identities = [addend.is_identity for addend in mapping.addends]
    if side == "a":
        tables, others = groups * int(mapping.needs_ones), bool(identities)
    else:
        steps = len(STEP_NUMBERS) if mapping.output == "signed" else 0
        tables = steps * groups + sum(identities) * identity_entries(groups)
        others = mapping.has_bias or not all(identities)

    def pages_beside(held: Count, passing: bool | np.ndarray) -> np.ndarray:
        """No page may lie in two banks. All else lies in the last."""
        bank = machine.bank_entries
        taken = held + np.where(passing & (kept_pages is not None), FURTHER_PAGES * groups, 0)
        return np.where(taken <= bank, (machine.l1_banks - 1) * (bank // page) + (bank - taken) // page, 0)

    holds = pages_beside(tables, others) >= (2 if kept_pages is None else kept_pages)
    passing = others | (~holds & (tables > 0))
    return Room(pages_beside(np.where(holds, tables, 0), passing), holds, passing & (kept_pages is not None))


def identity_entries(groups: Count) -> Count:
    """Each block of a residual takes a window of one table, 8 entries before that of the block before."""
    return groups + (groups - 1) // 8 * 8
