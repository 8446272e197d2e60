"""How much later than this rank the slowest absent one reaches a collective."""

import random
from statistics import NormalDist


class Laggards:
    """Absent ranks do the same compute as this one, at their own speeds, and catch up whenever all wait."""

    def __init__(self, straggler: float, jitter: float, now: float) -> None:
        self._slowness, self._jitter = straggler - 1, jitter
        self._random = random.Random(0)
        self._luck = self._random.random()
        self._resumed = now
        self._behind = 0.0

    def lag(self, now: float, absent: int) -> float:
        # The largest of `absent` normal draws, from one uniform draw that holds until the next wait.
        worst = NormalDist().inv_cdf(min(max(self._luck ** (1 / absent), 1e-12), 1 - 1e-12))
        computed = now - self._resumed
        return max(0.0, self._behind + self._slowness * computed, self._jitter * worst * computed)

    def waited(self, began: float, ended: float) -> None:
        """This rank waited from `began` for a transfer that ended at `ended`."""
        behind = self._behind + self._slowness * (began - self._resumed)
        self._resumed = max(began, ended)
        self._behind = max(began + behind, ended) - self._resumed
        if ended > began:
            self._luck = self._random.random()
