"""PyTorch's operator samples through `from_torch` on `reference` and `cpu`, against torch and its autograd.

    python benchmarks/operators.py [--samples N] [--dtypes float32 int64 uint8] [--refusals] [OPERATOR ...]

Prints the first faults of each operator, and then the counts of samples and of operators.
The exit status is 1 if there is a fault.
"""

import argparse
import logging
import sys
from collections import Counter
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import operators

SHOWN = 3


def outcome(kinds: set[str]) -> str:
    """An operator passes only if all its samples do."""
    if kinds & {"wrong", "traceback"}:
        return "wrong"
    return "partly refused" if len(kinds) > 1 else kinds.pop()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="OPERATOR", help="as op_db names them; by default all")
    parser.add_argument("--samples", type=int, help="the most for each operator and dtype; by default all")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "int64", "uint8"])
    parser.add_argument("--refusals", action="store_true", help="print them too")
    options = parser.parse_args()
    logging.disable(logging.CRITICAL)
    shown = ("wrong", "traceback", "refused") if options.refusals else ("wrong", "traceback")
    totals: Counter[str] = Counter()
    for dtype in options.dtypes:
        counts: Counter[str] = Counter()
        outcomes: Counter[str] = Counter()
        for name in options.names or operators.operators():
            samples = operators.samples_of(name, getattr(torch, dtype), options.samples)
            verdicts = operators.judge(samples)
            counts.update(verdict.kind for verdict in verdicts)
            if verdicts:
                outcomes[outcome({verdict.kind for verdict in verdicts})] += 1
            faults = [pair for pair in zip(samples, verdicts, strict=True) if pair[1].kind in shown]
            for sample, verdict in faults[:SHOWN]:
                print(f"{name} {dtype} {verdict.kind}: {verdict.detail}; {sample.summary:.200}", flush=True)
        for unit, tally in (("samples", counts), ("operators", outcomes)):
            listed = ", ".join(f"{count} {kind}" for kind, count in sorted(tally.items()))
            print(f"{dtype} {unit}: {listed}", flush=True)
        totals += counts
    return int(bool(totals["wrong"] or totals["traceback"]))


if __name__ == "__main__":
    sys.exit(main())
