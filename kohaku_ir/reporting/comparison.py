"""Two compilations side by side."""

import difflib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from kohaku_ir.runtime import summary
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.tables import Table


@attrs.frozen
class LayerChange:
    """A layer's cycles in each report, which are 0 in one that lacks it."""

    layer: str
    before: int
    after: int
    fusions: tuple[tuple[Any, Any], ...] = attrs.field(repr=False)
    """Its fusions in pairs, before and after. One that has no counterpart is paired with None."""

    @property
    def change(self) -> int:
        return self.after - self.before


@attrs.frozen
class Comparison:
    before: int
    after: int
    rows: tuple[LayerChange, ...] = attrs.field(repr=False)
    """Every layer of either report, the largest change first."""
    extrapolated: bool = False

    @property
    def change(self) -> int:
        return self.after - self.before

    def __str__(self) -> str:
        table = changes_table(self)
        return "\n".join([*([table.text(), ""] if table.rows else []), *closing_lines(self)])

    def _repr_html_(self) -> str:
        table = changes_table(self)
        return summary.html_table(table.headings, table.rows) + summary.html_lines(closing_lines(self))


def compare(before: Any, after: Any) -> Comparison:
    """What changed from one report to another, by layer and by fusion. It prints as a table."""
    for report in (before, after):
        if not summary.has_cycles(report):
            raise KohakuError(
                f"compare takes two reports, as result.report or executable.estimate(), not {report!r:.80}"
            )
    old, new = ({layer.name: layer for layer in report.layers} for report in (before, after))
    rows = [_change(name, old.get(name), new.get(name)) for name in old | new]
    rows.sort(key=lambda row: -abs(row.change))
    extrapolated = any(getattr(report, "extrapolated", False) for report in (before, after))
    return Comparison(before.total_cycles, after.total_cycles, tuple(rows), extrapolated)


def _change(name: str, old: Any, new: Any) -> LayerChange:
    pairs = _paired(getattr(old, "fusions", ()), getattr(new, "fusions", ()))
    return LayerChange(name, _cycles(old), _cycles(new), tuple(pairs))


def _paired(old: Sequence[Any], new: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Fusions are counterparts if they are of one kind, start with the same op and keep their order."""
    was, now = ([(fusion.kind, *fusion.ops[:1]) for fusion in fusions] for fusions in (old, new))
    for tag, i, j, k, m in difflib.SequenceMatcher(None, was, now, autojunk=False).get_opcodes():
        if tag == "equal":
            yield from zip(old[i:j], new[k:m], strict=True)
        else:
            yield from zip(old[i:j], itertools.repeat(None))
            yield from zip(itertools.repeat(None), new[k:m])


def changes_table(comparison: Comparison) -> Table:
    """The layers that differ. One of several fusions is followed by those of them that differ."""
    rows = []
    for row in comparison.rows:
        name, pairs = summary.layer_name(row.layer), _differing(row)
        if len(row.fusions) == 1:
            rows += [(name, *_fusion_cells(*pair)) for pair in pairs]
        elif pairs or row.change:
            rows.append((name, "", *_figures(row.before, row.after), ""))
            rows += [("", *_fusion_cells(*pair)) for pair in pairs]
    return Table(("layer", "fusion", "before", "after", "change", "by", "what differs"), rows, "<<>>>><")


def closing_lines(comparison: Comparison) -> list[str]:
    before, after, change, ratio = _figures(comparison.before, comparison.after)
    same = sum(not (row.change or _differing(row)) for row in comparison.rows)
    lines = [f"{before} -> {after} cycles: {change}" + (f" ({ratio})" if ratio else "")]
    if same:
        lines.append(f"{same:,} of {len(comparison.rows):,} layers are the same")
    if comparison.extrapolated:
        lines.append("extrapolated: a machine here was never measured")
    return lines


def _differing(row: LayerChange) -> list[tuple[Any, Any]]:
    pairs = [(old, new) for old, new in row.fusions if _differences(old, new) or old.cycles != new.cycles]
    return sorted(pairs, key=lambda pair: -abs(_cycles(pair[1]) - _cycles(pair[0])))


def _cycles(row: Any) -> int:
    return 0 if row is None else row.cycles


def _figures(before: int, after: int) -> tuple[str, str, str, str]:
    ratio = f"{after / before - 1:+.1%}" if before else ""
    return f"{before:,}", f"{after:,}", f"{after - before:+,}", ratio


def _fusion_cells(old: Any, new: Any) -> tuple[str, ...]:
    figures = _figures(_cycles(old), _cycles(new))
    return summary.fusion_name(old or new), *figures, ", ".join(_differences(old, new))


def _differences(old: Any, new: Any) -> list[str]:
    if old is None or new is None:
        return ["new" if old is None else "gone"]
    was, now = _traits(old), _traits(new)
    return [
        f"{name} {was.get(name, 'default')} -> {now.get(name, 'default')}"
        for name in was | now
        if was.get(name) != now.get(name)
    ]


def _traits(fusion: Any) -> dict[str, str]:
    schedule = dict(field.partition("=")[::2] for field in fusion.schedule.split())
    return {"ops": " ".join(fusion.ops), **schedule, "limit": fusion.limit, "words": f"{fusion.words:,}"}
