"""Whatever is listed in `data/public.txt` has been released, and must keep working.

New names are added to it by running this file. A parameter may be added only at the end, with a default.
"""

import ast
import functools
import importlib
import inspect
from pathlib import Path

import attrs

from kohaku_ir import Executable
from kohaku_ir.manager.patterns import Rule
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.passes.lowering.gemm.schedule import GemmSchedule
from kohaku_ir.reporting.comparison import Comparison, LayerChange
from kohaku_ir.runtime.states import States
from kohaku_ir.targets.tpu.profile import Fusion
from kohaku_ir.targets.tpu.report import HostStep, Layer, RunReport

ROOT = Path(__file__).parents[1]
PINNED = ROOT / "tests" / "data" / "public.txt"
MODULES = {
    "": None,
    ".autodiff": ("gradient",),
    ".debug": None,
    ".demo": ("MODEL", "digits"),
    ".dialects.choreo": None,
    ".dialects.plan": None,
    ".dialects.tensor": None,
    ".formula": ("Formula", "Term"),
    ".frontends.onnx": ("Backend", "register_converter"),
    ".frontends.torch": ("record_runs", "register_converter"),
    ".layouts": None,
    ".optim": None,
    ".passes": ("rescale_channels",),
    ".targets.tpu": None,
    ".targets.tpu.cases": ("disassemble", "load_case", "replay", "save_case"),
}
"""The public names of each; with None, its `__all__`."""
HANDED_OUT = (
    *("Certificate", "Context", "LayerError", "NearRepeat", "Report", "SimulationError"),
    *("Sweep", "SweepPoint", "Term", "VerifyError"),
)
"""Classes that users read and never construct, so their fields are promised and not their parameters."""
INTERNAL = {
    "Certificate": ("orders", "program", "proofs"),
    "Context": ("cost_model",),
    "Machine": ("core_ports", "core_word_cycles", "cores_by_turns", "costs"),
    "Candidate": ("operand_layouts",),
    "GemmSchedule": ("adapt", "check", "check_limits", "of", "tiling"),
    "Executable": ("counts_cycles",),
    "Layout": ("copies", "has_signs", "places", "repeats"),
    "Report": ("round_counts",),
    "Rewriter": ("extend", "missing"),
    "Target": ("cost_model", "disassemble", "needs_proofs", "replay", "restore", "rounding"),
    "Formula": ("since",),
    "LayerChange": ("fusions",),
    "RunReport": ("calls",),
    "Layer": ("loses_small_values", "scaled"),
}
"""Members that only the package's own modules use."""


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


def members(cls, with_fields):
    internal = {name for base in cls.__mro__ for name in INTERNAL.get(base.__name__, ())}
    found = {
        name: parameters(definition)
        for name, definition in inspect.getmembers(cls)
        if inspect.isfunction(definition) or isinstance(definition, property | functools.cached_property)
    }
    if with_fields and attrs.has(cls):
        found |= {name: [] for name in attrs.fields_dict(cls)}
    return {name: each for name, each in found.items() if not name.startswith("_") and name not in internal}


def surface():
    # What users reach without naming its class, and the one hook whose name starts with an underscore.
    found = {"kir.Executable._execute": parameters(Executable._execute)}
    for path, cls in {
        "kir.rule()": Rule,
        "result.report": RunReport,
        "result.report.layers[]": Layer,
        "result.report.host[]": HostStep,
        "result.report.fusions[]": Fusion,
        "exe.state": States,
        "kir.compare()": Comparison,
        "kir.compare().rows[]": LayerChange,
        "kir.candidates()[]": Candidate,
        "kir.candidates()[].schedule": GemmSchedule,
    }.items():
        found |= {f"{path}.{member}": each for member, each in members(cls, True).items()}
    for suffix, names in MODULES.items():
        module = importlib.import_module(f"kohaku_ir{suffix}")
        for name in names or module.__all__:
            value, path = getattr(module, name), f"kir{suffix}.{name}"
            found[path] = [] if name in HANDED_OUT else parameters(value)
            # An op's methods serve the built-in passes; only those of `Op` itself are promised.
            if inspect.isclass(value) and not suffix.startswith(".dialects"):
                found |= {f"{path}.{m}": each for m, each in members(value, name in HANDED_OUT).items()}
    return found


def pinned():
    """A name has a line for each list of parameters that it was released with."""
    return [(name, rest) for name, *rest in map(str.split, PINNED.read_text().splitlines())]


def test_released_names_keep_their_parameters():
    present = surface()
    for name, released in pinned():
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


def test_the_example_plugin_imports_only_public_names():
    public = {name.replace("kir", "kohaku_ir", 1) for name in surface()} | {
        f"kohaku_ir{suffix}" for suffix in MODULES
    }
    used = {name for path in (ROOT / "examples" / "plugin").glob("*/*.py") for name in imports_of(path)}
    assert {name for name in used if name.split(".")[0] == "kohaku_ir"} <= public


if __name__ == "__main__":
    lines = {*PINNED.read_text().splitlines(), *(" ".join([name, *rest]) for name, rest in surface().items())}
    PINNED.write_text("".join(f"{line}\n" for line in sorted(lines, key=str.split)))
