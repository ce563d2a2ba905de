"""ONNX's recurrent ops and its control flow, against onnxruntime."""

import numpy as np
import pytest
from onnx import helper, parser
from support.arrays import assert_strictly_close
from support.lowered import error
from support.onnx_models import load_model, make_model, run_onnxruntime

import kohaku_ir as kir

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def recurrence(op_type, steps, batch, size, has_all_inputs, **attributes):
    rng = np.random.default_rng(0)
    count, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[op_type] * size

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    inputs = {"x": normal(steps, batch, 8)}
    weights = {
        "w": normal(count, rows, 8) / 3,
        "r": normal(count, rows, size) / size**0.5,
        "b": normal(count, 2 * rows) / 3,
    }
    names, states = [*inputs, *weights], ["h", "c"][: 1 + (op_type == "LSTM")]
    if has_all_inputs:
        inputs["lengths"] = np.array([steps, 1, 2][:batch], np.int32)
        inputs |= {name: normal(count, batch, size) for name in states}
        weights |= {"p": normal(count, 3 * size)} if op_type == "LSTM" else {}
        names += [name for name in (*inputs, *weights) if name not in names]
    outputs = ["y", *(f"last_{name}" for name in states)]
    node = helper.make_node(op_type, names, outputs, hidden_size=size, **attributes)
    return make_model([node], inputs, outputs, weights), inputs


def assert_matches(model, inputs, folder):
    result = kir.compile(load_model(model, folder), "reference").run(inputs)
    for actual, expected in zip(result.values(), run_onnxruntime(model, inputs), strict=True):
        assert_strictly_close(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    "op_type, attributes",
    [
        ("RNN", {"direction": "reverse", "clip": 0.7}),
        ("RNN", {"activations": ["LeakyRelu"], "activation_alpha": [0.3]}),
        ("GRU", {"direction": "bidirectional", "clip": 0.7}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"direction": "bidirectional", "clip": 0.7}),
        ("LSTM", {"input_forget": 1}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Softsign", "ScaledTanh"],
                "activation_alpha": [0.3, 2.0],
                "activation_beta": [0.4, 0.5],
            },
        ),
    ],
)
def test_recurrences(op_type, attributes, tmp_path):
    assert_matches(*recurrence(op_type, 4, 3, 5, True, **attributes), tmp_path)


@pytest.mark.parametrize("op_type", ["LSTM", "GRU"])
def test_time_steps_roll_into_a_loop_on_the_tpu(op_type, tmp_path):
    model, inputs = recurrence(op_type, 9, 4, 64, False)
    exe = kir.compile(load_model(model, tmp_path))
    assert max(loop.count for loop in exe.module.walk("choreo.repeat")) >= 6
    for actual, expected in zip(exe.run(inputs).values(), run_onnxruntime(model, inputs), strict=True):
        assert error(actual, expected) < 0.03


def parsed(body, outputs="float[] y"):
    return parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 18]> g (float[3, 2] x) => ({outputs}) {{ {body} }}'
    )


X = {"x": np.arange(6, dtype=np.float32).reshape(3, 2) - 2}
LOOP = """
    one = Constant <value_float = 1.0> ()
    three = Constant <value_int = 3> ()
    true = Constant <value = bool {{1}}> ()
    last, y = Loop ({count}, true, x) <
      body = b (int64 i, bool c, float[] v) => (bool go, float[] next, float[] row) {{
        go = {condition}
        is_late = Greater (i, three)
        next = If (is_late) <
            then_branch = t () => (float[] a) {{ a = Add (v, one) }},
            else_branch = e () => (float[] m) {{ m = Mul (v, x) }}>
        row = Neg (next)
    }}>
"""


def test_a_loop_with_a_branch_reads_the_graphs_around_it(tmp_path):
    body = "n = Constant <value_int = 6> ()" + LOOP.format(count="n", condition="Identity (c)")
    assert_matches(parsed(body, "float[] y, float[] last"), X, tmp_path)
    assert_matches(parsed(LOOP.format(count='""', condition="Less (i, three)")), X, tmp_path)


@pytest.mark.parametrize(
    "before, count, condition, message",
    [
        (
            "s = ReduceSum <keepdims = 0> (x) n = Cast <to = 7> (s)",
            "n",
            "Identity (c)",
            "count of a loop must be known",
        ),
        ("s = ReduceSum <keepdims = 0> (x)", '""', "Less (s, one)", "condition of a loop must be known"),
        ("", '""', "Identity (c)", "more than 20 times"),
        ("n = Constant <value_int = 0> ()", "n", "Identity (c)", "never runs"),
    ],
)
def test_loops_that_cannot_be_unrolled(before, count, condition, message, tmp_path, monkeypatch):
    monkeypatch.setattr("kohaku_ir.frontends.onnx.control._MOST_ITERATIONS", 20)
    with pytest.raises(kir.KohakuError, match=message):
        load_model(parsed(before + LOOP.format(count=count, condition=condition)), tmp_path)


def test_a_scan_backward_along_another_axis(tmp_path):
    body = """
    first = Constant <value_floats = [1.0, 2.0, 3.0]> ()
    last, y = Scan (first, x) <
        num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        scan_output_axes = [1], scan_output_directions = [1],
        body = b (float[3] s, float[3] e) => (float[3] next, float[3] row) {
            next = Add (s, e)
            row = Mul (next, e)
        }>
    """
    assert_matches(parsed(body, "float[] y, float[] last"), X, tmp_path)


def test_branches(tmp_path):
    text = """
    zero = Constant <value_float = 0.0> ()
    total = ReduceSum <keepdims = 0> ({tested})
    c = Greater (total, zero)
    y = If (c) <
        then_branch = t () => (float[] a) {{ a = {then} }},
        else_branch = e () => (float[] m) {{ m = Neg (x) }}>
    """
    for sign in (1, -1):
        assert_matches(parsed(text.format(tested="x", then="Relu (x)")), {"x": sign * X["x"]}, tmp_path)
    untaken = load_model(parsed(text.format(tested="zero", then="Det (x)")), tmp_path)
    assert np.array_equal(kir.compile(untaken, "reference").run(X)["y"], -X["x"])
    with pytest.raises(kir.KohakuError, match="branches differ in shape"):
        load_model(parsed(text.format(tested="x", then="Transpose (x)")), tmp_path)
