"""Seeded random models through the default pipelines of `cpu` and `tpu`, against `reference`.

    python benchmarks/soak.py [--first 0] [--count 2000] [--jobs 1]

Prints each seed that is slow, refused or fails, and then the counts. The exit status is 1 if any failed.
"""

import argparse
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import kohaku_ir as kir

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import soak

REFUSALS = ("unsupported", "too-large", "out-of-memory")
SLOW_SECONDS = 5


def timed_outcome(seed: int) -> tuple[str, str, float]:
    start = time.process_time()
    return *outcome(seed), time.process_time() - start


def outcome(seed: int) -> tuple[str, str]:
    try:
        return soak.judge(*soak.case(seed)), ""
    except Exception as error:
        # Any other error of the verifier is about the compiler's own output.
        is_refusal = isinstance(error, kir.VerifyError) and all(d.code in REFUSALS for d in error.diagnostics)
        place = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1]
        message = " ".join(str(error).split())
        return (
            "refused" if is_refusal else "failed",
            f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {message:.300}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    counts = Counter({"agrees": 0, "agrees job by job": 0, "refused": 0, "failed": 0})
    with ProcessPoolExecutor(options.jobs) as pool:
        for seed, (kind, reason, seconds) in zip(seeds, pool.map(timed_outcome, seeds), strict=True):
            counts[kind] += 1
            if reason or seconds > SLOW_SECONDS:
                print(f"seed {seed}, {seconds:.1f} s, {kind}. {reason}", flush=True)
    print(", ".join(f"{kind}: {count}" for kind, count in counts.items()))
    sys.exit(counts["failed"] > 0)


if __name__ == "__main__":
    main()
