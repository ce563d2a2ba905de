"""DOT statements with generated ids. Whatever a user named is escaped, and only ever a label."""

from __future__ import annotations

import contextlib
import html
from collections.abc import Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from kohaku_ir.ir.op import Op
from kohaku_ir.ir.types import TensorType
from kohaku_ir.text.printer import Printer

if TYPE_CHECKING:
    import graphviz

INK, FAINT, RULE, MARK = "#1f2933", "#3e4c59", "#9aa5b1", "#d92d20"
FONT = "Helvetica,Arial,sans-serif"
_LONGEST_LABEL = 200


def escape(text: str, longest: int = _LONGEST_LABEL) -> str:
    """Text for an HTML-like label, in which Graphviz also gives a backslash a meaning."""
    text = text if len(text) <= longest else text[: longest - 1] + "…"
    shown = "".join(c if c.isprintable() else "\ufffd" for c in text) if not text.isprintable() else text
    return html.escape(shown).replace("\\", "\\\\").replace("]", "&#93;") or " "


def bold(text: str) -> str:
    return f"<b>{escape(text)}</b>"


def faint(text: str, longest: int = _LONGEST_LABEL) -> str:
    return f'<font color="{FAINT}" point-size="9">{escape(text, longest)}</font>'


def stacked(lines: Iterable[str]) -> str:
    """Labels above one another. Line breaks alone would set them so close that they touch."""
    rows = "".join(f"<tr><td>{line}</td></tr>" for line in lines)
    return f'<table border="0" cellspacing="0" cellpadding="1">{rows}</table>'


def type_text(kind: TensorType) -> str:
    return str(kind) if kind.layout is None else f"{kind} {kind.layout.key}"


class Link(NamedTuple):
    """What a node stands for, by which a page can open it."""

    layer: str
    call: int | None = None
    """A call's place in the run."""


class Sheet:
    """A diagram that is being written."""

    def __init__(self, printer: Printer, marked: Iterable[Op]) -> None:
        self.printer = printer
        self.marked: set[Hashable] = set(marked)
        self.direction = "TB"
        self.links: dict[str, Link] = {}
        """By the id of the node."""
        self.notes: list[str] = []
        self._ids: dict[Hashable, str] = {}
        self._lines: list[str] = []

    def id(self, key: Hashable) -> str:
        return self._ids.setdefault(key, f"n{len(self._ids)}")

    def node(self, key: Hashable, label: str, link: Link | None = None, **style: object) -> None:
        if key in self.marked:
            style |= {"color": MARK, "penwidth": 3, "class": "marked"}
        if link is not None:
            self.links[self.id(key)] = link
        self._lines.append(f"{self.id(key)} [label=<{label}>{_attributes(style)}]")

    def title(self, key: Hashable, label: str, link: Link | None) -> None:
        """The title of the open box. It is a node since edges go round nodes, and straight through labels."""
        self._ids.setdefault(("title", key), f"title{len(self._ids)}")
        self.node(("title", key), label, link, shape="plain", style="")

    def edge(self, source: str, target: str, **style: object) -> None:
        """Join two ids, each perhaps with a port."""
        self._lines.append(f"{source} -> {target}" + (f" [{_attributes(style).strip()}]" if style else ""))

    def open_box(self, label: str, **style: object) -> None:
        cluster = f"cluster_{len(self._lines)}"
        text = f"<{label}>" if label else '""'
        self._lines.append(f'subgraph {cluster} {{ graph [label={text} labeljust="l"{_attributes(style)}]')

    def close_box(self) -> None:
        self._lines.append("}")

    @contextlib.contextmanager
    def box(self, label: str, **style: object) -> Iterator[None]:
        self.open_box(label, **style)
        yield
        self.close_box()

    def finish(self) -> graphviz.Digraph:
        import graphviz

        text = {"fontname": FONT, "fontsize": "11", "fontcolor": INK}
        graph = text | {"rankdir": self.direction, "nodesep": "0.25", "labelloc": "t", "pad": "0.2"}
        graph["ranksep"] = "0.3" if self.direction == "TB" else "0.5"
        # Bounds on the layout's iterations, without which some large graphs take minutes.
        graph |= {"nslimit": "10", "mclimit": "2"}
        if self.notes:
            graph["label"] = f"<{'<br/>'.join(map(faint, self.notes))}>"
        return graphviz.Digraph(
            "module",
            graph_attr=graph,
            node_attr=text
            | {
                "shape": "box",
                "style": "filled,rounded",
                "color": RULE,
                "height": "0.3",
                "margin": "0.08,0.05",
            },
            edge_attr={"color": FAINT, "arrowsize": "0.7"},
            body=[f"\t{line}\n" for line in self._lines],
        )


def _attributes(style: dict[str, object]) -> str:
    return "".join(f' {name}="{value}"' for name, value in style.items())
