"""ONNX's If, Loop and Scan. Branches are chosen and loops unrolled when compiling."""

import itertools
from collections.abc import Sequence

from kohaku_ir.frontends.onnx.building import OnnxBuilder as B
from kohaku_ir.frontends.onnx.building import Subgraph, Typed
from kohaku_ir.frontends.onnx.registry import register_converter
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError

Ints = Sequence[int] | None

_MOST_ITERATIONS = 10_000


@register_converter("If")
def _if(b: B, condition: Op, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Typed]:
    try:
        is_true = b.known(condition, "the condition").item()
    except KohakuError:
        return _either(b, b.reshape(condition, ()), then_branch.run([]), else_branch.run([]))
    return (then_branch if is_true else else_branch).run([])


def _either(b: B, condition: Op, firsts: list[Typed], seconds: list[Typed]) -> list[Typed]:
    """Both branches are computed, and the condition picks."""
    results = []
    for (first, narrow), (second, _) in zip(firsts, seconds, strict=True):
        if not (isinstance(first, Op) and isinstance(second, Op) and first.shape == second.shape):
            raise KohakuError("its branches differ in shape, so the condition must be known when compiling")
        results.append(Typed(b.where(condition, first, second), narrow))
    return results


@register_converter("Loop")
def _loop(
    b: B, count: Op | None = None, condition: Op | None = None, *initial: Op, body: Subgraph
) -> list[Typed]:
    carried, rows = b.typed(initial, 2), []
    if count is None and condition is None:
        raise KohakuError("it has neither a count nor a condition, so it never ends")
    most = None if count is None else b.known(count, "the count of a loop").item()
    if condition is None:
        _require_few(most or 0)
    going = b.constant(True) if condition is None else condition
    for number in itertools.count():
        if most is not None and number >= most:
            break
        if condition is not None and not b.known(going, "the condition of a loop").item():
            break
        _require_few(number + 1)
        (going, _), *results = body.run([Typed(b.constant(number)), Typed(going), *carried])
        carried = results[: len(initial)]
        rows.append(results[len(initial) :])
    return carried + _stacked(b, rows, body.output_count - 1 - len(initial), None, None)


@register_converter("Scan")
def _scan(
    b: B,
    *inputs: Op,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = None,
    scan_input_directions: Ints = None,
    scan_output_axes: Ints = None,
    scan_output_directions: Ints = None,
) -> list[Typed]:
    if b.opset < 9:
        raise KohakuError("its form in opset 8 is not supported; export at opset 9 or later")
    if not 0 < num_scan_inputs <= len(inputs):
        raise KohakuError(f"it cannot scan {num_scan_inputs} of its {len(inputs)} inputs")
    typed, zeros, rows = b.typed(inputs), [0] * num_scan_inputs, []
    carried = typed[:-num_scan_inputs]
    scanned = list(
        zip(typed[len(carried) :], scan_input_axes or zeros, scan_input_directions or zeros, strict=True)
    )
    count, *others = {x.shape[axis] for (x, _), axis, _ in scanned}
    if others:
        raise KohakuError("the inputs that it scans differ in length")
    _require_few(count)
    for at in range(count):
        elements = [
            Typed(b.select(x, axis, ~at if back else at), narrow) for (x, narrow), axis, back in scanned
        ]
        results = body.run([*carried, *elements])
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    return carried + _stacked(
        b, rows, body.output_count - len(carried), scan_output_axes, scan_output_directions
    )


def _require_few(iterations: int) -> None:
    if iterations > _MOST_ITERATIONS:
        raise KohakuError(f"it runs more than {_MOST_ITERATIONS:,} times, and loops are unrolled")


def _stacked(b: B, rows: list[list[Typed]], count: int, axes: Ints, directions: Ints) -> list[Typed]:
    """Each of the outputs that every iteration gives, along a new axis."""
    if count and not rows:
        raise KohakuError("it never runs, so the shapes of its stacked outputs are not known")
    columns = zip(zip(*rows, strict=True), axes or [0] * count, directions or [0] * count, strict=True)
    return [
        Typed(b.stack([each.value for each in column[:: -1 if back else 1]], axis), column[0].narrow)
        for column, axis, back in columns
    ]
