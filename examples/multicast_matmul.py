"""`c = a @ b.T` on several clusters. Each has rows of `a` of its own, and one fetch of `b` feeds them all.

A follower cannot tell one fetch from another, so the leader fetches the followers' rows of `a` too.
"""

import numpy as np

import kohaku_ir as kir
from kohaku_ir.dialects.choreo import Gemm, Pattern
from kohaku_ir.layouts import Entry, Tile

GROUPS, BLOCKS = 16, 2
PAGE_WORDS = GROUPS * BLOCKS * 8
TILE_WORDS = GROUPS * GROUPS


def build(clusters: int = 2, chunks: int = 4) -> kir.Module:
    """`a` is `[64 * clusters, 64 * chunks]` and `b` is `[64, 64 * chunks]`."""
    program = kir.Choreography()
    a = program.input("a", (64 * clusters, 64 * chunks), Entry(GROUPS, BLOCKS))
    b = program.input("b", (64, 64 * chunks), Entry(GROUPS, BLOCKS))
    c = program.tensor((64 * clusters, 64), Tile((clusters, 1), GROUPS, GROUPS), name="c")
    sites = [f"cluster{number}" for number in range(clusters)]
    leader, *followers = sites

    with program.section("matmul") as section:
        left = {site: section.fifo(site, 2, GROUPS * BLOCKS, "a", name="left") for site in sites}
        right = {site: section.fifo(site, 2, GROUPS * BLOCKS, "b", name="right") for site in sites}

        def share(tensor, first_page, buffers, receivers, discard):
            """In each round the leader fetches one page and sends it on. Returns both sides' ops."""
            group = section.group(leader, [buffers[site] for site in receivers])
            ready = section.semaphore(leader, name="ready")
            valid = section.semaphore(*receivers, name="valid")

            def send(e, k):
                e.reserve(buffers[leader])
                e.read_tiles(tensor, Pattern.run((first_page + k) * PAGE_WORDS, PAGE_WORDS), buffers[leader])
                e.read_barrier()
                e.sem_wait(ready, len(receivers), exact=True)
                e.sem_set(ready, 0)
                e.mcast_send(buffers[leader], group, discard=discard)
                e.flush()
                e.mcast_set_valid(valid, group)
                if not discard:
                    e.push(buffers[leader])

            def receive(e, site):
                e.reserve(buffers[site])
                e.sem_set(valid, 0)
                e.sem_inc(ready, leader)
                e.sem_wait(valid, 1, exact=True)
                e.push(buffers[site])

            return send, receive

        private = {s: share(a, sites.index(s) * chunks, left, [s], discard=True) for s in followers}
        send_b, receive_b = share(b, 0, right, followers, discard=False)

        with section.engine(leader, "read") as e, e.loop(chunks) as k:
            for send_a, _ in private.values():
                send_a(e, k)
            e.reserve(left[leader])
            e.read_tiles(a, Pattern.run(k * PAGE_WORDS, PAGE_WORDS), left[leader])
            e.read_barrier()
            e.push(left[leader])
            send_b(e, k)

        for site, (_, receive_a) in private.items():
            with section.engine(site, "read") as e, e.loop(chunks):
                receive_a(e, site)
                receive_b(e, site)

        for number, site in enumerate(sites):
            result = section.fifo(site, 1, TILE_WORDS, "virtual", name="result")
            with section.engine(site, "compute") as e:
                e.acquire_acc(TILE_WORDS)
                with e.loop(chunks):
                    e.wait(left[site])
                    e.wait(right[site])
                    e.compute(Gemm(GROUPS, GROUPS, BLOCKS), [left[site], right[site]])
                    e.pop(left[site])
                    e.pop(right[site])
                e.reserve(result)
                e.pack_acc(result, TILE_WORDS)
                e.push(result)
                e.release_acc()
            with section.engine(site, "write") as e:
                e.wait(result)
                e.write_tiles(result, c, Pattern.run(number * TILE_WORDS, TILE_WORDS))
                e.write_barrier()
                e.pop(result)

    return program.finish({"c": c})


def main() -> None:
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(128, 256)), rng.normal(size=(64, 256))
    result = kir.compile(build()).run({"a": a, "b": b})
    error = np.linalg.norm(result["c"] - a @ b.T) / np.linalg.norm(a @ b.T)
    print(f"{result.report.total_cycles} cycles, error {error:.1%}")


if __name__ == "__main__":
    main()
