"""From a PyTorch module or a `.pt2` file to an exported program."""

import inspect
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kohaku_ir.frontends.torch.autograd import tracing_autograd
from kohaku_ir.frontends.torch.decompositions import decomposition_table
from kohaku_ir.frontends.torch.experts import experts_as_masks
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.files import require_readable


def export(model: Any, args: Any, kwargs: Mapping[str, Any] | None) -> Any:
    if isinstance(model, torch.export.ExportedProgram):
        return model
    if not isinstance(model, torch.nn.Module):
        raise KohakuError(f"from_torch takes a torch.nn.Module or an ExportedProgram, not {model!r:.80}")
    if isinstance(args, Mapping) and kwargs is None:
        args, kwargs = (), args
    args = tuple(map(_as_example, args if isinstance(args, tuple | list) else [args]))
    keywords = {name: _as_example(value) for name, value in (kwargs or {}).items()}
    # Hugging Face's decoders would return a cache object, which is no tensor.
    if "use_cache" in list(inspect.signature(model.forward).parameters)[len(args) :]:
        keywords.setdefault("use_cache", False)
    try:
        with tracing_autograd(), experts_as_masks(model):
            return torch.export.export(model, args, keywords, strict=False)
    except Exception as error:
        raise KohakuError(
            f"torch.export cannot trace {type(model).__name__}: {_first_line(error)}"
        ) from error


def _as_example(value: Any) -> Any:
    """A tensor of its own, since export takes one that is passed twice for a single input."""
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def read_program(path: Path) -> Any:
    require_readable(path)
    # torch logs a traceback of its own before it raises.
    logger = logging.getLogger("torch.export")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            return torch.export.load(file)
    except Exception as error:
        raise KohakuError(
            f"{path} is not a file of torch.export.save, or is damaged: {_first_line(error)}"
        ) from error
    finally:
        logger.setLevel(level)


def decomposed(program: Any) -> Any:
    """The program in core ATen operators, except that those with a converter stay whole."""
    for node in program.graph.nodes:
        is_spaced = str(node.target).startswith("aten.linspace.") and node.all_input_nodes
        if is_spaced and not node.meta["val"].is_floating_point():
            raise KohakuError("linspace of integers between tensors is not supported: it would be inexact")
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return program.run_decompositions(decomposition_table())
    except Exception as error:
        raise KohakuError(f"torch cannot decompose the model: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
