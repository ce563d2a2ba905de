"""Imports PyTorch models through `torch.export`. torch is loaded only when a model is."""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kohaku_ir.frontends.torch import arithmetic, layers, losses, movement, reductions, resize, training  # noqa: F401
from kohaku_ir.frontends.torch.registry import register_converter, supported_ops
from kohaku_ir.frontends.torch.runs import record_runs
from kohaku_ir.module import Module
from kohaku_ir.support.errors import KohakuError

__all__ = ["from_torch", "load_pt2", "record_runs", "register_converter", "supported_ops"]


def from_torch(
    model: Any,
    example_args: Any = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    trainable: bool = False,
) -> Module:
    """Import a `torch.nn.Module` for the shapes of the example arguments, or an `ExportedProgram`.

    Inputs keep the names of `forward`'s arguments. Outputs are `output`, `output_0`, ... or a mapping's keys.
    Buffers that `forward` changes become state, and with `trainable` the parameters do too.
    """
    _require_torch()
    from kohaku_ir.frontends.torch.exporting import export
    from kohaku_ir.frontends.torch.graph import import_program

    program = export(model, example_args, example_kwargs)
    return import_program(program, None, is_traced_here=program is not model, trainable=bool(trainable))


def load_pt2(path: str | os.PathLike[str], shapes: Mapping[str, Any] | None = None) -> Module:
    """Read a file of `torch.export.save`. torch's own loader may run code from it, so it must be trusted."""
    _require_torch()
    from kohaku_ir.frontends.torch.exporting import read_program
    from kohaku_ir.frontends.torch.graph import import_program

    return import_program(read_program(Path(path)), shapes, is_traced_here=False)


def _require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise KohakuError("PyTorch models need torch; run `pip install 'kohaku_ir[torch]'`")
