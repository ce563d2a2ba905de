import io

import numpy as np
import pytest

import kohaku_ir as kir
from kohaku_ir import debug
from kohaku_ir.dialects import tensor

MODULE = """\
kir 1
%x = tensor.input key="x" : float32[4]
%unused = tensor.exp value=%x
%y = tensor.relu value=%x
tensor.output key="y" value=%y
"""


@kir.register_pass("toy-drop-relu")
def drop_relu(module, ctx):
    for op in module.walk(tensor.Relu):
        ctx.rewriter.replace(op, op.value)


def idle(module, ctx):
    pass


def run(steps, *instruments):
    return kir.Pipeline(steps).run(kir.parse(MODULE), instruments=instruments)


@pytest.mark.parametrize(
    ("options", "headings"),
    [
        ({"before": "idle"}, ["before idle"]),
        ({"after": ["all"]}, ["after idle", "after eliminate-dead-code"]),
        ({"changed": True}, ["after eliminate-dead-code"]),
        ({"diff": True}, ["changed by eliminate-dead-code"]),
    ],
)
def test_printing_around_passes(options, headings):
    file = io.StringIO()
    run([idle, "eliminate-dead-code"], debug.PrintIR(file=file, **options))
    lines = file.getvalue().splitlines()
    assert [line.strip("/- ") for line in lines if line.startswith("//")] == headings
    assert ("-%exp0 = tensor.exp value=%input0 : float32[4]" in lines) == ("diff" in options)


def test_statistics_and_snapshots_see_the_passes_inside_a_fixed_point():
    statistics, snapshots = debug.Statistics(), debug.Snapshots()
    for _ in range(2):
        run("fixpoint(eliminate-dead-code)", snapshots, statistics)
    assert [(each.changed, each.difference) for each in statistics.passes] == [
        (True, {"tensor.exp": -1}),
        (False, {}),
    ]
    assert ["tensor.exp" in str(module) for _, module in snapshots.modules] == [True, False, False]


def test_the_first_pass_that_changes_the_numbers_is_named():
    steps = ["eliminate-dead-code", drop_relu, "simplify"]
    with pytest.raises(debug.NumbersChanged, match="pass 'toy-drop-relu' changed the numbers: output 'y'"):
        run(steps, debug.CheckNumbers())
    run(steps, debug.CheckNumbers({"x": np.ones(4)}))


def test_a_pass_that_makes_nan_is_caught():
    def poison(module, ctx):
        for op in module.walk(tensor.Relu):
            ctx.rewriter.replace(op, tensor.Sqrt(op.value))

    with pytest.raises(debug.NumbersChanged, match="moved by inf"):
        run([poison], debug.CheckNumbers({"x": [-1, 0, 1, 1]}))


def check(tmp_path, comments, module=MODULE, **options):
    path = tmp_path / "case.kir"
    path.write_text(module + "".join(f"// {comment}\n" for comment in comments))
    debug.check_file(path, **options)
    return path


def test_expectations_that_hold(tmp_path):
    checks = [
        "check: tensor.input",
        "check-not: tensor.exp",
        r"check-next: %relu{{\d+}} =",
        "check: tensor.output",
    ]
    check(tmp_path, ["pipeline: eliminate-dead-code", "run:", *checks])
    check(tmp_path, ["pipeline: toy-drop-relu", "run:", "error: changed the numbers"])
    check(tmp_path, [], MODULE.replace("value=%y", "value=%y : float32[5] // error: its operands give"))


@pytest.mark.parametrize(
    ("comments", "message"),
    [
        ([], "expects nothing"),
        (["check: tensor.relu", "check: tensor.input"], r"case.kir:7: .* is not on or after line 5"),
        (["check: tensor.input", "check-next: tensor.relu"], "is not on line 3"),
        (["check-not: tensor.exp"], "must not appear"),
        (["pipeline: toy-drop-relu", "run:"], "unexpected error: .* changed the numbers"),
        (["error: boom"], "but got none"),
        (["check-nxt: x"], "did you mean 'check-next'"),
    ],
)
def test_expectations_that_fail(tmp_path, comments, message):
    with pytest.raises(kir.KohakuError, match=message):
        check(tmp_path, comments)


def test_an_expected_error_must_be_on_its_line_and_not_only_in_its_comment(tmp_path):
    broken = MODULE.replace("tensor.relu", "tensor.rellu")
    check(tmp_path, [], broken.replace("rellu value=%x", "rellu value=%x // error: unknown op"))
    for edit in (
        ("exp value=%x", "exp value=%x // error: unknown op"),
        ("rellu value=%x", "rellu // error: boom"),
    ):
        with pytest.raises(debug.ExpectationError):
            check(tmp_path, [], broken.replace(*edit))


def test_checks_can_be_regenerated(tmp_path):
    module = MODULE.replace('key="y"', 'key="{{y}} // z"')
    path = check(tmp_path, ["pipeline: eliminate-dead-code", "check: stale"], module, update=True)
    text = path.read_text()
    assert "stale" not in text
    debug.check_file(path)
    debug.check_file(path, update=True)
    assert path.read_text() == text
    path.write_text(text.replace("eliminate-dead-code", "toy-drop-relu"))
    with pytest.raises(debug.ExpectationError):
        debug.check_file(path)
