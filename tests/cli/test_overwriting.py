"""No command writes over one of its inputs, or over one output with another."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.onnx_models import make_model
from support.shell import kohaku_ir

import kohaku_ir as kir
from kohaku_ir.cli import demo


@pytest.fixture(autouse=True)
def inputs_of_every_kind(folder, monkeypatch):
    weights = {"w": np.ones((32, 32), np.float32), "unused": np.ones(512, np.float32)}
    model = make_model([onnx.helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": (8, 32)}, weights=weights)
    onnx.save(model, "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    np.savez("model.outputs.npz", x=np.load("x.npy"))
    Path("mine.toml").write_text("clusters = 2")
    Path("plugin.py").write_text("import beside_the_plugin")
    Path("beside_the_plugin.py").write_text("DEPTH = 2")
    shutil.copy("model.kir", "LOUD.KIR")
    shutil.copy("model.npz", "LOUD.NPZ")
    for link in ("link.kexe", "link.dot", "link.csv", "step.02.fold-constants.dot"):
        os.symlink("model.kir", link)
    os.symlink(".", "here")
    os.symlink("new.html", "dangling.json")
    os.symlink("mine.toml", "digit.npy")
    os.link("model.npz", "hard.npz")
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    for name in ("beside_the_plugin", f"<{folder.resolve() / 'plugin.py'}>"):
        sys.modules.pop(name, None)


def contents(folder):
    return {path.name: path.read_bytes() if path.is_file() else None for path in folder.iterdir()}


@pytest.mark.parametrize(
    "line",
    [
        "run model.kir --random --export model.json",
        "run model.kir --random --export model",
        "run model.kir --random --export here/model.JSON",
        "run model.kir --random -o hard.npz",
        "run model.kir -i x.npy -o x.npy",
        "run model.kir -i model.outputs.npz",
        "run model.kir -i model.outputs.npz -o y.npz --export model.outputs.json",
        "run LOUD.KIR --random --export LOUD.json",
        "run LOUD.KIR --random -o LOUD.npz",
        "report m.onnx -o m.onnx",
        "report m.onnx -o w",
        "report m.onnx -o unused",
        "report m.onnx --trace mine.toml --machine mine.toml",
        "report m.onnx --load plugin.py -o plugin.py",
        "report m.onnx --load plugin.py -o beside_the_plugin.py",
        "report model.kir -o model.npz",
        "compile model.kir -o link.kexe",
        "opt model.kir -o model.kir",
        "opt model.kir -p fold-constants -o hard.kir",
        "dot model.kir -o link.dot",
        "dot model.kir --target reference -p 'simplify, fold-constants' --each-pass -o step.dot",
        "sweep model.kir -o link.csv",
        "sweep m.onnx --journal m.onnx",
        "sweep m.onnx --journal w",
        "sweep model.kir --machine mine.toml --journal mine.toml",
        "demo -o . --machine mine.toml",
    ],
)
def test_an_input_is_not_overwritten(line, folder):
    before = contents(folder)
    code, out, err = kohaku_ir(line)
    assert (code, out) == (1, "") and "this command reads it" in err
    assert contents(folder) == before


def test_the_demo_keeps_its_own_model(folder, monkeypatch):
    monkeypatch.setattr(demo, "MODEL", Path(shutil.copy(demo.MODEL, folder)))
    assert "cannot write digits.onnx: this command reads it" in kohaku_ir("demo -o .").err


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("report m.onnx -o both --trace both", 1),
        ("report m.onnx -o new.html --trace here/new.html", 1),
        ("report m.onnx -o new.html --trace dangling.json", 1),
        ("run m.onnx --random -o case.npz --export case.json", 1),
        ("run m.onnx --random -o case.NPZ --export case", 1),
        ("sweep m.onnx -o table.json --journal here/table.json", 2),
    ],
)
def test_two_outputs_are_not_one_file(line, code, folder):
    before = contents(folder)
    outcome = kohaku_ir(line)
    assert outcome.code == code and "another output takes it" in outcome.err
    assert contents(folder) == before


def test_only_a_plain_file_is_replaced():
    os.mkfifo("pipe")
    assert "cannot write pipe: it is not a file" in kohaku_ir("report m.onnx -o pipe").err
    assert Path("pipe").is_fifo()


def test_earlier_outputs_and_updated_checks_are_rewritten():
    for _ in range(2):
        assert kohaku_ir("opt model.kir -p fold-constants -o folded.kir").code == 0
    assert kohaku_ir("opt folded.kir --update").code == 0
    assert "// check:" in Path("folded.kir").read_text()


def test_python_may_save_a_module_where_it_was_read():
    kir.Pipeline("fold-constants").run(kir.load("LOUD.KIR")).save("LOUD.KIR")
    assert "tensor.add" not in str(kir.load("LOUD.KIR"))


def test_suffixes_are_in_any_case(folder):
    os.rename("plugin.py", "PLUGIN.PY")
    before = set(contents(folder))
    assert kohaku_ir("run LOUD.KIR --load PLUGIN.PY --random -o Y.NPY --export CASE.JSON").code == 0
    del sys.modules[f"<{folder.resolve() / 'PLUGIN.PY'}>"]
    assert set(contents(folder)) - before == {"Y.NPY", "CASE.JSON", "CASE.npz"}
    os.rename("CASE.npz", "CASE.Npz")
    for name in ("CASE.JSON", "CASE.Npz", "CASE"):
        code, out, _ = kohaku_ir(f"replay {name} --json")
        assert code == 0 and json.loads(out)["total_cycles"] > 0
