import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from kohaku_ir.support.errors import KohakuError
from kohaku_ir.targets.tpu.isa import EncodingError, cluster, core, mover, vector

FORMATS = [
    *cluster.FORMATS.values(),
    *core.FORMATS.values(),
    core.DESC_DIM,
    *vector.FORMATS.values(),
    *mover.FORMATS.values(),
]


@pytest.mark.parametrize("form", FORMATS, ids=repr)
def test_fields_round_trip_and_refuse_what_does_not_fit(form):
    rng = random.Random(0)
    for _ in range(50):
        values = {key: rng.choice(field.values) for key, field in form.fields.items()}
        assert form.decode(form(**values)).values == values
    for key, field in form.fields.items():
        for bad in (field.values.start - 1, field.values.stop, 1.0):
            with pytest.raises(EncodingError, match=key):
                form(**{key: bad})


def test_an_unknown_field_is_refused():
    with pytest.raises(KohakuError, match="eoff"):
        cluster.FILL(eof=1)


def test_recorded_flits_decode_and_encode_back():
    case = json.loads((Path(__file__).parents[1] / "data/golden/mm_single_tile.json").read_text())
    flits = [int(flit, 16) for flit in case["rounds"][0]["flits"]]
    assert [cluster.decode(flit).encode() for flit in flits] == flits
    assert cluster.disassemble(flits[2]) == "GEMM gm=1 gn=1 nk=1 anchor=40"


def test_vector_words():
    assert vector.LD(reg=3, type=vector.FP16, desc=2, offset=8) == 0xA1460008
    assert vector.disassemble(0xA1460008) == "LD V3, FP16, D2+8"
    assert vector.disassemble(0x30E24620) == "FMA V1 = V2, S3, K1"
    assert vector.disassemble_program([vector.SETI(vd=2), 7, vector.HALT()])[1:] == ["  = 0x000007", "HALT"]
    rng = random.Random(1)
    for word in (rng.getrandbits(32) for _ in range(1000)):
        assert vector.disassemble(word).startswith(vector.decode(word).format.name)


def test_core_flits_and_mover_writes():
    assert core.disassemble(core.set_dimension(3, 1, -64, 8)) == "DESC D3 dim1 stride=-64 bound=8"
    assert core.disassemble(core.set_base(0, 1 << 39)) == "DESC D0 base=0x8000000000"
    assert mover.write_step(mover.CONTROL, bursts=1, start=1) == ["wr", 0x800, "10800"]
    assert mover.poll_step(2) == ["poll", 0x78, "20000000000", "ffffff0000000001"]
    assert mover.disassemble(0x810, 0x100000800001) == "HEADER side=1 base=0x80000 dims=1"


def test_encodings_do_not_import_numba():
    code = "import sys, kohaku_ir.targets.tpu.isa, kohaku_ir.machine.mxfp7; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
