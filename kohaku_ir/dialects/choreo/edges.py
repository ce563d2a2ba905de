"""Which ops of a section let which others go on: its edges in `module.graph`."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from kohaku_ir.dialects.choreo import steps
from kohaku_ir.ir.op import Op


def section_edges(programs: Iterable[tuple[str, Iterable[Op]]]) -> Iterator[tuple[Op, Op, str]]:
    """From each op that gives pages, room or a signal to each that may wait for it, in any round.

    `programs` holds each engine's site and its ops.
    """
    givers: defaultdict[tuple[str, Op, str], list[Op]] = defaultdict(list)
    takers: defaultdict[tuple[str, Op, str], list[Op]] = defaultdict(list)
    for site, ops in programs:
        for op in ops:
            match op:
                case steps.Push():
                    givers["data", op.buffer, "queue"].append(op)
                    takers["data", op.buffer, "multicast"].append(op)
                case steps.Wait():
                    takers["data", op.buffer, "queue"].append(op)
                case steps.Pop():
                    givers["capacity", op.buffer, ""].append(op)
                case steps.Reserve():
                    takers["capacity", op.buffer, ""].append(op)
                case steps.McastSend():
                    for buffer in op.group.receivers:
                        givers["data", buffer, "multicast"].append(op)
                case steps.SemInc():
                    givers["semaphore", op.semaphore, op.at].append(op)
                case steps.SemSet() if op.value:
                    givers["semaphore", op.semaphore, site].append(op)
                case steps.McastSetValid():
                    for buffer in op.group.receivers:
                        givers["semaphore", op.semaphore, buffer.site].append(op)
                case steps.Barrier():
                    givers["semaphore", op.group, ""].append(op)
                    takers["semaphore", op.group, ""].append(op)
                case steps.SemWait():
                    takers["semaphore", op.semaphore, site].append(op)
    for key, ops in givers.items():
        for giver, taker in itertools.product(ops, takers[key]):
            if giver is not taker:
                yield giver, taker, key[0]
