"""The package as its users get it: built, installed elsewhere, and run away from the checkout."""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
SOURCES = ("kohaku_ir", "passes", "targets", "pyproject.toml", "README.md")
NOT_SOURCE = shutil.ignore_patterns("__pycache__", "build", "*.egg-info")


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def environment(folder):
    """A virtual environment that has this one's packages, but not kohaku_ir: its `bin` folder."""
    venv.create(folder)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if "kohaku" not in entry.name and entry.name != "__pycache__":
            (packages / entry.name).symlink_to(entry)
    return folder / "bin"


def pip(bin_folder, command, *arguments):
    call(
        bin_folder / "python",
        "-m",
        "pip",
        command,
        "-q",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        *arguments,
    )


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    folder.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=NOT_SOURCE)
        else:
            shutil.copy(ROOT / name, folder)
    return folder


def run_demo(bin_folder, tmp_path, **variables):
    work = tmp_path / "my wörk"
    work.mkdir()
    for name in ("passes.py", "targets.py"):
        (work / name).write_text("raise SystemExit('a file of the user was imported')")
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    assert "2 of 2 right" in call(bin_folder / "kohaku-ir", "demo", "--count", 2, cwd=work, env=env)
    call(
        bin_folder / "python",
        "-m",
        "kohaku_ir",
        "report",
        "out/digits.onnx",
        "--target",
        "reference",
        cwd=work,
        env=env,
    )
    return work


def test_each_dependency_has_a_floor_and_numba_a_ceiling():
    declared = map(
        Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    )
    for requirement in declared:
        bounds = {each.operator for each in requirement.specifier}
        assert bounds == ({">=", "<"} if requirement.name == "numba" else {">="}), requirement
        assert metadata.version(requirement.name) in requirement.specifier, requirement


def test_a_wheel_runs_the_demo_and_takes_the_example_plugin(source, tmp_path):
    bin_folder = environment(tmp_path / "env")
    pip(bin_folder, "wheel", "-w", tmp_path, source)
    shutil.rmtree(source)
    plugin = shutil.copytree(ROOT / "examples" / "plugin", tmp_path / "plugin", ignore=NOT_SOURCE)
    pip(bin_folder, "install", *tmp_path.glob("*.whl"), plugin)
    work = run_demo(bin_folder, tmp_path)

    assert "passed" in call(
        bin_folder / "kohaku-ir", "opt", plugin / "cases" / "factor.kir", "--expect", cwd=work
    )
    printed = call(bin_folder / "python", "-m", "kohaku_ir_example", cwd=work)
    assert "131,072 of 262,144 multiplies" in printed
    assert "131,072 of 131,072 multiplies" in printed
    assert float(re.search(r"differs by ([\d.]+)%", printed)[1]) < 4
    before, after = map(int, re.search(r"(\d+) -> (\d+) cycles, with the same bits", printed).groups())
    assert after < 0.85 * before


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_a_git_url_runs_the_demo_with_a_home_that_cannot_be_written(source, tmp_path):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "--no-gpg-sign", "-m", "All"]):
        call(*git, *arguments)
    bin_folder = environment(tmp_path / "env")
    pip(bin_folder, "install", f"git+{source.as_uri()}")
    shutil.rmtree(source)
    # Kernels then go to the temporary folder. Those compiled already are put there, to save the time.
    fallback = tmp_path / f"kohaku_ir-{os.getuid()}"
    fallback.mkdir(mode=0o700)
    for kernel in (Path.home() / ".cache" / "kohaku_ir").glob("*.kernel"):
        shutil.copy(kernel, fallback)
    # Home is a file, since permissions would not stop root.
    variables = {"HOME": sys.executable, "TMPDIR": str(tmp_path), "XDG_CACHE_HOME": "", "KOHAKU_IR_CACHE": ""}
    run_demo(bin_folder, tmp_path, **variables)
