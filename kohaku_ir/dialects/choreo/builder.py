"""Writes sections op by op."""

import contextlib
from collections.abc import Iterable, Iterator

from kohaku_ir.dialects.choreo import steps
from kohaku_ir.dialects.choreo.access import Pattern
from kohaku_ir.dialects.choreo.control import Loop
from kohaku_ir.dialects.choreo.resources import Declaration, Fifo, Group, Param, Semaphore
from kohaku_ir.dialects.choreo.sections import Engine, Section
from kohaku_ir.ir.affine import Index
from kohaku_ir.ir.op import Op, OpT


class Program:
    """Appends to one engine."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._open: list[Op] = [engine]

    def add(self, *ops: Op) -> None:
        for op in ops:
            self._open[-1].body.append(op)

    @contextlib.contextmanager
    def loops(self, counts: Iterable[int]) -> Iterator[list[Index]]:
        """Nested loops, the outermost first, and their counters. One round needs no loop."""
        with contextlib.ExitStack() as nest:
            yield [0 if n == 1 else nest.enter_context(self.inside(Loop(n))).counter for n in counts]

    @contextlib.contextmanager
    def inside(self, loop: Loop) -> Iterator[Loop]:
        self.add(loop)
        self._open.append(loop)
        yield loop
        self._open.pop()


class Channel:
    """A group with the two semaphores of its handshake."""

    def __init__(self, group: Group, ready: Semaphore, valid: Semaphore) -> None:
        self.group, self.ready, self.valid = group, ready, valid

    def send(self, buffer: Fifo, discard: bool = False) -> list[Op]:
        """Once every receiver has room, send the page last filled."""
        return [
            steps.SemWait(self.ready, len(self.group.receivers), exact=True),
            steps.SemSet(self.ready),
            steps.McastSend(buffer, self.group, discard=discard),
            steps.Flush(),
            steps.McastSetValid(self.valid, self.group),
        ]

    def receive(self, buffer: Fifo) -> list[Op]:
        """Take one page and push it."""
        return [
            steps.Reserve(buffer),
            steps.SemSet(self.valid),
            steps.SemInc(self.ready, self.group.sender),
            steps.SemWait(self.valid, 1, exact=True),
            steps.Push(buffer),
        ]


def read(tensor: Param | None, pattern: Pattern, buffer: Fifo) -> list[Op]:
    """Fill one page, ready to be pushed or sent."""
    return [steps.Reserve(buffer), steps.ReadTiles(tensor, pattern, buffer), steps.ReadBarrier()]


class SectionBuilder:
    """Collects declarations and programs in any order."""

    def __init__(self) -> None:
        self._declarations: list[Op] = []
        self._programs: dict[tuple[str, str], Program] = {}

    def declare(self, declaration: OpT) -> OpT:
        assert isinstance(declaration, Declaration)
        self._declarations.append(declaration)
        return declaration

    def channel(self, sender: str, receivers: Iterable[Fifo]) -> Channel:
        group = self.declare(Group(sender, tuple(receivers)))
        ready = self.declare(Semaphore((sender,)))
        valid = self.declare(Semaphore(tuple(buffer.site for buffer in group.receivers)))
        return Channel(group, ready, valid)

    def program(self, site: str, kind: str) -> Program:
        if (site, kind) not in self._programs:
            self._programs[site, kind] = Program(Engine(site, kind))  # type: ignore[arg-type]
        return self._programs[site, kind]

    def finish(self) -> Section:
        section = Section()
        engines = [program.engine for program in self._programs.values() if program.engine.body.first]
        for op in (*self._declarations, *engines):
            section.body.append(op)
        return section
