"""Which engine runs next, and when transfers happen."""

import bisect
import random
from collections.abc import Sequence

import attrs

from kohaku_ir.support.errors import KohakuError, unknown

SCHEDULERS = ("round-robin", "reverse", "seeded", "movement-first", "compute-first")
TRANSFERS = ("early", "late", "seeded")


@attrs.frozen
class Schedule:
    scheduler: str = "round-robin"
    transfers: str = "late"
    seed: int = 0

    def __attrs_post_init__(self) -> None:
        if self.scheduler not in SCHEDULERS:
            raise unknown("scheduler", self.scheduler, SCHEDULERS)
        if self.transfers not in TRANSFERS:
            raise unknown("timing of transfers", self.transfers, TRANSFERS)
        if not isinstance(self.seed, int):
            raise KohakuError(f"a seed is a whole number, not {self.seed!r}")

    def ranking(self, kinds: Sequence[str]) -> list[int]:
        """The engines' numbers in the order that `pick` knows them by."""
        numbers = list(range(len(kinds)))
        if self.scheduler.endswith("-first"):
            computing = self.scheduler == "compute-first"
            return sorted(numbers, key=lambda number: (kinds[number] == "compute") != computing)
        return numbers[::-1] if self.scheduler == "reverse" else numbers

    def pick(self, ready: Sequence[int], last: int, chance: random.Random) -> int:
        """One of the ranks of the engines that may be able to go on, which are sorted."""
        if self.scheduler == "seeded":
            return chance.choice(ready)
        if self.scheduler.endswith("-first"):
            return ready[0]
        return ready[bisect.bisect_right(ready, last) % len(ready)]
