"""A flow by the modules of the user's model: a box for each that is open, and a node for each that is not."""

from collections import Counter
from collections.abc import Hashable, Sequence

import attrs

from kohaku_ir.draw.flow import Box, Flow, Node
from kohaku_ir.draw.labels import BOUNDARY, SOURCE, counted
from kohaku_ir.draw.sheet import Link, bold, escape, faint, stacked, type_text
from kohaku_ir.ir.origins import PARTS, ModulePath, path_of
from kohaku_ir.ir.signature import Boundary, ModuleInput

MOST_IN_FULL = 32
"""So many ops or calls can still be read one by one."""
_ROWS_ON_A_SCREEN, _NODES_IN_A_ROW = 12, 3
_MOST_BOUNDARIES = 4
_FILLS = ("#f8f9fb", "#eef1f5")


class Modules:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.paths = [path_of(node.layer) if node.work else None for node in flow.nodes]
        self.members: dict[ModulePath, list[int]] = {}
        """The nodes of every module, and of all within it."""
        for at, path in enumerate(self.paths):
            for depth in range(len(path.names)) if path else ():
                self.members.setdefault(path.cut(depth + 1), []).append(at)  # type: ignore[union-attr]

    def named(self, name: str) -> list[ModulePath]:
        """A module's name stands for its backward pass too."""
        path = path_of(name)
        parts = PARTS[:2] if path.part == "forward" else [path.part]
        return [each for part in parts if (each := ModulePath(part, path.names)) in self.members]

    def whole(self, depth: int | None = None) -> Flow:
        """Open to that depth, or by default as far as fits a screen."""
        return _opened(self.flow.without_parameters(), (), depth)

    def around(self, paths: Sequence[ModulePath], radius: int, depth: int | None = None) -> Flow:
        """Those modules, open to a depth below them, with what they read and what reads them."""
        inside = {at for path in paths for at in self.members[path]}
        before, after = set(inside), set(inside)
        edges: set[tuple[int, int]] = set()
        for _ in range(min(radius, len(self.paths))):
            into = [edge for edge in self.flow.edges if edge[1] in before]
            out = [edge for edge in self.flow.edges if edge[0] in after]
            before.update(source for source, _ in into)
            after.update(target for _, target in out)
            edges.update(into, out)
        followed = [edge for edge in self.flow.edges if edge in edges or inside.issuperset(edge)]
        flow = attrs.evolve(self.flow, edges=followed).only(before | after)
        if depth is None and len(inside) <= MOST_IN_FULL:
            return _grouped(flow, paths, None)
        return _opened(flow.without_parameters(), paths, depth)


def _opened(flow: Flow, shown: Sequence[ModulePath], depth: int | None) -> Flow:
    base = len(shown[0].names) if shown else 0
    paths = [path for node in flow.nodes if _is_shown(path := path_of(node.layer), shown)]
    deepest = max((len(path.names) for path in paths), default=0)
    if depth is not None:
        return _grouped(flow, shown, base + depth if base + depth <= deepest else None)
    if deepest <= base:
        return _grouped(flow, shown, None)
    best = _grouped(flow, shown, base + 1)
    for each in range(base + 2, deepest + 1):
        deeper = _grouped(flow, shown, each)
        if not _fits_a_screen(deeper):
            break
        best = deeper
    return best


def _is_shown(path: ModulePath, shown: Sequence[ModulePath]) -> bool:
    return not shown or any(each.holds(path) for each in shown)


def _fits_a_screen(flow: Flow) -> bool:
    """A node's row is its place in the longest chain that leads to it, within its own pass."""
    rows = [1] * len(flow.nodes)
    for source, target in sorted(flow.edges):
        if source < target and flow.nodes[source].upward == flow.nodes[target].upward:
            rows[target] = max(rows[target], rows[source] + 1)
    widths = Counter((row, node.upward) for row, node in zip(rows, flow.nodes, strict=True) if node.work)
    return max(rows) <= _ROWS_ON_A_SCREEN and max(widths.values(), default=0) <= _NODES_IN_A_ROW


@attrs.frozen
class _Group:
    """The nodes that become one."""

    path: ModulePath
    role: str
    """They are a "module", a stretch of its "own" work, a "single" node, or "outside" what is shown."""
    number: int = 0


def _grouped(flow: Flow, shown: Sequence[ModulePath], depth: int | None) -> Flow:
    """Modules at that depth are one node each. Without a depth, every node stays as it is."""
    paths = [path_of(node.layer) for node in flow.nodes]
    working = [(node, path) for node, path in zip(flow.nodes, paths, strict=True) if node.work]
    parents = {path.cut(each) for _, path in working for each in range(len(path.names))}
    cycles: Counter[ModulePath] = Counter()
    for node, path in working:
        for each in range(len(path.names)):
            cycles[path.cut(each + 1)] += node.cycles or 0
    ways = Counter(_way(node) for node in flow.nodes if not node.work)

    keys: list[Hashable] = []
    stretch, previous = 0, None
    for at, (node, path) in enumerate(zip(flow.nodes, paths, strict=True)):
        if not node.work:
            keys.append(_way(node) if _way(node) and ways[_way(node)] > _MOST_BOUNDARIES else at)
            continue
        stretch, previous = stretch + (path != previous), path
        if not _is_shown(path, shown):
            keys.append(_Group(_beside(path, shown[0]), "outside"))
        elif depth is None:
            keys.append(_Group(path, "single", at))
        elif path.part == "update" and not shown:
            keys.append(_Group(path.cut(1), "module"))  # its parameters would all stand side by side
        elif len(path.names) < depth and (path in parents or not path.names):
            keys.append(_Group(path, "own", stretch))
        else:
            keys.append(_Group(path.cut(depth), "module"))

    def boxes(path: ModulePath, levels: int) -> tuple[Box, ...]:
        made: list[Box] = []
        for each in map(path.cut, range(len(shown[0].names) if shown else 1, levels + 1)):
            lines = [bold(str(each)), *([faint(flow.cycles_text(cycles[each]))] if flow.total_cycles else [])]
            made.append(Box(each, stacked(lines), _FILLS[len(made) % 2], Link(str(each))))
        return tuple(made)

    def make(key: Hashable, members: list[Node]) -> Node:
        if not isinstance(key, _Group):
            return _boundaries(members) if _way(members[0]) else attrs.evolve(members[0], boxes=())
        path, name, levels = key.path, str(key.path), len(key.path.names)
        if key.role == "outside":
            lines = (escape(name or members[0].work[0]),)
            return Node(
                (), SOURCE, lines, layer=name, work=members[0].work, link=Link(name) if name else None
            )
        if key.role == "single":
            # A node names its own layer, so that needs no box unless it holds others or was asked for.
            levels -= path not in parents and path not in shown
            return attrs.evolve(members[0], boxes=(*boxes(path, levels), *_regions(members[0])))
        if key.role == "own":
            made = attrs.evolve(flow.summary("", members), boxes=boxes(path, levels), link=members[0].link)
        else:
            made = attrs.evolve(flow.summary(name, members), boxes=boxes(path, levels - 1), link=Link(name))
        return attrs.evolve(made, layer=name)

    grouped = flow.merged(keys, make)
    parts = {path.part for _, path in working if _is_shown(path, shown)}
    return _folded(grouped) if parts > {"forward"} else grouped


def _beside(path: ModulePath, shown: ModulePath) -> ModulePath:
    """The outermost module of a layer that does not hold the one that is shown."""
    pairs = enumerate(zip(path.names, shown.names, strict=False), 1)
    return path.cut(next((depth for depth, (own, other) in pairs if own != other), len(shown.names)))


def _regions(node: Node) -> tuple[Box, ...]:
    """A fusion may have ops of several modules, and then has a box in each."""
    return tuple(box._replace(key=(box.key, node.layer)) for box in node.boxes)


def _way(node: Node) -> str:
    op = node.ops[-1]
    if not isinstance(op, Boundary):
        return ""
    return "state" if op.is_state else "input" if isinstance(op, ModuleInput) else "output"


def _boundaries(members: list[Node]) -> Node:
    ops = tuple(op for node in members for op in node.ops)
    first, *others = (op for op in ops if isinstance(op, Boundary))
    if others:
        lines = bold(counted(1 + len(others), _way(members[0]))), faint(f"{first.key} … {others[-1].key}")
        return Node(ops, BOUNDARY, lines)
    return Node(
        ops, BOUNDARY, (f"{bold(first.key)}&nbsp; {faint(type_text(first.tensor_type.with_layout(None)))}",)
    )


def _folded(flow: Flow) -> Flow:
    """With the backward pass beside the forward one, which halves the height."""
    later = [bool(node.work) and path_of(node.layer).part != "forward" for node in flow.nodes]
    neighbours: dict[int, list[bool]] = {}
    for edge in flow.edges:
        for end, other in (edge, edge[::-1]):
            neighbours.setdefault(end, []).append(later[other])
    nodes = [
        attrs.evolve(node, upward=later[at] if node.work else all(neighbours.get(at, [False])))
        for at, node in enumerate(flow.nodes)
    ]
    return attrs.evolve(flow, nodes=nodes)
