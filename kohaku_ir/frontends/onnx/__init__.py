"""Imports ONNX files. The `onnx` package is loaded only when a file is."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kohaku_ir.frontends.onnx import (  # noqa: F401
    arithmetic,
    attention,
    control,
    einsum,
    indexing,
    layers,
    movement,
    quantised,
    recurrent,
    resize,
    sampling,
    sequences,
    spectra,
)
from kohaku_ir.frontends.onnx.registry import register_converter, supported_ops
from kohaku_ir.module import Module

if TYPE_CHECKING:
    from kohaku_ir.frontends.onnx.backend import Backend

__all__ = ["Backend", "load_onnx", "register_converter", "supported_ops"]


def load_onnx(path: str | os.PathLike[str], shapes: Mapping[str, Any] | None = None) -> Module:
    """Read a model. `shapes` gives the shapes of inputs, or the sizes of named dimensions."""
    from kohaku_ir.frontends.onnx.graph import import_file

    return import_file(Path(path), shapes)


def __getattr__(name: str) -> Any:
    # Its base class is in the `onnx` package.
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kohaku_ir.frontends.onnx.backend import Backend

    return Backend
