"""DOT statements with generated ids. Whatever a user named is escaped, and only ever a label."""

from __future__ import annotations

import contextlib
import html
from collections.abc import Hashable, Iterable, Iterator
from typing import TYPE_CHECKING

from kohaku_ir.ir.module import BaseModule
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.types import TensorType
from kohaku_ir.text.printer import Printer, name_ops

if TYPE_CHECKING:
    import graphviz

INK, FAINT, RULE, MARK = "#1f2933", "#5f6b7a", "#9aa5b1", "#d92d20"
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


class Sheet:
    """A diagram that is being written."""

    def __init__(self, module: BaseModule, marked: Iterable[Op]) -> None:
        self.printer = Printer(name_ops(module))
        self.marked = set(marked)
        self.notes: list[str] = []
        self._ids: dict[Hashable, str] = {}
        self._lines: list[str] = []

    def id(self, key: Hashable) -> str:
        return self._ids.setdefault(key, f"n{len(self._ids)}")

    def node(self, key: Hashable, label: str, **style: object) -> None:
        if key in self.marked:
            style |= {"color": MARK, "penwidth": 3}
        self._lines.append(f"{self.id(key)} [label=<{label}>{_attributes(style)}]")

    def edge(self, source: str, target: str, **style: object) -> None:
        """Join two ids, each perhaps with a port."""
        self._lines.append(f"{source} -> {target}" + (f" [{_attributes(style).strip()}]" if style else ""))

    def open_box(self, label: str, **style: object) -> None:
        cluster = f"cluster_{len(self._lines)}"
        self._lines.append(f'subgraph {cluster} {{ graph [label=<{label}> labeljust="l"{_attributes(style)}]')

    def close_box(self) -> None:
        self._lines.append("}")

    @contextlib.contextmanager
    def box(self, label: str, **style: object) -> Iterator[None]:
        self.open_box(label, **style)
        yield
        self.close_box()

    def finish(self, direction: str) -> graphviz.Digraph:
        import graphviz

        text = {"fontname": FONT, "fontsize": "11", "fontcolor": INK}
        graph = text | {"rankdir": direction, "nodesep": "0.25", "labelloc": "t", "pad": "0.2"}
        graph["ranksep"] = "0.3" if direction == "TB" else "0.5"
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
