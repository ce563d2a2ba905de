"""Writes the host's program into each section."""

from collections.abc import Iterator

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.builder import Program
from kohaku_ir.ir.affine import Index
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module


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
    for kind in (choreo.Compute, choreo.WriteTiles):
        for engine in engines:
            steps, total = _numbered(engine, kind)
            if total and engine.site not in paced and not section.trips:
                paced[engine.site] = steps, total
    ticks = max((total for _, total in paced.values()), default=0)
    lags = {
        site: ticks * before // paced[sender][1]
        for sender, before, site in _feeds(engines)
        if sender in paced
    }
    host = Program(choreo.Engine(choreo.HOST, "host"))
    done = rewriter.insert(choreo.Semaphore((choreo.HOST,)), before=engines[0])
    if paced:
        go = rewriter.insert(choreo.Semaphore(tuple(paced)), before=engines[0])
        for site, (steps, total) in paced.items():
            for step, number in steps:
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


def _numbered(engine: choreo.Engine, kind: type[Op]) -> tuple[list[tuple[Op, Index]], int]:
    """Each op of that class with how many of them run before it, and how many run in all."""
    ops = engine.nested()
    each: dict[Op | None, int] = dict.fromkeys(ops, 0)

    def total(op: Op) -> int:
        return each[op] * op.rounds(None) if isinstance(op, choreo.Loop) else int(isinstance(op, kind))

    for op in reversed(ops[1:]):
        each[op.parent] += total(op)
    before: dict[Op | None, Index] = {engine: 0}
    numbered = []
    for op in ops[1:]:
        number = before[op.parent]
        before[op.parent] = number + total(op)
        if isinstance(op, choreo.Loop):
            before[op] = number + op.counter * each[op]
        elif isinstance(op, kind):
            numbered.append((op, number))
    return numbered, each[engine]


def _feeds(engines: list[choreo.Engine]) -> Iterator[tuple[str, int, str]]:
    """A site that sends its results on, its computes before it first does, and the site that gets them."""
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
                yield engine.site, computes, buffer.site
