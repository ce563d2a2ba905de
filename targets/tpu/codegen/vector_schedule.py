"""Orders a kernel's nodes and gives them registers.

L1 holds only FP16, so nothing is spilled: a value that loses its register is computed again.
"""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.integers import ceil_div
from kohaku_ir.targets.tpu.codegen.vector_select import Node
from kohaku_ir.targets.tpu.isa import vector

_MOVES = (vector.LD, vector.ST, vector.SHUF)
_LOOK_AHEAD = 64
_MOST_GROWTH = 8


class Operation(NamedTuple):
    """A node whose int operands are registers."""

    node: Node
    register: int


def schedule(nodes: Sequence[Node], carried: Sequence[int | float], room: int) -> list[Node]:
    """An order that needs at most `room` registers. Accumulator `j` ends with the value `carried[j]`."""
    # Through copies, so that no accumulator is overwritten before all have been read.
    nodes = [*nodes, *(Node(vector.MOV, (value,)) for value in carried if len(carried) > 1)]
    finals = range(len(nodes) - len(carried), len(nodes)) if len(carried) > 1 else carried
    ends = [
        Node(vector.MOV, (value,), -1 - j)
        for j, value in enumerate(finals)
        if not (type(value) is int and nodes[value] == Node(None, (), j))
    ]
    return _grouped(_within_registers([*nodes, *ends], room), room)


def allocate(sequence: list[Node], free: range, passes: int) -> list[list[Operation]]:
    """The operations once for each of the `passes` that can run interleaved, in registers of its own.

    Accumulator `j` lives in register `j`, below the `free` ones.
    """
    needed = max([1, *_pressures(sequence, range(len(sequence)), _uses(sequence), 0)])
    rounds = ceil_div(passes, max(1, len(free) // needed))
    copies = ceil_div(passes, rounds)
    return [_allocated(sequence, free[copy::copies]) for copy in range(copies)]


def _uses(sequence: list[Node]) -> Counter[int]:
    return Counter(value for node in sequence for value in set(node.values))


def _defines(node: Node) -> bool:
    """Whether it takes one of the free registers."""
    return node.form not in (None, vector.ST) and not _is_end(node)


def _is_end(node: Node) -> bool:
    return node.form is vector.MOV and isinstance(node.detail, int) and node.detail < 0


def _renumbered(node: Node, numbers: dict[int, int]) -> Node:
    return node._replace(operands=tuple(numbers[v] if type(v) is int else v for v in node.operands))


def _within_registers(nodes: Sequence[Node], room: int) -> list[Node]:
    """The nodes that stores need, some more than once, in an order that never has too many alive."""
    needed = {number for number, node in enumerate(nodes) if node.form is vector.ST or _is_end(node)}
    users: defaultdict[int, list[int]] = defaultdict(list)
    for number in reversed(range(len(nodes))):
        for value in set(nodes[number].values) if number in needed else ():
            needed.add(value)
            users[value].insert(0, number)
    sequence: list[Node] = []
    alive: dict[int, int] = {}
    done: set[int] = set()

    def dispensability(value: int) -> tuple[bool, bool, int]:
        return not users[value], nodes[value].form is vector.LD, next(iter(users[value]), 0)

    def costs_no_register(number: int) -> bool:
        node = nodes[number]
        frees = any(users[value] == [number] and _defines(nodes[value]) for value in node.values)
        return frees and not _is_end(node) and all(value in alive for value in node.values)

    depths: list[int] = []
    for node in nodes:
        depths.append(1 + max((depths[value] for value in node.values), default=0))
    for now in sorted(number for number in needed if nodes[number].form is not vector.LD):
        stack = [] if now in done else [now]
        while stack:
            missing = [value for value in nodes[stack[-1]].values if value not in alive]
            if missing:
                # The longest chain first, or each of its links would hold a register meanwhile.
                stack.append(max(missing, key=depths.__getitem__))
                continue
            number = stack.pop()
            node = _renumbered(nodes[number], alive)
            locked = {value for waiting in stack for value in nodes[waiting].values}
            taking = [value for value in alive if _defines(nodes[value])]
            for value in set(nodes[number].values) if number not in done else ():
                users[value].remove(number)
            if _defines(node) and len(taking) >= room:
                free = [value for value in taking if value not in locked]
                if not free or len(sequence) > _MOST_GROWTH * len(nodes):
                    raise KohakuError(f"its formula needs more than the {room} registers that are free")
                del alive[max(free, key=dispensability)]
            alive[number] = len(sequence)
            sequence.append(node)
            done.add(number)
            if not stack:
                # Whatever is the last to need a register goes next, even if its own result must then wait.
                waiting = (user for value in (number, *nodes[number].values) for user in users[value])
                stack = list(itertools.islice(filter(costs_no_register, waiting), 1))
    return sequence


def _grouped(sequence: list[Node], room: int) -> list[Node]:
    """Pulls moves together and arithmetic together, since a move after arithmetic waits for the lanes."""
    remaining = list(range(len(sequence)))
    order: dict[int, int] = {}
    uses = _uses(sequence)
    last: int | None = None
    alive = 0
    while remaining:
        coming = remaining[:_LOOK_AHEAD]
        pressures = itertools.chain([0], _pressures(sequence, coming, uses, alive))
        moving = last is None or sequence[last].form in _MOVES
        options = []
        for at, (number, pressure) in enumerate(zip(coming, pressures, strict=False)):
            node = sequence[number]
            if (
                (node.form in _MOVES) == moving
                and not _is_end(node)
                and all(value in order for value in node.values)
            ):
                freed = sum(uses[value] == 1 and _defines(sequence[value]) for value in set(node.values))
                if at == 0 or pressure + _defines(node) - freed <= room:
                    options.append(at)
                    if moving or last not in node.values:
                        options = [at]
                        break
        last = remaining.pop(options[0] if options else 0)
        order[last] = len(order)
        alive += uses[last] > 0 and _defines(sequence[last])
        for value in set(sequence[last].values):
            uses[value] -= 1
            alive -= not uses[value] and _defines(sequence[value])
    return [_renumbered(sequence[number], order) for number in order]


def _pressures(sequence: list[Node], coming: Iterable[int], uses: Counter[int], alive: int) -> Iterator[int]:
    """The most values alive at any time up to each of the coming nodes."""
    used: dict[int, int] = {}
    most = alive
    for number in coming:
        for value in set(sequence[number].values):
            used[value] = used.get(value, 0) + 1
            alive -= used[value] == uses[value] and _defines(sequence[value])
        alive += _defines(sequence[number])
        most = max(most, alive)
        yield most


def _allocated(sequence: list[Node], registers: range) -> list[Operation]:
    last_use = {value: number for number, node in enumerate(sequence) for value in node.values}
    free = deque(registers)
    where: dict[int, int] = {}
    operations = []
    for number, node in enumerate(sequence):
        placed = _renumbered(node, where)
        free += [
            where[v] for v in dict.fromkeys(node.values) if last_use[v] == number and _defines(sequence[v])
        ]
        if _defines(node):
            where[number] = free.popleft()
            if number not in last_use:
                free.append(where[number])
        elif isinstance(node.detail, int):
            where[number] = -1 - node.detail if _is_end(node) else node.detail
        if node.form is not None:
            operations.append(Operation(placed, where[number]))
    return operations
