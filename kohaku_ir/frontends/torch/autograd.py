"""Keeps what a model tells autograd, which `torch.export` and its decompositions would drop."""

import contextlib
import operator
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

aten = torch.ops.aten
_HIDDEN_CHANGE = "a tensor is changed in place under no_grad or through detach; compute a new one instead"


def _custom_function(name: str) -> str:
    return f"{name} is a torch.autograd.Function, whose backward is not imported; spell it with detach"


@torch.library.custom_op("kohaku_ir::unknown_gradient", mutates_args=())
def _unknown_gradient(value: torch.Tensor, sources: list[torch.Tensor], cause: str) -> torch.Tensor:
    return value.clone()


_unknown_gradient.register_fake(lambda value, sources, cause: torch.empty_like(value))


@contextlib.contextmanager
def tracing_autograd() -> Iterator[None]:
    """While torch exports, mark the results of each `autograd.Function` and trace every change of mode."""
    # Models often bind `Function.apply` when they are defined, but that looks up its base's at each call.
    base = torch.autograd.Function.__base__

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        # A custom operator, such as the mark itself, stays in the graph and gets its converter's gradient.
        if cls.__name__.startswith("GeneratedBackwardFor_"):
            return super(base, cls).apply(*args, **kwargs)
        sources = [arg for arg in args if torch.is_tensor(arg)]

        def marked(result: Any) -> Any:
            value = _unknown_gradient(result, sources, _custom_function(cls.__name__))
            return result.copy_(value) if any(result is source for source in sources) else value

        return pytree.tree_map_only(torch.Tensor, marked, super(base, cls).apply(*args, **kwargs))

    def enter(self: Any) -> None:
        self.region = torch.no_grad() if self.mode else contextlib.nullcontext()
        self.region.__enter__()

    def leave(self: Any, *exception: Any) -> None:
        self.region.__exit__(*exception)

    with (
        torch.enable_grad(),
        mock.patch.object(base, "apply", classmethod(apply)),
        mock.patch.multiple(torch.inference_mode, __enter__=enter, __exit__=leave),
    ):
        yield


def _multi_margin_loss(
    x: Any, target: Any, p: int = 1, margin: float = 1, weight: Any = None, reduction: int = 1
) -> Any:
    """torch decomposes it even if it has a converter, into a `clamp` with a gradient on the margin."""
    rows, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    losses = (margin - rows.gather(1, labels) + rows).relu() ** p * (1 if weight is None else weight[labels])
    losses = torch.where(torch.arange(rows.shape[1], device=x.device) != labels, losses, 0).mean(1)
    return (losses.reshape(target.shape), losses.mean(), losses.sum())[reduction]


_RESPELLED = {aten.detach_.default: aten.detach.default, aten.multi_margin_loss.default: _multi_margin_loss}


@contextlib.contextmanager
def keeping_gradients(program: Any) -> Iterator[None]:
    """For a while, spell the program so that decomposing keeps its gradients: `no_grad` as `detach`."""
    added, targets = [], {}
    for node in _nodes(program):
        # Export puts `detach_` after every `torch.tensor([...])`, which the model may go on to fill.
        if node.target in _RESPELLED and node.args[0].target is not aten.lift_fresh_copy.default:
            targets[node], node.target = node.target, _RESPELLED[node.target]
        elif node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]:
            region = node.graph.owning_module.get_submodule(node.args[1].target).graph
            added += [_detach(region, x) for x in region.find_nodes(op="placeholder") if _is_float(x)]
    try:
        _recompile([*added, *targets])
        yield
    finally:
        for node, target in targets.items():
            node.target = target
        for node in added:
            node.replace_all_uses_with(node.args[0])
            node.graph.erase_node(node)
        _recompile([*added, *targets])


def gradient_obstacle(program: Any, is_traced_here: bool) -> str | None:
    """Within `keeping_gradients`, why no gradient of the program can be trusted, if there is a reason."""
    for node in _nodes(program):
        written = (
            _aliased(node) if getattr(getattr(node.target, "_schema", None), "is_mutable", False) else None
        )
        while written is not None:
            if written.target is aten.detach.default:
                return _HIDDEN_CHANGE
            written = _aliased(written)
        # All that a finished export keeps of a Function is the line that called it.
        call = None if is_traced_here else re.search(r"(\w+)\.apply\(", node.meta.get("stack_trace") or "")
        if call:
            return _custom_function(call[1])
    return None


def _nodes(program: Any) -> list[Any]:
    graphs = [part.graph for part in program.graph_module.modules() if isinstance(part, torch.fx.GraphModule)]
    return [node for graph in graphs for node in graph.nodes]


def _is_float(node: Any) -> bool:
    return torch.is_tensor(node.meta.get("val")) and node.meta["val"].is_floating_point()


def _detach(graph: Any, given: Any) -> Any:
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        detached = graph.call_function(aten.detach.default, (given,))
    given.replace_all_uses_with(detached, lambda user: user is not detached)
    return detached


def _recompile(edited: list[Any]) -> None:
    for graph in dict.fromkeys(node.graph for node in edited):
        graph.owning_module.recompile()


def _aliased(node: Any) -> Any:
    """The node whose memory this one's result shares, if there is one."""
    results = node.target._schema.returns if hasattr(node.target, "_schema") else []
    shares = node.target is operator.getitem or (results and results[0].alias_info is not None)
    return node.args[0] if shares and node.args and isinstance(node.args[0], torch.fx.Node) else None
