"""`c = a @ b.T` on one cluster. With two pages in each buffer, a read overlaps the sweep before it."""

import numpy as np

import kohaku_ir as kir
from kohaku_ir.dialects.choreo import Gemm, Pattern
from kohaku_ir.layouts import Entry, Tile

GROUPS, BLOCKS = 16, 2
"""An operand's page is 64 rows by 64 columns: 16 groups of 4 rows, in 2 blocks of 32."""
PAGE_WORDS = GROUPS * BLOCKS * 8
TILE_WORDS = GROUPS * GROUPS


def build(rows: int = 2, chunks: int = 4, depth: int = 2) -> kir.Module:
    """`a` is `[64 * rows, 64 * chunks]` and `b` is `[64, 64 * chunks]`."""
    program = kir.Choreography()
    a = program.input("a", (64 * rows, 64 * chunks), Entry(GROUPS, BLOCKS))
    b = program.input("b", (64, 64 * chunks), Entry(GROUPS, BLOCKS))
    c = program.tensor((64 * rows, 64), Tile((rows, 1), GROUPS, GROUPS), name="c")

    with program.section("matmul") as section:
        left = section.fifo("cluster0", depth, GROUPS * BLOCKS, "a", name="left")
        right = section.fifo("cluster0", depth, GROUPS * BLOCKS, "b", name="right")
        result = section.fifo("cluster0", 1, TILE_WORDS, "virtual", name="result")

        with section.engine("cluster0", "read") as e, e.loop(rows) as row, e.loop(chunks) as k:
            for tensor, page, buffer in ((a, row * chunks + k, left), (b, k, right)):
                e.reserve(buffer)
                e.read_tiles(tensor, Pattern.run(page * PAGE_WORDS, PAGE_WORDS), buffer)
                e.read_barrier()
                e.push(buffer)

        with section.engine("cluster0", "compute") as e, e.loop(rows):
            e.acquire_acc(TILE_WORDS)
            with e.loop(chunks):
                e.wait(left)
                e.wait(right)
                e.compute(Gemm(GROUPS, GROUPS, BLOCKS), [left, right])
                e.pop(left)
                e.pop(right)
            e.reserve(result)
            e.pack_acc(result, TILE_WORDS)
            e.push(result)
            e.release_acc()

        with section.engine("cluster0", "write") as e:
            with e.loop(rows) as row:
                e.wait(result)
                e.write_tiles(result, c, Pattern.run(row * TILE_WORDS, TILE_WORDS))
                e.flush()
                e.pop(result)
            e.write_barrier()

    return program.finish({"c": c})


def main() -> None:
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(128, 256)), rng.normal(size=(64, 256))
    for depth in (1, 2):
        result = kir.compile(build(depth=depth)).run({"a": a, "b": b})
        error = np.linalg.norm(result["c"] - a @ b.T) / np.linalg.norm(a @ b.T)
        print(f"depth {depth}: {result.report.total_cycles} cycles, error {error:.1%}")


if __name__ == "__main__":
    main()
