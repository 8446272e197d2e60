"""How much later than this rank the slowest absent one reaches a collective."""

import random
from statistics import NormalDist
from time import thread_time

from torchtwin.emulation.settings import World
from torchtwin.hardware.clusters import interpolate


class Stragglers:
    """Absent ranks do the same compute as this one, at their own speeds, and catch up whenever all wait."""

    def __init__(self, world: World, now: float) -> None:
        self._slowness, self._jitter, self._lag_us = world.straggler - 1, world.jitter, world.cluster.lag_us
        self._cpu_resumed = thread_time()
        self._random = random.Random(0)
        self._luck = self._random.random()
        self._resumed = now
        self._behind = 0.0

    def lag(self, now: float, absent: int) -> float:
        return max(self._behind_at(now), self.share(absent) * (now - self._resumed))

    def share(self, absent: int) -> float:
        """How much longer the slowest of so many ranks computes, as a share of this one's time."""
        # The largest of `absent` normal draws, from one uniform draw that holds until the next wait.
        worst = NormalDist().inv_cdf(min(max(self._luck ** (1 / absent), 1e-12), 1 - 1e-12))
        return max(self._slowness, self._jitter * worst)

    def draw_again(self) -> None:
        self._luck = self._random.random()

    def waited(self, began: float, ended: float) -> None:
        """This rank waited from `began` for a transfer that ended at `ended`."""
        behind = self._behind_at(began)
        self._resumed, self._cpu_resumed = max(began, ended), thread_time()
        self._behind = max(began + behind, ended) - self._resumed
        if ended > began:
            self.draw_again()

    def _behind_at(self, now: float) -> float:
        computed = max(now - self._resumed, 0.0)
        behind = self._behind + self._slowness * computed
        if self._lag_us:
            # Ranks disturb each other while both keep their CPUs busy, and not while they wait for a device.
            busy_us = 1e6 * min(max(thread_time() - self._cpu_resumed, 0.0), computed)
            both_busy = (busy_us / max(1e6 * computed, 1)) ** 2
            share = both_busy * min(1.0, busy_us / max(self._lag_us[0][0], 1))
            behind += 1e-6 * interpolate(self._lag_us, busy_us) * share
        return behind
