from pathlib import Path

import attrs
import pytest

from kohaku_ir.targets.tpu import SimulationError, Simulator, cases

PATHS = sorted((Path(__file__).parents[1] / "data/golden").glob("*.json"))
each_case = pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
pytestmark = pytest.mark.filterwarnings("ignore::kohaku_ir.support.errors.KohakuWarning")


def test_the_cases_are_there():
    assert len(PATHS) == 90


@each_case
@pytest.mark.parametrize("latency", [2, 32])
def test_bytes_and_cycles_match_the_rtl(path, latency):
    case = cases.load_case(path)
    replay = cases.replay(case, dram_latency=latency)
    assert replay.mismatches == ()
    recorded = case.notes if latency == 2 else case.notes["ddr"]
    # Saturated routers make this one depend on the cycle at which each round starts.
    tolerance = 0.05 if case.name == "compiled_conv_into_cores" else 0.03
    assert replay.report.total_cycles == pytest.approx(recorded["total_cycles"], rel=tolerance)
    assert replay.report.cycles == pytest.approx(recorded["cycles"], rel=0.05)
    if case.notes.get("tags") == ["mover"]:
        assert replay.report.round_cycles == pytest.approx(recorded["round_cycles"], rel=0.03)
    assert replay.report.rounds == len(recorded["round_cycles"])
    assert (replay.report.crossings > 0) == ("crosses_4k" in case.notes["tags"])
    faults = [number for _, _, code, number in case.notes.get("runs", ()) if code == 4]
    if "window" in case.notes["tags"]:
        # Each window but the first drops the bursts before it.
        faults = [9, 9, 9]
    assert [fault.code for fault in replay.report.faults] == faults


@each_case
def test_an_estimate_is_the_report_without_results(path):
    case = cases.load_case(path)
    report = cases.replay(case, trace=True).report
    results = dict.fromkeys(
        ["round_saturated", "round_flushed", "round_nonzero", "round_peak"], (0,) * report.rounds
    )
    assert Simulator(case.machine).estimate(case.rounds, trace=True) == attrs.evolve(report, **results)


@pytest.mark.parametrize(
    ("name", "message"),
    [("mm_anchor", r"cluster \(1,1\)"), ("mm_wraps", r"cluster \(1,1\)"), ("path_window", "drops bursts")],
)
def test_strict_mode_refuses_the_quirks(name, message):
    with pytest.raises(SimulationError, match=message):
        cases.replay(PATHS[0].with_stem(name), strict=True)
