"""A workload on one GPU: its time and power at a clock, and the clock that a power limit leaves it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchtwin.estimator.kernels.demand import GAP_US, SLOWEST_SHARE
from torchtwin.estimator.pricing import Costs, Prices
from torchtwin.estimator.timeline import Schedule, Timeline, simulate
from torchtwin.twin.columns import Floats, Ints
from torchtwin.twin.operators.families import Family

_SETTLED_W = 0.002
_MOST_TRIES = 30


class Label(NamedTuple):
    """What to call an item in a report."""

    name: str
    family: Family
    modelled: bool = True


class Outcome(NamedTuple):
    clock_mhz: float
    step_us: float
    power_w: float
    costs: Costs
    timeline: Timeline

    @property
    def energy_j(self) -> float:
        return self.power_w * self.step_us * 1e-6


@dataclass(frozen=True, eq=False)
class PricedStep:
    """Arrays have an entry for each op of `schedule`."""

    prices: Prices
    labels: list[Label]
    item: Ints
    scale: Floats
    """What the model's time for its item is multiplied by, to agree with a measurement."""
    schedule: Schedule
    host_us: Floats
    gap_us: float = GAP_US
    measured: bool = False

    def weights(self) -> Floats:
        """How many times over each item runs."""
        return np.bincount(self.item % self.prices.table.items, self.scale, self.prices.table.items).astype(
            float
        )

    def at(self, clock_mhz: float) -> Outcome:
        costs, weights = self.prices.at(clock_mhz), self.weights()
        device_us = costs.time_us[self.item] * self.scale + costs.launches[self.item] * self.gap_us
        timeline = simulate(self.schedule, self.host_us, device_us)
        step_us = timeline.step_us
        if not self.measured and self.schedule.stream.any():
            # Streams that run side by side still share one memory and one set of SMs.
            step_us = max(step_us, *(float(unit @ weights) for unit in self.prices.usage(clock_mhz)))
        dynamic_w = float(costs.dynamic_uj @ weights) / step_us if step_us else 0.0
        return Outcome(
            clock_mhz, step_us, float(self.prices.gpu.curve.idle_at(clock_mhz)) + dynamic_w, costs, timeline
        )

    def settle(self, clock_mhz: float | None = None, limit_w: float | None = None) -> Outcome:
        """At the highest clock up to `clock_mhz` at which the mean power stays within the limit.

        A GPU's controller is far slower than its kernels, so one clock serves the whole step.
        """
        gpu = self.prices.gpu
        allowed_w = (limit_w or gpu.spec.power_limit_w) * gpu.tuning.sustained_share
        high = self.at(clock_mhz or gpu.spec.clock_mhz)
        if high.power_w <= allowed_w:
            return high
        low = self.at(high.clock_mhz * 0.6)
        if low.power_w > allowed_w:
            high, low = low, self.at(gpu.spec.clock_mhz * SLOWEST_SHARE)
        if low.power_w > allowed_w:
            return self._stretched(low, allowed_w)
        for _ in range(_MOST_TRIES):
            if allowed_w - low.power_w < _SETTLED_W * allowed_w:
                break
            # Aim just under the limit, and never at either end, which would not narrow the range.
            share = (allowed_w * (1 - _SETTLED_W / 2) - low.power_w) / (high.power_w - low.power_w)
            middle = self.at(low.clock_mhz + min(max(share, 0.1), 0.9) * (high.clock_mhz - low.clock_mhz))
            low, high = (middle, high) if middle.power_w <= allowed_w else (low, middle)
        return low

    def _stretched(self, slowest: Outcome, allowed_w: float) -> Outcome:
        """Below any clock, all that is left is to stand idle for part of the time."""
        idle_w = float(self.prices.gpu.curve.idle_at(slowest.clock_mhz))
        stretch = (slowest.power_w - idle_w) / max(allowed_w - idle_w, 1e-3)
        return slowest._replace(step_us=slowest.step_us * stretch, power_w=max(allowed_w, idle_w))
