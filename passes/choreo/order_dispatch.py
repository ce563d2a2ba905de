"""Writes the host's program into each section."""

import itertools
from collections.abc import Iterator, Mapping

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.builder import Program
from kohaku_ir.ir.affine import Index
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module

_TILE_SHARES = 4096
"""Into so many shares a tile's time is cut, for the computes that work on it."""


@register_pass("order-dispatch")
def order_dispatch(module: Module, ctx: Context) -> None:
    """Have the host release every site's work in step, so that each round keeps all of them busy.

    Each compute waits for the semaphore `go`, which the host raises at every site in turn, by as much as
    that site has to do. A site that a cluster feeds runs one tile behind it. The host then waits for `done`.
    """
    for section in [op for op in module.body if isinstance(op, choreo.Section)]:
        if section.engines and not any(engine.kind == "host" for engine in section.engines):
            _add_host(section, ctx.rewriter)


def _add_host(section: choreo.Section, rewriter: Rewriter) -> None:
    engines = section.engines
    paced: dict[str, tuple[list[tuple[Op, Index]], int]] = {}
    feeds = list(_feeds(engines))
    landings = [buffer for _, _, buffer in feeds]
    for kind in () if section.trips else (choreo.Compute, choreo.WriteTiles):
        for engine in engines:
            steps: list[Op] = [op for op in engine.nested() if isinstance(op, kind)]
            if steps and engine.site not in paced:
                before, total = _numbered(
                    engine, _by_tile(engine, steps, landings) or dict.fromkeys(steps, 1)
                )
                paced[engine.site] = [(op, before[op]) for op in steps], total
    fed = {buffer.site for buffer in landings}
    for in_step in (fed, {sender for sender, _, _ in feeds}):
        # At one pace, so that their tiles change hands together. One with fewer tiles ends sooner.
        most = max((total for site, (_, total) in paced.items() if site in in_step), default=0)
        paced |= {site: (paced[site][0], most) for site in paced if site in in_step}
    ticks = max((total for site, (_, total) in paced.items() if site not in fed), default=1)
    lags = {
        buffer.site: ticks * before // paced[sender][1] for sender, before, buffer in feeds if sender in paced
    }
    host = Program(choreo.Engine(choreo.HOST, "host"))
    done = rewriter.insert(choreo.Semaphore((choreo.HOST,)), before=engines[0])
    if paced:
        go = rewriter.insert(choreo.Semaphore(tuple(paced)), before=engines[0])
        for site, (numbered, total) in paced.items():
            for step, number in numbered:
                rewriter.insert(
                    choreo.SemWait(go, number * ticks + lags.get(site, 0) * total + 1), before=step
                )
        with host.loops([ticks + max(lags.values(), default=0)]):
            # A site that lags must be rid of one tile before its feeder brings the next.
            for site in sorted(paced, key=lambda site: site not in lags):
                host.add(choreo.SemInc(go, site, paced[site][1]))
    for engine in engines:
        rewriter.insert(choreo.SemInc(done, choreo.HOST), into=engine)
    host.add(choreo.SemWait(done, len(engines)))
    rewriter.insert(host.engine, into=section)


def _by_tile(engine: choreo.Engine, steps: list[Op], landings: list[choreo.Fifo]) -> dict[Op, int]:
    """Weights by which each tile that it takes counts the same, however many steps follow it."""
    ops, weights = engine.nested(), dict[Op, int]()
    arrivals = [at for at, op in enumerate(ops) if isinstance(op, choreo.Push) and op.buffer in landings]
    for start, end in itertools.pairwise([*arrivals, len(ops)]):
        runs = {op: _runs(op) // _runs(ops[start]) for op in ops[start:end] if op in steps}
        share = _TILE_SHARES // max(1, sum(runs.values()))
        weights |= dict.fromkeys(runs, share) | {ops[start]: _TILE_SHARES - share * sum(runs.values())}
    return weights


def _runs(op: Op) -> int:
    count = 1
    while isinstance(op.parent, choreo.Loop):
        count, op = count * op.parent.rounds(None), op.parent
    return count


def _numbered(engine: choreo.Engine, weights: Mapping[Op, int]) -> tuple[dict[Op, Index], int]:
    """For each op, the weight of all that runs before it; and the weight of all that runs."""
    ops = engine.nested()
    each: dict[Op | None, int] = dict.fromkeys(ops, 0)

    def total(op: Op) -> int:
        return each[op] * op.rounds(None) if isinstance(op, choreo.Loop) else weights.get(op, 0)

    for op in reversed(ops[1:]):
        each[op.parent] += total(op)
    so_far: dict[Op | None, Index] = {engine: 0}
    before = {}
    for op in ops[1:]:
        before[op] = so_far[op.parent]
        so_far[op.parent] = before[op] + total(op)
        if isinstance(op, choreo.Loop):
            so_far[op] = before[op] + op.counter * each[op]
    return before, each[engine]


def _feeds(engines: list[choreo.Engine]) -> Iterator[tuple[str, int, choreo.Fifo]]:
    """A site that sends its results on, its computes before it first does, and the buffer that gets them."""
    for engine in engines:
        sends = [
            op for op in engine.nested() if isinstance(op, choreo.McastSend) and op.buffer.space == "virtual"
        ]
        if sends:
            computes = 0
            for op in engine.unroll({}):
                if op is sends[0]:
                    break
                computes += isinstance(op, choreo.Compute)
            for buffer in sends[0].group.receivers:
                yield engine.site, computes, buffer
