"""Every contraction followed by every norm, reduction, pool, softmax and transpose, against the two alone.

    python benchmarks/pairs.py [WORD]

The bound is 1.5 times the two alone, plus one pass of the cores over the value between them.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.pairs import PAIRS, cost_and_bound

if __name__ == "__main__":
    shares = []
    for first, second in PAIRS:
        if all(word in f"{first}, {second}" for word in sys.argv[1:]):
            cycles, bound = cost_and_bound(first, second)
            shares.append(cycles / bound)
            print(
                f"{first:>14}, {second:<18} {cycles:>10,} cycles, {shares[-1]:.2f} of the bound", flush=True
            )
    print(f"{len(shares)} pairs, the worst at {max(shares):.2f} of its bound")
