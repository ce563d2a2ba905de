"""Writes down the runs on which a module's proof rests."""

import json
import math
from collections import Counter
from typing import Any

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.sections import invocations
from kohaku_ir.module import Module
from kohaku_ir.safety.certificate import Certificate, program_digest
from kohaku_ir.safety.proof.periods import Skip
from kohaku_ir.safety.proof.sections import ProvedRun, Sharing, body_of
from kohaku_ir.safety.verification import verify


def certify(module: Module) -> Certificate:
    """Verify the module, and return a proof of it that can be saved and checked again."""
    verify(module)
    numbers = {section: number for number, section in enumerate(module.walk(choreo.Section))}
    needed: dict[tuple[choreo.Section, Sharing], None] = {}
    for _, section, bindings, *_ in invocations(module):
        needed[section, body_of(section).sharing(bindings)] = None
    orders: dict[str, int] = {}
    proofs = []
    for section, sharing in needed:
        for run in body_of(section).runs(section, sharing):
            order = orders.setdefault(json.dumps(_order(section, run)), len(orders))
            key = {"section": numbers[section], "sharing": list(map(list, sharing))}
            proofs.append(
                key | {"trips": list(run.programs.trips.values()), "order": order} | _totals(section, run)
            )
    return Certificate(program_digest(module), list(map(json.loads, orders)), proofs)


def _order(section: choreo.Section, run: ProvedRun) -> list[Any]:
    numbers = {engine: number for number, engine in enumerate(section.engines)}
    return [each._asdict() if isinstance(each, Skip) else [numbers[each[0]], each[1]] for each in run.order]


def _totals(section: choreo.Section, run: ProvedRun) -> dict[str, Any]:
    rings, cells = run.programs.rings, run.programs.cells
    pushed: Counter[choreo.Fifo] = Counter()
    buffers, values = [], []
    for op in section.nested():
        if isinstance(op, choreo.Push):
            pushed[op.buffer] += op.pages * math.prod(loop.rounds(run.programs.trips) for loop in op.loops)
    for op in section.body:
        if isinstance(op, choreo.Fifo):
            buffers.append([pushed[op], rings[op].peak if op in rings else 0])
        elif isinstance(op, choreo.Semaphore):
            values += [cells[op, site].value if (op, site) in cells else op.init for site in op.sites]
    return {"buffers": buffers, "semaphores": values}
