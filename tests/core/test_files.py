import io
import pickle
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import toy

import kohaku_ir as kir
from kohaku_ir.support.archives import npz_bytes, read_npy, read_npz
from kohaku_ir.text.printer import print_module

SAMPLES = Path(__file__).parents[1] / "data" / "formats"


@pytest.fixture
def saved(tmp_path):
    toy.with_weights().save(tmp_path / "model.kir")
    return tmp_path / "model.kir"


def one_line(call, *args):
    with pytest.raises(kir.KohakuError) as caught:
        call(*args)
    return str(caught.value).splitlines()[0]


def test_large_constants_go_beside_the_text(saved):
    assert len(saved.read_text()) < 400
    loaded = kir.load(saved)
    np.testing.assert_array_equal(next(loaded.walk(toy.Constant)).data.array, np.arange(100))
    assert next(loaded.walk()).location == f"{saved}:2"
    before = saved.with_suffix(".npz").read_bytes()
    loaded.save(saved)
    assert saved.with_suffix(".npz").read_bytes() == before


def test_embedded_constants_need_no_other_file():
    module = toy.with_weights()
    assert str(kir.parse(print_module(module, embed=True), {})) == str(module)


def test_missing_foreign_and_altered_constants_are_named(saved):
    beside = saved.with_suffix(".npz")
    (digest,) = read_npz(beside)
    beside.write_bytes(npz_bytes({digest: np.ones(100, np.float32)}))
    assert "is damaged" in one_line(kir.load, saved)
    beside.write_bytes(npz_bytes({digest: np.array(["text"])}))
    assert "is damaged" in one_line(kir.load, saved)
    beside.write_bytes(npz_bytes({"other": np.ones(3)}))
    assert "not among those stored" in one_line(kir.load, saved)
    beside.unlink()
    assert f"cannot read {beside}" in one_line(kir.load, saved)


@pytest.mark.parametrize("suffix", [".kir", ".onnx", ".PT2"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "model"),
        (b"<!DOCTYPE html><html>Not Found</html>", "model"),
    ],
)
def test_foreign_files_are_refused_by_name(tmp_path, suffix, content, message):
    path = tmp_path / f"model{suffix}"
    path.write_bytes(content)
    assert message in one_line(kir.load, path)


def test_paths_that_hold_no_model(tmp_path):
    (tmp_path / "model.txt").write_text("kir 1")
    assert "No such file" in one_line(kir.load, tmp_path / "absent.kir")
    assert "a folder" in one_line(kir.load, tmp_path)
    assert "ends in .onnx" in one_line(kir.load, tmp_path / "model.txt")
    assert "takes the path" in one_line(kir.load, 3)


def test_utf16_from_a_windows_shell_loads(tmp_path):
    (tmp_path / "a.kir").write_text(toy.SAMPLE, "utf-16")
    assert str(kir.load(tmp_path / "a.kir")) == toy.SAMPLE


def test_a_text_cut_anywhere_is_refused_or_loses_nothing(saved):
    whole = saved.read_text()
    for end in range(len(whole)):
        saved.write_text(whole[:end])
        try:
            module = kir.load(saved)
        except kir.KohakuError:
            continue
        assert str(module) == whole


def test_a_damaged_archive_is_refused_or_reads_the_same(saved):
    beside, rng = saved.with_suffix(".npz"), random.Random(0)
    whole = beside.read_bytes()
    cuts = [whole[:end] for end in range(0, len(whole), 7)]
    flips = [whole[:at] + bytes([rng.randrange(256)]) + whole[at + 1 :] for at in range(len(whole))]
    refused = 0
    for content in cuts + flips:
        beside.write_bytes(content)
        try:
            assert str(kir.load(saved)) == str(toy.with_weights())
        except kir.KohakuError:
            refused += 1
    assert refused > len(cuts) + 400


def test_archives_run_no_code_and_allocate_no_more_than_they_hold(tmp_path, monkeypatch):
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    assert "pickled" in one_line(read_npz, tmp_path / "objects.npz")
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps([1]))
    assert "not an .npy" in one_line(read_npy, tmp_path / "pickle.npy")

    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (1 << 40,)}
    )
    (tmp_path / "boast.npy").write_bytes(header.getvalue())
    assert "ends before" in one_line(read_npy, tmp_path / "boast.npy")

    with zipfile.ZipFile(tmp_path / "bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(1 << 22))
    monkeypatch.setattr(kir.limits, "file_bytes", 1 << 20)
    assert "when decompressed" in one_line(read_npz, tmp_path / "bomb.npz")


@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_files_and_no_others(saved, monkeypatch, fault):
    before = {path: path.read_bytes() for path in saved.parent.iterdir()}
    write = Path.write_bytes

    def write_until_the_text(path, data):
        write(path, data[:10])
        if ".kir" in path.name:
            raise fault

    monkeypatch.setattr(Path, "write_bytes", write_until_the_text)
    with pytest.raises(kir.KohakuError if isinstance(fault, OSError) else KeyboardInterrupt):
        toy.with_weights(50).save(saved)
    assert {path: path.read_bytes() for path in saved.parent.iterdir()} == before


def test_saving_does_not_overwrite_a_users_own_archive(tmp_path):
    np.savez(tmp_path / "model.npz", x=np.ones(3))
    assert "holds other arrays" in one_line(toy.with_weights().save, tmp_path / "model.kir")
    assert list(read_npz(tmp_path / "model.npz")) == ["x"]


def test_version_1_of_the_text_form_still_loads():
    module = kir.load(SAMPLES / "version1.kir")
    x = np.arange(8, dtype=np.float32)[None] - 4
    expected = np.maximum(x @ np.arange(32).reshape(8, 4) + [1, 2, 3, -400], 0)
    np.testing.assert_array_equal(kir.compile(module, "reference").run({"x": x})["y"], expected)
