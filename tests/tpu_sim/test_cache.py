"""The disk cache, with a kernel small enough to compile in a moment."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from kohaku_ir.targets.tpu.sim.cache import kernel
from kohaku_ir.targets.tpu.sim.state import int64s_at


def increment(address):
    int64s_at(address)[0] += 1


def was_cached():
    compiled, counter = kernel(increment), np.zeros(1, np.int64)
    compiled(counter.ctypes.data)
    assert counter[0] == 1
    return bool(compiled.stats.cache_hits)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KOHAKU_IR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "cache"


@pytest.mark.parametrize(
    "damage", [lambda raw: b"", lambda raw: raw[:900], lambda raw: raw[:900] + b"?" + raw[901:]]
)
def test_a_damaged_file_is_rebuilt(folder, damage):
    assert [was_cached(), was_cached()] == [False, True]
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [was_cached(), was_cached()] == [False, True]


def test_a_home_that_cannot_be_written(folder, monkeypatch):
    folder.write_text("a file, where a folder should be")
    monkeypatch.delenv("KOHAKU_IR_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(folder))
    assert [was_cached(), was_cached()] == [False, True]
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    assert [was_cached(), was_cached()] == [False, False]


def test_a_folder_that_anyone_can_write_is_not_used(folder):
    assert not was_cached()
    folder.chmod(0o777)
    assert not was_cached()


def test_two_processes_at_once(folder):
    def start():
        command = [sys.executable, "-c", "import test_cache; print(test_cache.was_cached())"]
        environment = os.environ | {"TMPDIR": str(folder.parent)}
        return subprocess.Popen(command, cwd=Path(__file__).parent, env=environment, stdout=subprocess.PIPE)

    for process in [start(), start()]:
        process.communicate()
        assert process.returncode == 0
    assert len(list(folder.iterdir())) == 1
    assert start().communicate()[0].strip() == b"True"
