"""Draws the pictures that show what the compiler makes. `make docs` runs it, and it needs Graphviz."""

import contextlib
import re
import tempfile
from pathlib import Path

import kohaku_ir as kir
from kohaku_ir import demo
from kohaku_ir.draw.rendering import save_diagram

HERE = Path(__file__).resolve().parent


def first_example(page: str) -> kir.Module:
    """The `module` that the first Python block of a page makes."""
    code = re.findall(r"```python\n(.*?)```", (HERE.parent / page).read_text("utf-8"), re.DOTALL)[0]
    names: dict[str, kir.Module] = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec(code, names)
    return names["module"]


def main() -> None:
    plan = kir.default_pipeline().until("scale-seeds").run(first_example("levels.md"))
    executable = kir.compile(kir.grad(kir.load(demo.MODEL), wrt=["x"]))
    digits, report = executable.module, executable.estimate()
    for name, diagram in {
        "plan": kir.to_dot(plan),
        "digits": kir.to_dot(digits, report=report, depth=1),
        "layer": kir.to_dot(digits, report=report, around="block2"),
    }.items():
        save_diagram(diagram.source, HERE / f"{name}.svg")


if __name__ == "__main__":
    main()
