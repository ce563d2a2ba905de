"""The backend of `torch.compile(model, backend="kohaku_ir")`. torch finds it through an entry point."""

import functools
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import CompileContext
from torch.nn.attention import SDPBackend, sdpa_kernel

from kohaku_ir.frontends.torch.joint import joint_decompositions
from kohaku_ir.frontends.torch.programs import Program, signature
from kohaku_ir.frontends.torch.runs import Run, note
from kohaku_ir.support.errors import KohakuError, KohakuWarning
from kohaku_ir.support.plugins import load_plugins

# Or else Dynamo would leave any model with a recurrent layer to eager mode, and never ask the backend.
torch._dynamo.config.allow_rnn = True
# Or else it would hand over a whole transformer layer as one operator that has no decomposition.
torch.backends.mha.set_fastpath_enabled(False)


def backend(
    graph: Any, example_inputs: Any, *, options: Mapping[str, Any] | None = None, mode: Any = None
) -> Any:
    """The options are the keywords of `kir.compile`, such as `target` and `precision`."""
    if mode is not None:
        raise KohakuError(f'the backend has no mode {mode!r}; give options, as in {{"target": "tpu"}}')
    load_plugins()
    _warn_of_break(getattr(graph, "compile_subgraph_reason", None))
    _allow_another_compilation()
    fw, bw, inference = (
        functools.partial(_runner, kind, options or {}) for kind in ("forward", "backward", "inference")
    )
    trace = aot_autograd(
        fw_compiler=fw,
        bw_compiler=bw,
        inference_compiler=inference,
        decompositions=joint_decompositions(torch.is_grad_enabled()),
    )
    # The fused kernels of attention and of recurrent layers have no decomposition of their backward pass.
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return trace(graph, example_inputs)


def _warn_of_break(reason: Any) -> None:
    if reason is not None and reason.graph_break:
        place = (
            f" at {reason.user_stack[-1].filename}:{reason.user_stack[-1].lineno}"
            if reason.user_stack
            else ""
        )
        cause = str(reason.reason).strip().partition("\n")[0]
        warnings.warn(
            f"Dynamo breaks the graph{place} ({cause}), and torch itself runs what it could not trace; "
            "fullgraph=True makes that an error",
            KohakuWarning,
            stacklevel=2,
        )


def _allow_another_compilation() -> None:
    """Once it has compiled a function as often as its limits allow, Dynamo leaves it to eager mode."""
    config, current = torch._dynamo.config, CompileContext.current_compile_id()
    needed = 2 + (getattr(current, "frame_compile_id", None) or 0)
    config.recompile_limit = max(config.recompile_limit, needed)
    config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, needed)


def _runner(kind: str, options: Mapping[str, Any], graph: Any, example_inputs: Any) -> Callable[..., Any]:
    """It compiles when it runs: then sizes are known, and Dynamo cannot answer an error with eager mode."""
    _name_layers(graph)
    programs: dict[Any, Program] = {}

    def run(args: list[Any]) -> list[Any]:
        key = signature(args)
        if key not in programs:
            try:
                programs[key] = Program(graph, args, options)
            except KohakuError as error:
                raise KohakuError(f"the {kind} graph cannot be compiled: {error}") from error
        outputs, report = programs[key].run(args)
        if (executable := programs[key].executable) is not None:
            note(Run(kind, executable, report))
        return outputs

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _name_layers(graph: Any) -> None:
    """From Dynamo's "L['self']._modules['0'].fc" to "0.fc", and "0.fc.grad" in the backward pass."""
    for node in graph.graph.nodes:
        for key, suffix in (("nn_module_stack", []), ("fwd_nn_module_stack", ["grad"])):
            if node.meta.get(key):
                path, kind = list(node.meta[key].values())[-1]
                parts = [part for part in re.findall(r"\w+", path)[2:] if part != "_modules"]
                node.meta["nn_module_stack"] = {"": (".".join(parts + suffix if parts else []), kind)}
