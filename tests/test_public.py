"""Whatever is listed in `data/public.txt` has been released, and must keep working.

New names are added to it by running this file. A parameter may be added only at the end, with a default.
"""

import ast
import importlib
import inspect
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PINNED = ROOT / "tests" / "data" / "public.txt"
MODULES = ("", ".dialects.tensor", ".dialects.choreo", ".layouts", ".debug", ".targets.tpu", ".formula")
ONLY = {
    ".formula": ("Formula", "Term"),
    ".layouts": ("ChannelBias", "ConvEntry", "Entry", "Flat", "Layout", "LayoutError", "Tile"),
}


def parameters(function):
    """Each as its name, with `*` before it if it is keyword-only and `=` after it if it is optional."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    stars = {"VAR_POSITIONAL": "...", "VAR_KEYWORD": "**", "KEYWORD_ONLY": "*"}
    return [
        stars.get(each.kind.name, "")
        + each.name
        + "=" * (each.default is not each.empty or "VAR" in each.kind.name)
        for each in found
        if each.name != "self"
    ]


def surface():
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"kohaku_ir{suffix}")
        for name in ONLY.get(suffix) or module.__all__:
            value = getattr(module, name)
            found[f"kir{suffix}.{name}"] = parameters(value)
            # An op's methods serve the built-in passes; only those of `Op` itself are promised.
            if inspect.isclass(value) and (not suffix.startswith(".dialects")):
                for member, definition in inspect.getmembers(value):
                    own = inspect.isfunction(definition) or isinstance(definition, property)
                    if own and not member.startswith("_"):
                        found[f"kir{suffix}.{name}.{member}"] = parameters(definition)
    return found


def pinned():
    return {name: rest for name, *rest in map(str.split, PINNED.read_text().splitlines())}


def test_released_names_keep_their_parameters():
    present = surface()
    for name, released in pinned().items():
        assert name in present
        now = present[name]
        by_position = [each.rstrip("=") for each in released if not each.startswith("*")]
        assert [each.rstrip("=") for each in now[: len(by_position)]] == by_position, name
        assert all(each in now or f"{each}=" in now for each in released), name
        assert all(each in released or each.endswith("=") for each in now), name


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "above"), [("kohaku_ir", ("passes", "targets")), ("passes", ("targets",))]
)
def test_imports_run_one_way(folder, above):
    forbidden = tuple(f"kohaku_ir.{name}" for name in above)
    files = [path for path in (ROOT / folder).rglob("*.py") if path.resolve().is_relative_to(ROOT / folder)]
    assert [
        (path.name, name) for path in files for name in imports_of(path) if name.startswith(forbidden)
    ] == []


def test_the_example_plugin_imports_only_public_names():
    public = {name.replace("kir", "kohaku_ir", 1) for name in surface()} | {
        f"kohaku_ir{suffix}" for suffix in MODULES
    }
    used = {name for path in (ROOT / "examples" / "plugin").glob("*/*.py") for name in imports_of(path)}
    assert {name for name in used if name.split(".")[0] == "kohaku_ir"} <= public


if __name__ == "__main__":
    PINNED.write_text("".join(f"{' '.join([name, *rest])}\n" for name, rest in sorted(surface().items())))
