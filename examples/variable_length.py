"""`c = a[:, :length] @ b[:, :length].T`, with `length` an input, rounded up to a block of 32.

One executable serves every length from 1 to `longest`, and its cycles follow the length.
"""

import numpy as np

import kohaku_ir as kir
from kohaku_ir.dialects.choreo import Gemm, Pattern, Trip
from kohaku_ir.layouts import Entry, Tile

GROUPS = 8
PAGE_WORDS = GROUPS * 8
TILE_WORDS = GROUPS * GROUPS


def build(longest: int = 512) -> kir.Module:
    program = kir.Choreography()
    a = program.input("a", (32, longest), Entry(GROUPS, 1))
    b = program.input("b", (32, longest), Entry(GROUPS, 1))
    c = program.tensor((32, 32), Tile((1, 1), GROUPS, GROUPS), name="c")
    blocks = Trip(program.index("length"), least=1, most=longest, per=32)

    with program.section("matmul") as section:
        left = section.fifo("cluster0", 2, GROUPS, "a", name="left")
        right = section.fifo("cluster0", 2, GROUPS, "b", name="right")
        result = section.fifo("cluster0", 1, TILE_WORDS, "virtual", name="result")

        with section.engine("cluster0", "read") as e, e.loop(blocks) as k:
            for tensor, buffer in ((a, left), (b, right)):
                e.reserve(buffer)
                e.read_tiles(tensor, Pattern.run(k * PAGE_WORDS, PAGE_WORDS), buffer)
                e.read_barrier()
                e.push(buffer)

        with section.engine("cluster0", "compute") as e:
            e.acquire_acc(TILE_WORDS)
            with e.loop(blocks):
                e.wait(left)
                e.wait(right)
                e.compute(Gemm(GROUPS, GROUPS), [left, right])
                e.pop(left)
                e.pop(right)
            e.reserve(result)
            e.pack_acc(result, TILE_WORDS)
            e.push(result)
            e.release_acc()

        with section.engine("cluster0", "write") as e:
            e.wait(result)
            e.write_tiles(result, c, Pattern.run(0, TILE_WORDS))
            e.write_barrier()
            e.pop(result)

    return program.finish({"c": c})


def main() -> None:
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 32, 512))
    executable = kir.compile(build())
    for length in (32, 128, 512, 513):
        try:
            result = executable.run({"a": a, "b": b, "length": length})
        except kir.KohakuError as refusal:
            print(f"length {length}: {refusal}")
        else:
            exact = a[:, :length] @ b[:, :length].T
            error = np.linalg.norm(result["c"] - exact) / np.linalg.norm(exact)
            print(f"length {length}: {result.report.total_cycles} cycles, error {error:.1%}")


if __name__ == "__main__":
    main()
