"""DOT text as pictures, through Graphviz's `dot` program."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from kohaku_ir.support.errors import KohakuError, unknown
from kohaku_ir.support.files import write_files
from kohaku_ir.support.limits import limits

FORMATS = ("dot", "gv", "svg", "png", "pdf")
NO_DOT = (
    "pictures need Graphviz's `dot` program: install it with `apt install graphviz`, "
    "`brew install graphviz` or from graphviz.org. A .dot file needs no program"
)
_BATCH_CHARACTERS = 200_000
_SVG = re.compile(r"<svg\b.*?</svg>", re.DOTALL)


def can_render() -> bool:
    return shutil.which("dot") is not None


def format_of(path: Path) -> str:
    kind = path.suffix.lower().removeprefix(".")
    if kind not in FORMATS:
        raise unknown("kind of diagram", path.suffix, [f".{name}" for name in FORMATS])
    return kind


def render(source: str, kind: str) -> bytes:
    if kind in ("dot", "gv"):
        return source.encode()
    if not can_render():
        raise KohakuError(NO_DOT)
    try:
        done = subprocess.run(
            ["dot", f"-T{kind}"], input=source.encode(), capture_output=True, timeout=limits.render_seconds
        )
    except subprocess.TimeoutExpired:
        raise KohakuError(
            f"Graphviz found no layout in {limits.render_seconds} s; draw less with --section, --around, "
            "a lower --depth or --max-nodes, or allow more time with --limit render_seconds=N"
        ) from None
    if done.returncode:
        raise KohakuError(f"Graphviz failed: {done.stderr.decode(errors='replace').strip():.300}")
    return done.stdout


def render_svgs(sources: Sequence[str]) -> Iterator[str | KohakuError]:
    """A picture of each source, or why there is none. They share runs of `dot`, which is slow to start."""
    batches: list[list[str]] = []
    room = 0
    for source in sources:
        if len(source) > room:
            batches.append([])
            room = _BATCH_CHARACTERS
        batches[-1].append(source)
        room -= len(source)
    for batch in batches:
        try:
            pictures = _SVG.findall(render("".join(batch), "svg").decode())
        except KohakuError as error:
            if len(batch) == 1:
                yield error
                continue
            pictures = []
        yield from pictures if len(pictures) == len(batch) else map(_svg_or_error, batch)


def _svg_or_error(source: str) -> str | KohakuError:
    try:
        return render(source, "svg").decode()
    except KohakuError as error:
        return error


def save_diagram(source: str, path: str | os.PathLike[str]) -> None:
    """Write DOT text, or a picture of it, according to the path's extension."""
    write_files({Path(path): render(source, format_of(Path(path)))})
