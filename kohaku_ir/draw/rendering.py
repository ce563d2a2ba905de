"""DOT text as pictures, through Graphviz's `dot` program."""

import os
import shutil
import subprocess
from pathlib import Path

from kohaku_ir.support.errors import KohakuError, unknown
from kohaku_ir.support.files import write_files
from kohaku_ir.support.limits import limits

FORMATS = ("dot", "gv", "svg", "png", "pdf")
NO_DOT = (
    "pictures need Graphviz's `dot` program: install it with `apt install graphviz`, "
    "`brew install graphviz` or from graphviz.org. A .dot file needs no program"
)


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
            f"Graphviz found no layout in {limits.render_seconds} s; draw less with --section, --around or "
            "a lower --max-nodes, or allow more time with --limit render_seconds=N"
        ) from None
    if done.returncode:
        raise KohakuError(f"Graphviz failed: {done.stderr.decode(errors='replace').strip():.300}")
    return done.stdout


def save_diagram(source: str, path: str | os.PathLike[str]) -> None:
    """Write DOT text, or a picture of it, according to the path's extension."""
    write_files({Path(path): render(source, format_of(Path(path)))})
