"""The costs that the search weighs. Each is a table of guesses; an entry is estimated when it is picked."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from kohaku_ir.passes.plan.selection import Factor

_IMPOSSIBLE = 1e12
"""In place of infinity. A module that cannot run still gets a plan, and lowering says what is wrong."""
_HOPE_SHARE, _HOPE_CYCLES = 0.15, 1500
"""A guess is taken to be as far off as the best one beside it was, up to this share plus these cycles."""
_PATIENCE = 4
"""That limit doubles with each so many estimates in one table, so that a hopeless table is given up."""

Index = tuple[int, ...]


class CostTable:
    """It has an axis for the choices of each of its nodes, and counts `count` times."""

    def __init__(
        self,
        nodes: tuple[int, ...],
        guesses: np.ndarray,
        count: int,
        estimate: Callable[[], float] | None = None,
        families: np.ndarray | None = None,
        minor: Sequence["CostTable"] = (),
    ) -> None:
        """`estimate` is for the present picks. Entries with one number in `families` are guessed alike.

        An estimate also depends on the picks in the `minor` tables, and includes their cycles.
        """
        self._nodes, self._guesses, self._count, self._estimate = nodes, guesses, count, estimate
        self._families = np.zeros(guesses.shape, int) if families is None else families
        self._minor = minor
        self._known: dict[Index, dict[tuple[Index, ...], float]] = {}
        """The estimates of an entry, by the entries that were picked in the minor tables."""
        self._surcharges = np.zeros_like(guesses)
        self._factor: Factor | None = None

    def factor(self) -> Factor:
        """It is the same object until the table learns something."""
        self._factor = self._factor or self._new_factor()
        return self._factor

    def _new_factor(self) -> Factor:
        costs = self._guesses + self._surcharges
        known = {index: min(estimates.values()) for index, estimates in self._known.items()}
        errors: dict[int, float] = {}
        for index, cycles in known.items():
            family = self._families[index]
            errors[family] = min(errors.get(family, math.inf), cycles - self._guesses[index])
        most = 2.0 ** (len(known) // _PATIENCE) * (_HOPE_SHARE * costs + _HOPE_CYCLES)
        for family, error in errors.items():
            costs += np.where((self._families == family) & (costs > 0), np.minimum(error, most), 0)
        for index, cycles in known.items():
            costs[index] = cycles
        return Factor(self._nodes, self._count * np.where(np.isinf(costs), _IMPOSSIBLE, costs))

    def refine(self, picks: Sequence[int]) -> bool:
        """Estimate the picked entry, and say whether that had not been done yet."""
        if self._estimate is None or not 0 < self._guesses[index := self._index(picks)] < _IMPOSSIBLE:
            return False
        context = tuple(table._index(picks) for table in self._minor)
        estimates = self._known.setdefault(index, {})
        if context in estimates:
            return False
        counted = sum(table._guesses[at] for table, at in zip(self._minor, context, strict=True))
        estimates[context] = self._estimate() - counted if math.isfinite(counted) else math.inf
        self._blame_minor_tables(estimates)
        for table in (self, *self._minor):
            table._factor = None
        return True

    def _index(self, picks: Sequence[int]) -> Index:
        return tuple(picks[node] for node in self._nodes)

    def _blame_minor_tables(self, estimates: dict[tuple[Index, ...], float]) -> None:
        """An entry keeps its least estimate. What another has more goes to the picks in which it differs."""
        best = min(estimates, key=estimates.__getitem__)
        for context, cycles in estimates.items():
            if cycles > estimates[best]:
                culprits = [k for k, at in enumerate(context) if at != best[k]]
                for k in culprits:
                    surcharges, excess = (
                        self._minor[k]._surcharges,
                        (cycles - estimates[best]) / len(culprits),
                    )
                    surcharges[context[k]] = max(surcharges[context[k]], excess)
