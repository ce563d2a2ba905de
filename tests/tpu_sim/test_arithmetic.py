"""The compiled arithmetic against a plain reading of the rules, on seeded random operands."""

import numpy as np
import pytest
from support import tpu_arithmetic as plain
from support.tpu_programs import AGENT, gemm, kick, program, round_of, run, wait, walk

from kohaku_ir.machine import mxfp7
from kohaku_ir.targets.tpu import Simulator
from kohaku_ir.targets.tpu.isa import cluster, core
from kohaku_ir.targets.tpu.isa import vector as v
from kohaku_ir.targets.tpu.isa.cluster import DRAIN, FILL

C0, C1, V0 = (1, 1), (2, 1), (1, 0)
A, B, OUT = 0x100000, 0x200000, 0x300000
GM, GN, NK = 3, 4, 5


def accumulate(totals, a, b, anchors):
    """`a` and `b` hold blocks by [group][K block][lane]. The result is in the order of a DRAIN."""
    for g, h, i, j in np.ndindex(totals.shape):
        total = int(totals[g, h, i, j])
        for k, anchor in enumerate(anchors):
            total = plain.add22(total, plain.term(a[g][k][i], b[h][k][j], anchor))
        totals[g, h, i, j] = total
    return totals


def drained(simulator, totals):
    assert np.frombuffer(simulator.read(OUT, 2 * totals.size), np.uint16).tolist() == [
        plain.drain(total) for total in totals.ravel().tolist()
    ]


def accumulator(simulator, unit, count):
    """All 22 bits, of which a DRAIN shows only some."""
    bits = simulator._engine.units[unit]["accumulator"][:count].view(np.uint32).astype(np.int64)
    return np.where(bits, bits >> 31 << 21 | (bits % 2**31 >> 9) - (64 << 14), 0).tolist()


def random_halves(rng, groups):
    shape = (groups, NK, 4, 32)
    normal = rng.standard_normal(shape) * 2.0 ** rng.integers(-24, 10, (groups, NK, 4, 1))
    kind = rng.integers(8, size=(groups, NK, 4, 1))
    anything = rng.integers(1 << 16, size=shape, dtype=np.uint16)
    return np.where(kind == 0, anything, normal.astype(np.float16).view(np.uint16) * (kind != 1))


@pytest.mark.parametrize("seed", range(8))
def test_products_of_fp16_operands(seed):
    rng = np.random.default_rng(seed)
    a, b = random_halves(rng, GM), random_halves(rng, GN)
    flits = (
        FILL(addr=A, n=GM * NK),
        FILL(addr=B, n=GN * NK, sel=1),
        gemm(GM, GN, NK),
        DRAIN(addr=OUT, n=GM * GN),
    )
    simulator, _ = run(kick(C0, *flits), memory={A: a, B: b})
    blocks = ([[list(map(plain.quantise, entry)) for entry in group] for group in x.tolist()] for x in (a, b))
    totals = accumulate(np.zeros((GM, GN, 4, 4), int), *blocks, [40] * NK)
    assert accumulator(simulator, 0, totals.size) == totals.ravel().tolist()
    drained(simulator, totals)


def random_blocks(rng, groups, side):
    """Some lanes are nearly constant, so that their products need all 25 bits."""
    shape = (groups, 1, 4)
    level = rng.choice([-62, 61], (*shape, 1)) + rng.integers(-2, 3, (*shape, 32))
    q = np.where(rng.random((*shape, 1)) < 0.5, level, rng.integers(-64, 64, (*shape, 32))).astype(np.int8)
    scale = rng.integers(*((0, 256) if rng.random() < 0.5 else (120, 136)), shape, dtype=np.uint8)
    blocks = [
        [list(zip(qs[0], scales[0], strict=True))]
        for qs, scales in zip(q.tolist(), scale.tolist(), strict=True)
    ]
    return mxfp7.pack_entries(q, scale, side), blocks


@pytest.mark.parametrize(
    "anchors", [[40], [40, 40, 20, 60], range(256), range(225, 245), range(90, 110)], ids=str
)
@pytest.mark.parametrize("seed", range(3))
def test_chains_of_prequantised_blocks_at_any_anchor(anchors, seed):
    rng = np.random.default_rng(seed)
    simulator, totals = Simulator(strict=False), np.zeros((2, GM, GN, 4, 4), int)
    for step in range(24):
        (raw_a, a), (raw_b, b) = random_blocks(rng, GM, "a"), random_blocks(rng, GN, "b")
        simulator.write(A, raw_a)
        simulator.write(B, raw_b)
        unit, anchor, fresh = step % 2, int(rng.choice(anchors)), rng.random() < 0.1
        fills = FILL(addr=A, n=GM, preq=1), FILL(addr=B, n=GN, preq=1, sel=1)
        simulator.run([round_of(kick((C0, C1)[unit], *fills, gemm(GM, GN, anchor=anchor, acc=not fresh)))])
        accumulate(totals[unit].__imul__(not fresh), a, b, [anchor])
        assert accumulator(simulator, unit, totals[0].size) == totals[unit].ravel().tolist()
    add = DRAIN(n=GM * GN, **cluster.sent_to(C1, cluster.TO_ACCUMULATOR, AGENT))
    simulator.run([round_of(kick(C0, add), wait(C1, acks=3), kick(C1, DRAIN(addr=OUT, n=GM * GN)))])
    drained(simulator, np.vectorize(lambda x, y: plain.add22(int(x), int(y)))(*totals))


def through_the_lanes(words, inputs, out_type):
    """Load rows of 128 values into V0, V1, ..., run `words`, and give V8 as bits."""
    in_type, per_row = (v.FP16, 8) if inputs.dtype == np.uint16 else (v.FP32, 16)
    loads = [v.LD(reg=i, type=in_type, desc=2, offset=per_row * i) for i in range(inputs.shape[1])]
    stores = [v.ST(reg=8, type=out_type, desc=2, offset=65 if out_type == v.FP32 else 64)]
    if out_type == v.FP32:
        stores += [v.SETI(), 8, v.SHUF(vd=8, va=8), v.ST(reg=8, type=v.FP32, desc=2, offset=64)]
    size = 16 if out_type == v.FP32 else 8
    setup = [*walk(0, A, per_row * inputs.shape[1]), *walk(1, OUT, size), *walk(2, 0, 16, 1)]
    setup += program(v.FILL(), v.BAR(), *loads, *words, *stores, v.DRAIN(desc=1, first=64))[:-1]
    simulator = Simulator()
    simulator.write(A, inputs)
    batches = (
        kick(V0, core.set_base(0, A + i * row.nbytes), core.set_base(1, OUT + 32 * size * i), core.RUN())
        for i, row in enumerate(inputs)
    )
    simulator.run(round_of(action) for action in (kick(V0, *setup), *batches))
    return np.frombuffer(simulator.read(OUT, 32 * size * len(inputs)), f"u{size // 4}")


def random_operands(rng, count):
    """Triples in E8M15: any exponents or ones that meet, few bits so that ties occur, and special values."""
    exponents = np.where(
        rng.random(count) < 0.3, rng.integers(1, 255, (3, count)), rng.integers(110, 145, (3, count))
    )
    meeting = np.clip(exponents[0] + exponents[1] - 127 + rng.integers(-35, 20, count), 1, 254)
    exponents[2] = np.where(rng.random(count) < 0.6, meeting, exponents[2])
    fractions = rng.integers(1 << 15, size=(3, count)) & rng.choice(
        [0x7FFF, 0x7FFF, 0x7F00, 0x4003, 0], (3, count)
    )
    special = rng.choice(
        [0, plain.INFINITY, plain.NAN + 5, 1 << 15, plain.INFINITY - 1, plain.ONE], (3, count)
    )
    values = np.where(rng.random((3, count)) < 0.08, special, exponents << 15 | fractions)
    values |= rng.integers(2, size=(3, count)) << 23
    for i in range(0, count, 16):
        values[2, i] = plain.fma(int(values[0, i]), int(values[1, i]), 0) ^ plain.SIGN
    return values


@pytest.mark.parametrize("name", plain.ALU)
def test_alu_opcodes(name):
    values = random_operands(np.random.default_rng(getattr(v, name).code), 128 * 100)
    inputs = (values << 8).astype(np.uint32).reshape(3, -1, 128).transpose(1, 0, 2)
    results = through_the_lanes([getattr(v, name)(vd=8, va=0, vb=1, vc=2)], inputs, v.FP32)
    assert (results >> 8).tolist() == list(map(plain.ALU[name], *values.tolist()))


def test_every_fp16_value_loads_exactly_and_stores_back():
    halves = np.arange(1 << 16, dtype=np.uint16)
    is_nan, copy = halves & 0x7FFF > 0x7C00, [v.CVT(type=v.FP32, vd=8)]
    loaded = through_the_lanes(copy, halves.reshape(-1, 1, 128), v.FP32)
    assert (loaded == halves.view(np.float16).astype(np.float32).view(np.uint32))[~is_nan].all()
    assert (through_the_lanes(copy, halves.reshape(-1, 1, 128), v.FP16) == halves | 0x200 * is_nan).all()


def test_fp16_stores_round_to_even_and_saturate():
    rng = np.random.default_rng(0)
    bits = rng.integers(95 << 15, 146 << 15, 128 * 200) << 8 | rng.integers(2, size=128 * 200) << 31
    values = bits.astype(np.uint32).reshape(-1, 1, 128)
    expected = np.clip(values.view(np.float32), -65504, 65504).astype(np.float16).view(np.uint16).ravel()
    assert (through_the_lanes([v.CVT(type=v.FP32, vd=8)], values, v.FP16) == expected).all()


@pytest.mark.parametrize(
    ("form", "function", "low", "high"),
    [
        (v.EXP2, np.exp2, -120, 120),
        (v.LOG2, np.log2, 2, 1e6),
        (v.INV, np.reciprocal, -50, 50),
        (v.RSQRT, lambda x: x**-0.5, 1e-3, 50),
    ],
)
def test_table_functions_are_within_two_thirds_of_an_ulp(form, function, low, high):
    bits = (
        np.random.default_rng(0).uniform(low, high, (50, 1, 128)).astype(np.float32).view(np.uint32) >> 8 << 8
    )
    exact = function(bits.view(np.float32).astype(float).ravel())
    results = through_the_lanes([form(vd=8)], bits, v.FP32).view(np.float32)
    assert np.max(np.abs(results - exact) / np.ldexp(1.0, np.frexp(exact)[1] - 16)) < 0.67
