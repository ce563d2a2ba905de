"""Tests the verifier on seeded mutants, and against a search of all interleavings.

    python benchmarks/mutants.py [--mutants 2000] [--small 3000]

A mutant that is accepted must pass the re-check of its certificate, give the same bits on `interp` under
nine schedules, and agree with the strict simulator wherever the machine can express it.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
sys.path.append(str(Path(__file__).parents[1] / "examples"))

from support.campaign import judge, mutant_of
from support.interleavings import is_safe
from support.mutants import is_well_formed, small_mutant, verdict


def campaign(count):
    outcomes = Counter()
    for seed in range(count):
        kind, mutant, change = mutant_of(seed)
        try:
            outcomes[f"{kind}, {judge(mutant)}"] += 1
        except Exception as error:
            outcomes["WRONG"] += 1
            print(f"seed {seed}, {change}: {error!r}")
    return outcomes


def against_search(count):
    outcomes = Counter()
    for module in filter(is_well_formed, (small_mutant(seed, (1, 2, 3)) for seed in range(count))):
        code, safe = verdict(module), is_safe(module)
        if code is None:
            outcomes["safe, accepted" if safe else "WRONG"] += 1
        else:
            outcomes[f"safe, refused as {code}" if safe else "unsafe, refused"] += 1
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mutants", type=int, default=2000)
    parser.add_argument("--small", type=int, default=3000)
    arguments = parser.parse_args()
    results = {"mutants": campaign(arguments.mutants), "small programs": against_search(arguments.small)}
    for title, outcomes in results.items():
        print(f"{outcomes.total()} {title}")
        for outcome, number in sorted(outcomes.items()):
            print(f"  {number:5} {outcome}")
    sys.exit(any(outcomes["WRONG"] for outcomes in results.values()))
