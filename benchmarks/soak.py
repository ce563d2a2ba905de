"""Seeded random models through the default pipelines of `cpu` and `tpu`, with every element judged.

    python benchmarks/soak.py [--kind built] [--first 0] [--count 2000] [--jobs 1]

The kinds are models from the builder, convolutional networks, stems with their pools, models and
transformers from torch, and models whose candidates, tiles or layouts a pass picks at random. Prints each
seed that is slow, refused or fails, and then the counts. The exit status is 1 if any failed.
"""

import argparse
import functools
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import kohaku_ir as kir

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import soak, steering

REFUSALS = ("unsupported", "too-large", "out-of-memory")
SLOW_SECONDS = 5
JUDGES = {
    "built": soak.judge_built,
    "networks": soak.judge_network,
    "stems": soak.judge_stem,
    "torch": soak.judge_torch,
    "transformers": soak.judge_transformer,
} | {how: functools.partial(steering.judge, how=how) for how in steering.STEERINGS}


def timed_outcome(kind: str, seed: int) -> tuple[str, str, float]:
    start = time.process_time()
    return *outcome(kind, seed), time.process_time() - start


def outcome(kind: str, seed: int) -> tuple[str, str]:
    try:
        distance = JUDGES[kind](seed)
    except Exception as error:
        # Any other error of the verifier is about the compiler's own output.
        is_refusal = isinstance(error, kir.VerifyError) and all(d.code in REFUSALS for d in error.diagnostics)
        place = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1]
        message = " ".join(str(error).split())
        return (
            "refused" if is_refusal or steering.names_field_and_limit(error) else "failed",
            f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {message:.300}",
        )
    return (
        ("right", "") if distance < soak.FAR else ("right but far", f"{distance:.0%} from the exact result")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kind", choices=JUDGES, default="built")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    counts = Counter({"right": 0, "right but far": 0, "refused": 0, "failed": 0})
    with ProcessPoolExecutor(options.jobs) as pool:
        outcomes = pool.map(functools.partial(timed_outcome, options.kind), seeds)
        for seed, (kind, reason, seconds) in zip(seeds, outcomes, strict=True):
            counts[kind] += 1
            if reason or seconds > SLOW_SECONDS:
                print(f"seed {seed}, {seconds:.1f} s, {kind}. {reason}", flush=True)
    print(", ".join(f"{kind}: {count}" for kind, count in counts.items()))
    sys.exit(counts["failed"] > 0)


if __name__ == "__main__":
    main()
