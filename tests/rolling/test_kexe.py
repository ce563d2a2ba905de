"""Saved executables."""

import json
import random
from pathlib import Path

import attrs
import numpy as np
import pytest
import variable_length
from support.shell import kohaku_ir
from support.stacks import arrays_for, bits, residual_mlp

import kohaku_ir as kir
from kohaku_ir.dialects import choreo
from kohaku_ir.machine import resolve_machine
from kohaku_ir.support.archives import npz_bytes, read_npz
from kohaku_ir.targets.tpu.codegen import program

SAMPLES = Path(__file__).parents[1] / "data" / "formats"


def small_model():
    """It has constants, a lookup, a loop, and work for every kind of unit."""
    rng, b = np.random.default_rng(0), kir.Builder()
    x = b.embedding(b.input("ids", (4,), dtype="int64"), b.constant(rng.normal(size=(10, 32))))
    for n in range(4):
        with b.layer(f"layer{n}"):
            x = b.relu(b.matmul(x, b.constant(rng.normal(size=(32, 32)) / 4)))
    return b.finish({"y": b.softmax(x, -1)})


IDS = {"ids": [3, 9, 0, -2]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "small.kexe"
    exe = kir.compile(small_model(), machine="2+2", dram_latency=7)
    exe.save(path)
    return exe, path


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(program, "template_of", None)
    monkeypatch.setattr(kir.Pipeline, "run", None)


def test_a_loaded_executable_runs_the_same_instructions_without_compiling(saved, tmp_path, monkeypatch):
    exe, path = saved
    forbid_compiling(monkeypatch)
    loaded = kir.load_executable(path)
    assert str(loaded.module) == str(exe.module) and list(loaded.module.walk(choreo.Repeat))
    assert bits(loaded.run(IDS)) == bits(exe.run(IDS))
    assert loaded.estimate() == exe.estimate()
    exports = []
    for each in (exe, loaded):
        each.export(tmp_path / "case.json", IDS)
        exports.append([(tmp_path / name).read_bytes() for name in ("case.json", "case.npz")])
    assert exports[0] == exports[1]
    loaded.save(tmp_path / "again.kexe")
    assert (tmp_path / "again.kexe").read_bytes() == path.read_bytes()
    with pytest.raises(kir.KohakuError, match="holds the index 10"):
        loaded.run({"ids": [10, 0, 0, 0]})


def test_the_sample_of_version_1_still_runs(monkeypatch):
    forbid_compiling(monkeypatch)
    result = kir.load_executable(SAMPLES / "executable-1.kexe").run(IDS)
    expected = read_npz(SAMPLES / "executable-1.outputs.npz")
    assert result["y"].tobytes() == expected["y"].tobytes()
    assert result.report.instructions == expected["instructions"]


def test_an_unregistered_machine_and_a_gradient_are_kept(tmp_path):
    machine = attrs.evolve(resolve_machine("2+2"), name="mine", host_wait_cycles=50)
    module = kir.grad(residual_mlp(3), wrt=["x0"])
    exe = kir.compile(module, machine=machine, mover=False)
    exe.save(tmp_path / "a.kexe")
    inputs = arrays_for(module)
    inputs["d_y0"] *= 1e-6
    before, after = exe.run(inputs), kir.load_executable(tmp_path / "a.kexe").run(inputs)
    assert bits(before) == bits(after) and before.report == after.report and after.report.scale > 1


def test_every_count_of_a_trip_runs_after_loading(tmp_path):
    exe = kir.compile(variable_length.build(128))
    exe.save(tmp_path / "a.kexe")
    loaded = kir.load_executable(tmp_path / "a.kexe")
    for length in (1, 70, 128):
        inputs = arrays_for(exe.module) | {"length": length}
        assert bits(loaded.run(inputs)) == bits(exe.run(inputs))


@pytest.mark.parametrize(
    ("target", "options"), [("reference", {}), ("cpu", {"threads": 1}), ("interp", {"scheduler": "reverse"})]
)
def test_every_target_can_be_saved(target, options, tmp_path):
    exe = kir.compile(small_model(), target, **options)
    exe.save(tmp_path / "a.kexe")
    assert bits(kir.load_executable(tmp_path / "a.kexe").run(IDS)) == bits(exe.run(IDS))


def test_damage_is_refused_or_harmless(saved, tmp_path):
    _, path = saved
    raw, rng, damaged = path.read_bytes(), random.Random(0), tmp_path / "damaged.kexe"
    for at in [*rng.sample(range(len(raw)), 60), *range(len(raw) - 400, len(raw), 17)]:
        for contents in (raw[:at], raw[:at] + bytes([raw[at] ^ 4]) + raw[at + 1 :]):
            damaged.write_bytes(contents)
            try:
                kir.load_executable(damaged).save(tmp_path / "again.kexe")
            except kir.KohakuError as error:
                assert "damaged.kexe" in str(error)
            else:
                assert (tmp_path / "again.kexe").read_bytes() == raw


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kexe": 3}, "version 3 of the format.*upgrade"),
        ({"target": "gpu"}, "unknown target 'gpu'"),
        ({"options": {"colour": 1}}, "colour"),
        ({"machine": {"name": "x", "clusters": 1, "cores": [], "ports": []}}, "damaged"),
        ({"code": {}}, "damaged"),
        ({"code": None}, "damaged"),
    ],
)
def test_a_newer_or_inconsistent_file_is_refused(saved, tmp_path, change, message):
    members = read_npz(saved[1])
    manifest = json.loads(members["manifest"].tobytes()) | change
    members["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    (tmp_path / "a.kexe").write_bytes(npz_bytes(members))
    with pytest.raises(kir.KohakuError, match=message):
        kir.load_executable(tmp_path / "a.kexe")


def test_other_files_are_refused(saved, tmp_path):
    np.savez(tmp_path / "arrays.npz", x=np.zeros(2))
    np.savez(tmp_path / "objects.npz", manifest=np.array([{}], object))
    for name, message in [
        ("arrays.npz", "is not a .kexe"),
        ("objects.npz", "pickled"),
        ("none", "cannot read"),
    ]:
        with pytest.raises(kir.KohakuError, match=message):
            kir.load_executable(tmp_path / name)
    with pytest.raises(kir.KohakuError, match="load_executable"):
        kir.load(saved[1])
    with pytest.raises(kir.KohakuError, match=r"saved as a \.kexe"):
        saved[0].save(tmp_path / "model.onnx")


def test_a_failed_save_leaves_the_old_file(saved, tmp_path, monkeypatch):
    def full(self, data):
        with self.open("wb") as file:
            file.write(data[:100])
        raise OSError(28, "No space left on device")

    (tmp_path / "a.kexe").write_bytes(b"old")
    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(kir.KohakuError, match="No space"):
        saved[0].save(tmp_path / "a.kexe")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_the_commands_compile_and_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    residual_mlp(5).save("deep.kir")
    code, out, _ = kohaku_ir("compile deep.kir --machine 2+2 --explain")
    assert code == 0 and "wrote deep.kexe" in out and "differ in role of choreo.tensor" in out
    compiled = json.loads(kohaku_ir("compile deep.kir --machine 2+2 --json").out)
    assert compiled["loops"][0]["count"] >= 3
    saved = json.loads(kohaku_ir("run deep.kexe --random -o saved.npz --json").out)
    assert kohaku_ir("run deep.kir --machine 2+2 --random -o direct.npz").code == 0
    assert Path("saved.npz").read_bytes() == Path("direct.npz").read_bytes()
    assert saved["total_cycles"] == pytest.approx(compiled["total_cycles"], rel=0.01)
    for line, message in [
        ("run deep.kexe --random --machine 6+4", "compiled already"),
        ("compile deep.kexe", "compiled already"),
        ("compile deep.kir -o deep.kir", ".kexe"),
        ("compile deep.kir -o nowhere/a.kexe", "no folder"),
    ]:
        code, _, err = kohaku_ir(line)
        assert code == 1 and message in err
