"""Model files of every kind."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from kohaku_ir.module import Module, load_module
from kohaku_ir.support.errors import KohakuError, unknown
from kohaku_ir.support.files import require_readable

Shapes = Mapping[str, Sequence[int]]


def load(path: str | os.PathLike[str], shapes: Shapes | None = None) -> Module:
    """Read an `.onnx`, `.pt2` or `.kir` file. `shapes` fixes the sizes that a model leaves open, by input."""
    if not isinstance(path, str | os.PathLike):
        raise KohakuError(f"load takes the path of an .onnx, .pt2 or .kir file, not {path!r:.80}")
    path = Path(path)
    require_readable(path)
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        from kohaku_ir.frontends.onnx import load_onnx

        return load_onnx(path, shapes)
    if suffix == ".pt2":
        from kohaku_ir.frontends.torch import load_pt2

        return load_pt2(path, shapes)
    if suffix == ".kir":
        return _checked(load_module(path), shapes or {}, path)
    if suffix == ".kexe":
        raise KohakuError(f"{path} is compiled already; `kohaku-ir run` and kir.load_executable read it")
    raise KohakuError(f"cannot tell what {path} is: a model's name ends in .onnx, .pt2 or .kir")


def _checked(module: Module, shapes: Shapes, path: Path) -> Module:
    # A text that was cut at the end of a line still parses, but its outputs are gone.
    if not module.outputs and not any(op.has_body for op in module.body):
        raise KohakuError(f"{path} has no outputs; is it cut short?")
    inputs = module.inputs
    for name, shape in shapes.items():
        if name not in inputs:
            raise unknown("input", name, inputs)
        if tuple(shape) != inputs[name].shape:
            raise KohakuError(f"{path} fixes {name!r} as {inputs[name]}, so it cannot have the shape {shape}")
    return module
