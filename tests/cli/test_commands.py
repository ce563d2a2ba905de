import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from support.shell import kohaku_ir, python

import kohaku_ir as kir
from kohaku_ir.cli.app import COMMANDS

PASSES = """
import kohaku_ir as kir

@kir.register_pass("drop-relu")
def drop_relu(module, ctx):
    "Forget every ReLU."
    for op in module.walk("tensor.relu"):
        ctx.rewriter.replace(op, op.value)

@kir.register_pass("crash")
class Crash(kir.Pass):
    by: int = 1

    def run(self, module, ctx):
        drop_relu(module, ctx)
        1 / self.by

@kir.register_pass("spin")
def spin(module, ctx):
    print("spinning", flush=True)
    while True:
        pass
"""


def expected():
    return kir.compile(kir.load("model.kir"), "reference").run({"x": np.load("x.npy")})["y"]


@pytest.mark.parametrize("command", ["", *(command.__name__ for command in COMMANDS)])
def test_help_has_examples(command):
    code, out, _ = kohaku_ir(f"{command} --help")
    assert code == 0
    assert f"\n    kohaku-ir {command}" in out.partition("Examples:")[2]


def test_starting_up_loads_nothing_heavy():
    script = (
        "import sys, kohaku_ir.cli as c; c.main(['--help']); c.main(['--version']); c.main(['passes']);"
        "print([name for name in ('numba', 'llvmlite', 'onnx', 'torch', 'networkx') if name in sys.modules])"
    )
    out = python("-c", script).out
    assert "\nkohaku-ir 0." in out
    assert out.endswith("\n[]\n")


@pytest.mark.parametrize("given", ["x=x.npy", "x.npy", "inputs.npz"])
def test_run_writes_the_outputs(given):
    np.savez("inputs.npz", x=np.load("x.npy"))
    code, out, _ = kohaku_ir(f"run model.kir --target reference --input {given} --json")
    assert code == 0
    assert json.loads(out)["outputs"] == {"y": {"shape": [8, 32], "dtype": "float32"}}
    np.testing.assert_array_equal(np.load("model.outputs.npz")["y"], expected())


def test_run_adds_gradients_and_fills_in_random_inputs():
    assert kohaku_ir("run model.kir --target reference --grad x -i x=x.npy --random -o both.npz").code == 0
    both = np.load("both.npz")
    np.testing.assert_array_equal(both["y"], expected())
    assert both["d_x"].any()


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("run absent.onnx", 1, "cannot read absent.onnx"),
        ("run model.kir", 1, "no array was given for the input 'x'"),
        ("run model.kir -i xx=x.npy", 1, "did you mean 'x'"),
        ("run model.kir -i x=model.kir", 1, "not an .npy file"),
        ("run model.kir -i x=x.npy -i x.npy", 1, "given twice"),
        ("run model.kir --random -o absent/y.npz", 1, "there is no folder absent"),
        ("run model.kir --random -o model.npz", 1, "choose another name"),
        ("run model.kir --random --grad x -o y.npy", 1, "name an .npz file"),
        ("run model.kir --random --target referense", 1, "did you mean 'reference'"),
        ("run model.kir --random --target reference --option thread=2", 1, "unknown option of target"),
        ("run model.kir --shape x=1,N", 2, "--shape x=1,3,224,224"),
        ("run model.kir --shape x=1,32", 1, "cannot have the shape"),
        ("run model.kir --limit ops=2", 1, "--limit ops=N"),
        ("run model.kir --limit opps=2", 1, "did you mean 'ops'"),
        ("run model.kir --imput x.npy", 2, "--input"),
        ("opt model.kir --target reference -p fold-constant", 1, "did you mean 'fold-constants'"),
        ("opt model.kir --target reference -p simplify --stop-after simplfy", 1, "did you mean 'simplify'"),
        ("opt model.kir --target reference -p simplify --print-after simplfy", 1, "did you mean 'simplify'"),
        ("opt model.kir --load x.npy", 1, "must end in .py"),
        ("opt model.kir --expect", 4, "expects nothing"),
        ("dot model.kir -o model.jpg", 1, "'.svg'"),
        ("dot model.kir --section 0", 1, "no sections"),
        ("passes simplfy", 1, "did you mean 'simplify'"),
        ("rn", 2, "No such command"),
    ],
)
def test_mistakes_get_a_message_an_exit_code_and_no_files(line, code, message, folder):
    before = sorted(folder.iterdir())
    outcome = kohaku_ir(line)
    assert (outcome.code, outcome.out) == (code, "")
    assert message in outcome.err
    assert sorted(folder.iterdir()) == before


def test_opt_prints_the_module_apart_from_all_else():
    code, out, err = kohaku_ir(
        "opt model.kir --target reference -p 'simplify, fold-constants' --diff --stats"
    )
    assert code == 0
    assert "tensor.add" not in str(kir.parse(out, saved_constants()))
    assert "changed by fold-constants" in err
    assert "-1 tensor.add" in err


def saved_constants():
    code, out, _ = kohaku_ir("opt model.kir --target reference -p fold-constants -o folded.kir --json")
    assert (code, [row["pass"] for row in json.loads(out)["passes"]]) == (0, ["fold-constants"])
    return dict(np.load("folded.npz"))


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("-p 'fold-constants, crash{by=0}'", 3, "pass 'crash' failed: ZeroDivisionError"),
        ("-p 'fold-constants, drop-relu, simplify' --check", 4, "pass 'drop-relu' changed the numbers"),
    ],
)
def test_a_failing_pass_leaves_one_file_that_reproduces_it(flags, code, message, folder):
    (folder / "passes.py").write_text(PASSES)
    command = ["sh", "-c", f"{sys.executable} -m kohaku_ir opt model.kir --load passes.py {flags}"]
    first = subprocess.run(command, capture_output=True, text=True)
    assert first.returncode == code
    error, advice = first.stderr.splitlines()
    assert message in error

    for name in ("model.kir", "model.npz"):
        os.remove(name)
    assert "tensor.add" not in (folder / "model.failure.kir").read_text()
    again = python("-m", "kohaku_ir", *advice.split()[2:])
    assert (again.code, again.err) == (code, error + "\n")
    assert len(list(folder.glob("*.kir"))) == 1
    assert "unknown pass" in kohaku_ir("opt model.failure.kir").err


def test_loaded_passes_are_listed_and_a_broken_file_is_named(folder):
    (folder / "mine.py").write_text(PASSES)
    listed = {
        entry["name"]: entry
        for entry in json.loads(python("-m", "kohaku_ir", "passes", "--load", "mine.py", "--json").out)
    }
    assert listed["drop-relu"]["description"] == "Forget every ReLU."
    assert listed["crash"]["fields"] == [{"name": "by", "type": "int", "default": "1"}]
    (folder / "broken.py").write_text("\nundefined")
    assert "NameError: name 'undefined' is not defined (at " in kohaku_ir("passes --load broken.py").err


def test_ctrl_c_stops_at_once_and_keeps_the_old_output(folder):
    (folder / "mine.py").write_text(PASSES)
    (folder / "out.kir").write_text("old")
    command = [
        sys.executable,
        "-m",
        "kohaku_ir",
        "opt",
        "model.kir",
        "--load",
        "mine.py",
        "-p",
        "spin",
        "-o",
        "out.kir",
    ]
    # A test runner in the background ignores the signal, and its children would too.
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert process.stdout.readline() == b"spinning\n"
            process.send_signal(signal.SIGINT)
            assert process.wait(10) == 130
        finally:
            process.kill()
        assert b"Traceback" not in process.stderr.read()
    assert (folder / "out.kir").read_text() == "old"


def test_a_closed_pipe_gives_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [sys.executable, "-m", "kohaku_ir", "dot", "model.kir"], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_dot_draws_after_each_pass_that_edits(folder):
    code, out, _ = kohaku_ir(
        "dot model.kir --target reference -p 'simplify, fold-constants' --each-pass -o s.dot"
    )
    assert (code, out.split()) == (0, ["s.00.input.dot", "s.02.fold-constants.dot"])
    assert (folder / "s.00.input.dot").read_text() == kohaku_ir("dot model.kir").out
    assert "tensor.add" not in (folder / "s.02.fold-constants.dot").read_text()
