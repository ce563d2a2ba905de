"""Imports ONNX files. The `onnx` package is loaded only when a file is."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kohaku_ir.frontends.onnx import arithmetic, attention, layers, movement, resize  # noqa: F401
from kohaku_ir.frontends.onnx.registry import register_converter, supported_ops
from kohaku_ir.module import Module

__all__ = ["load_onnx", "register_converter", "supported_ops"]


def load_onnx(path: str | os.PathLike[str], shapes: Mapping[str, Any] | None = None) -> Module:
    """Read a model. `shapes` gives the shapes of inputs, or the sizes of named dimensions."""
    from kohaku_ir.frontends.onnx.graph import import_model

    return import_model(Path(path), shapes)
