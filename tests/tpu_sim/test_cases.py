import json
import shutil
from pathlib import Path

import attrs
import numpy as np
import pytest
from support.tpu_programs import kick, round_of

from kohaku_ir.machine import resolve_machine
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.targets.tpu import cases
from kohaku_ir.targets.tpu.isa.cluster import DRAIN

DATA = Path(__file__).parents[1] / "data"
GOLDEN = DATA / "golden"


@pytest.mark.parametrize("name", ["mm_single_tile", "mix_fences"])
def test_a_saved_case_is_spelt_like_a_recorded_one(name, tmp_path):
    case = cases.load_case(GOLDEN / name)
    reports = [cases.replay(case, dram_latency=latency).report for latency in (2, 32)]
    rounds = (r | {"flits": [int(flit, 16) for flit in r["flits"]]} for r in case.rounds)
    cases.save_case(tmp_path / "case.json", case.machine, case.memory, rounds, case.expect, reports=reports)
    saved, recorded = (json.loads(p.read_text()) for p in (tmp_path / "case.json", GOLDEN / f"{name}.json"))
    assert set(saved) ^ set(recorded) == {"version", "retire"}
    assert (saved["machine"], saved["rounds"]) == (recorded["machine"], recorded["rounds"])
    assert saved["ddr"]["total_cycles"] == reports[1].total_cycles
    with np.load(tmp_path / "case.npz") as arrays:
        assert [(e["addr"], arrays[e["key"]].tobytes()) for e in saved["expect"]] == list(case.expect)
    assert cases.replay(tmp_path / "case.npz").mismatches == ()


@pytest.mark.parametrize(
    "changes", [{"dram_latency": 9}, {"name": "mine", "cores": ((1, 0),), "acc_subtiles": 512}]
)
def test_a_case_remembers_a_machine_of_ones_own(changes, tmp_path):
    machine = attrs.evolve(resolve_machine("2+2"), **changes)
    cases.save_case(tmp_path / "case", machine, {}, [], {})
    assert cases.load_case(tmp_path / "case").machine == machine


def test_the_stored_sample_of_version_1():
    case = cases.load_case(DATA / "formats/case-1.json")
    assert case.machine.acc_subtiles == 512
    assert cases.replay(case).mismatches == ()


def test_only_a_machine_that_needs_version_2_gets_it(tmp_path):
    case = cases.load_case(DATA / "formats/case-2.json")
    assert case.machine.reads_in_flight == 4 and cases.replay(case).mismatches == ()
    for reads, version in ((4, 2), (1, 1)):
        machine = attrs.evolve(case.machine, reads_in_flight=reads, acc_subtiles=512)
        cases.save_case(tmp_path / "case", machine, {}, [], {})
        saved = json.loads((tmp_path / "case.json").read_text())
        assert (saved["version"], "reads_in_flight" in saved["mesh"]) == (version, version == 2)
        assert cases.load_case(tmp_path / "case").machine == machine


def test_replay_says_where_bytes_differ(tmp_path):
    cases.save_case(
        tmp_path / "c", "2+2", {0: b"\1" * 64}, [round_of(kick((1, 1), DRAIN(addr=32)))], {0: b"\1" * 64}
    )
    assert cases.replay(tmp_path / "c").mismatches == (cases.Mismatch(32, 32),)


def test_a_failed_save_writes_nothing(tmp_path):
    with pytest.raises(KohakuError, match="round 0"):
        cases.save_case(tmp_path / "c.json", "2+2", {0: b"a"}, [{"steps": [["jump"]]}], {})
    (tmp_path / "c.json").mkdir()
    with pytest.raises(KohakuError, match="folder"):
        cases.save_case(tmp_path / "c.json", "2+2", {0: b"a"}, [], {})
    assert [path.name for path in tmp_path.iterdir()] == ["c.json"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (b'{"machine": ', "not JSON"),
        (b"\xff\xfe\x00", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b"[]", "not a case"),
        ({"version": 3}, "upgrade"),
        ({"rounds": 3}, "not a case"),
        ({"rounds": [{"steps": [[]]}]}, "round 0"),
        ({"machine": "9+9"}, "unknown machine"),
        ({"mesh": {"clusters": 1}}, "mesh"),
        ({"tags": 1}, "tags"),
        ({"load": [{"addr": 0, "key": "absent"}]}, "absent"),
        ({"load": [7]}, "addr"),
        ({"expect": [{"addr": 2**32, "key": "out0"}]}, "DRAM"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_damaged_or_foreign_file_gets_one_line(change, message, tmp_path):
    path = tmp_path / "case.json"
    case = json.loads((GOLDEN / "vec_peer.json").read_text())
    path.write_bytes(change if isinstance(change, bytes) else json.dumps(case | change).encode())
    shutil.copy(GOLDEN / "vec_peer.npz", tmp_path / "case.npz")
    with pytest.raises(KohakuError, match=message) as caught:
        cases.load_case(path)
    assert str(path) in str(caught.value) and "\n" not in str(caught.value)


def test_a_missing_or_damaged_archive(tmp_path):
    shutil.copy(GOLDEN / "vec_peer.json", tmp_path / "case.json")
    with pytest.raises(KohakuError, match=r"cannot read .*case\.npz"):
        cases.load_case(tmp_path / "case.json")
    (tmp_path / "case.npz").write_bytes((GOLDEN / "vec_peer.npz").read_bytes()[:999])
    with pytest.raises(KohakuError, match="damaged"):
        cases.load_case(tmp_path / "case.json")


def test_disassembly_follows_the_unit_that_is_kicked():
    def text(name):
        return "\n".join(cases.disassemble(cases.load_case(GOLDEN / name)))

    assert "  kick cluster (1,1) with slots 0 to 6\n      0  FILL addr=0x10000 n=10\n" in text("mm_to_vector")
    assert "      0  DESC D0 base=" in text("mm_to_vector")
    assert "  write CONTROL width=1 bursts=1 start=1\n  poll busy=0 done=1\n" in text("vec_mover_copy")
    assert "(immediate)" in text("vec_gelu")
