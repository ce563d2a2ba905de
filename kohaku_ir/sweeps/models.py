"""A sweep's model at each batch size."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from kohaku_ir.autodiff import grad
from kohaku_ir.frontends.loading import load
from kohaku_ir.frontends.sizes import ShapesAtBatch
from kohaku_ir.module import Module
from kohaku_ir.support.errors import KohakuError, describe_exception
from kohaku_ir.sweeps.workers import Parcel

Model = Module | str | os.PathLike[str] | Callable[[int], Module]


def modules_of(
    model: Model,
    batches: list[int | None],
    shapes: Mapping[str, Any] | None,
    wrt: Iterable[str] | str,
    pack: Callable[[Module], Parcel],
) -> dict[int | None, Parcel | str]:
    """The module for each batch size, or why there is none. If there is none at all, that is an error."""
    is_file = isinstance(model, str | os.PathLike)
    if not (is_file or isinstance(model, Module) or callable(model)):
        raise KohakuError(
            f"a sweep takes a file, a module or a function of the batch size, not {model!r:.80}"
        )
    if shapes is not None and not (is_file and isinstance(shapes, Mapping)):
        raise KohakuError("shapes maps the inputs of a model's file to their shapes; a module's are fixed")
    wrt = [wrt] if isinstance(wrt, str) else [*wrt]
    found: dict[int | None, Parcel | str] = {}
    for batch in dict.fromkeys([1] if callable(model) and batches == [None] else batches):
        try:
            module = _at_batch(model, batch, shapes)
            found[batch] = pack(grad(module, wrt=wrt) if wrt else module)
        except Exception as error:
            found[batch] = describe_exception(error)
    if all(isinstance(each, str) for each in found.values()):
        raise KohakuError(next(iter(found.values())))
    return found


def _at_batch(model: Model, batch: int | None, shapes: Mapping[str, Any] | None) -> Module:
    if callable(model):
        module = model(batch or 1)
        if not isinstance(module, Module):
            raise KohakuError(f"the model's function must give a module, not {module!r:.80}")
        return module
    if batch is None:
        return model if isinstance(model, Module) else load(model, shapes)
    if isinstance(model, Module) or Path(model).suffix.lower() == ".kir":
        module = model if isinstance(model, Module) else load(model, shapes)
        if not any(each.shape[:1] == (batch,) for each in module.inputs.values()):
            raise KohakuError(
                f"the module's shapes are fixed, so it cannot take a batch of {batch}; "
                "sweep an .onnx or .pt2 file, or a function of the batch size"
            )
        return module
    at_batch = ShapesAtBatch(shapes or {}, batch)
    module = load(model, at_batch)
    # Such a file may hold its batch size in constants too, as in a reshape to (1, -1).
    for name, output in module.outputs.items():
        if at_batch.overrode and output.shape and output.shape[0] != batch:
            raise KohakuError(
                f"{model} fixes its batch size: at {batch}, the output {name!r} is {output}; "
                "export it with an open first axis"
            )
    return module
