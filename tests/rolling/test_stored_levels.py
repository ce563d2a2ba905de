"""Files that each version of a format wrote between the levels, with the bits that they gave then."""

from pathlib import Path

import numpy as np
import pytest

import kohaku_ir as kir

SAMPLES = Path(__file__).parents[1] / "data" / "formats"
FROM_CHOREOGRAPH = "choreograph, order-dispatch, canonicalize-sections, roll-loops, plan-memory"


def assert_gives_its_bits(executable, name):
    recorded = np.load(SAMPLES / f"{name}.run.npz")
    result = executable.run({key: recorded[key] for key in executable.module.inputs})
    for key, array in result.items():
        np.testing.assert_array_equal(array, recorded[key])
    assert result.report.total_cycles <= 1.02 * recorded["cycles"]


@pytest.mark.parametrize("pipeline", [None, FROM_CHOREOGRAPH])
@pytest.mark.parametrize("name", ["convolutions", "attention"])
def test_a_laid_out_module_compiles_to_the_same_bits(name, pipeline):
    path = SAMPLES / f"laid-out-1-{name}.kir"
    assert "Scheduled(" in path.read_text() and "Inline()" in path.read_text()
    assert_gives_its_bits(kir.compile(kir.load(path), pipeline=pipeline), path.stem)


def test_an_executable_with_host_work_gives_the_same_bits():
    assert_gives_its_bits(
        kir.load_executable(SAMPLES / "executable-1-attention.kexe"), "laid-out-1-attention"
    )


def test_an_executable_of_version_2_with_polls_and_selectors_gives_the_same_bits():
    assert_gives_its_bits(kir.load_executable(SAMPLES / "executable-2.kexe"), "executable-2")


def test_a_plan_of_version_2_compiles_to_the_same_bits():
    assert_gives_its_bits(kir.compile(kir.load(SAMPLES / "plan-2.kir")), "plan-2")


def test_an_executable_of_version_2_goes_on_training_from_its_state():
    exe = kir.load_executable(SAMPLES / "executable-2-state.kexe")
    with np.load(SAMPLES / "executable-2-state.run.npz") as run:
        assert exe.state["optimizer.step"] == 2
        assert exe.run({"x": run["x"]})["loss"] == run["loss"]
        for name, array in exe.state.items():
            np.testing.assert_array_equal(array, run[name], name)
