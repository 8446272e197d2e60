"""The clock that a power limit leaves a GPU, its power over a step, and time against energy over its clocks.

Power is idle power at the clock, plus energy for each FLOP, each byte of cache and memory traffic, and each busy
cycle, scaled by voltage. One clock serves the whole step: the highest at which the mean stays under the limit. A
single kernel can therefore draw more than the limit, up to a peak at which it is slowed at once.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from torchtwin.estimator.kernels.demand import SLOWEST_SHARE
from torchtwin.estimator.kernels.prices import Costs
from torchtwin.estimator.priced_step import PricedStep
from torchtwin.estimator.simulator import Action, Timeline, simulate_alone
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.results.estimate import ClockPoint, Sweep
from torchtwin.twin import Floats, KernelKind

_SETTLED_W = 0.002
_MOST_TRIES = 30
_PARTS = 50
_CLOCKS_SWEPT = 24
CLOCK_STEP_MHZ = 15  # NVIDIA's GPUs take only multiples of it.


class OperatingPoint(NamedTuple):
    clock_mhz: float
    step_us: float
    power_w: float
    costs: Costs
    idling: float = 1.0
    """How many times as long the step takes, under a limit that no clock can keep to."""

    @property
    def energy_j(self) -> float:
        return self.power_w * self.step_us * 1e-6


class TransferTimes(NamedTuple):
    """What a rank's transfers add to its step at the least. The GPU cools meanwhile."""

    serial_us: Floats
    """For each op, the time of a transfer that its stream waits for at once."""
    channel_us: float
    """Of all the transfers on the busiest channel."""


def timeline_at(priced: PricedStep, costs: Costs, serial_us: Floats | float = 0.0) -> Timeline:
    """Alone, so with no transfers but for their `serial_us`."""
    action = np.where(priced.schedule.action >= Action.TRANSFER, Action.LAUNCH, priced.schedule.action)
    if not (
        action == Action.RECORD_EVENT
    ).any():  # They wait only for transfers, and would slow the simulation.
        action[action == Action.STREAM_WAITS_FOR_EVENT] = Action.LAUNCH
    return simulate_alone(
        replace(priced.schedule, action=action, device_us=priced.device_us(costs) + serial_us)
    )


def least_step_us(priced: PricedStep, clock_mhz: float) -> float:
    """Whatever the order of its ops: streams that run side by side still share one memory and one set of SMs."""
    if not priced.schedule.stream.any():
        return priced.workers_us
    if priced.scaled_from:  # Timed kernels gain no more from running side by side than they did.
        computes = priced.of_kernels(priced.step.kernels.kind == KernelKind.COMPUTE)
        return max(
            priced.workers_us,
            float(priced.prices.at(clock_mhz).time_us[priced.item] @ (priced.load * computes)),
        )
    return max(priced.workers_us, *(float(unit @ priced.weights) for unit in priced.prices.usage(clock_mhz)))


def allowed_power_w(gpu: Gpu, limit_w: float | None) -> float:
    return (limit_w or gpu.spec.power_limit_w) * gpu.tuning.sustained_share


def at_clock(priced: PricedStep, clock_mhz: float, transfers: TransferTimes | None = None) -> OperatingPoint:
    costs, (serial_us, channel_us) = priced.prices.at(clock_mhz), transfers or (0.0, 0.0)
    step_us = max(timeline_at(priced, costs, serial_us).step_us, channel_us, least_step_us(priced, clock_mhz))
    dynamic_w = float(costs.dynamic_uj @ priced.weights) / step_us if step_us else 0.0
    return OperatingPoint(clock_mhz, step_us, float(priced.gpu.curve.idle_at(clock_mhz)) + dynamic_w, costs)


def settle(
    priced: PricedStep,
    clock_mhz: float | None = None,
    limit_w: float | None = None,
    transfers: TransferTimes | None = None,
) -> OperatingPoint:
    """At the highest clock up to `clock_mhz` at which the mean power stays within the limit.

    A GPU's controller is far slower than its kernels, so one clock serves the whole step.
    """
    gpu, at = priced.gpu, partial(at_clock, priced, transfers=transfers)
    allowed_w = allowed_power_w(gpu, limit_w)
    high = at(clock_mhz or gpu.spec.clock_mhz)
    if high.power_w <= allowed_w:
        return high
    low = at(high.clock_mhz * 0.6)
    if low.power_w > allowed_w:
        high, low = low, at(gpu.spec.clock_mhz * SLOWEST_SHARE)
    if low.power_w > allowed_w:
        return _idling(gpu, low, allowed_w)
    for _ in range(_MOST_TRIES):
        if allowed_w - low.power_w < _SETTLED_W * allowed_w:
            break
        # Aim just under the limit, and never at either end, which would not narrow the range.
        share = (allowed_w * (1 - _SETTLED_W / 2) - low.power_w) / (high.power_w - low.power_w)
        middle = at(low.clock_mhz + min(max(share, 0.1), 0.9) * (high.clock_mhz - low.clock_mhz))
        low, high = (middle, high) if middle.power_w <= allowed_w else (low, middle)
    return low


def _idling(gpu: Gpu, slowest: OperatingPoint, allowed_w: float) -> OperatingPoint:
    """Below any clock, all that is left is to stand idle for part of the time."""
    idle_w = float(gpu.curve.idle_at(slowest.clock_mhz))
    stretch = (slowest.power_w - idle_w) / max(allowed_w - idle_w, 1e-3)
    return slowest._replace(step_us=slowest.step_us * stretch, power_w=max(allowed_w, idle_w), idling=stretch)


def power_over_time(
    priced: PricedStep, point: OperatingPoint, ends_us: Floats, limit_w: float
) -> list[float]:
    """As a meter would show it: the energy of a burst above the limit appears in the parts after it.

    `ends_us` has the end of each op's kernels, from the start of the step.
    """
    active, part_us = priced.schedule.active, point.step_us / _PARTS
    if not len(active) or not part_us:
        return []
    item, scale, load = priced.item[active], priced.scale[active], priced.load[active]
    time, energy = point.costs.time_us[item] * scale, point.costs.dynamic_uj[item] * load
    ends, watts = ends_us[active], energy / np.maximum(time, 1e-9)
    moments = np.concatenate([ends - time, ends])
    order = np.argsort(moments, kind="stable")
    moments, level = moments[order], np.cumsum(np.concatenate([watts, -watts])[order])
    spent = np.concatenate([[0], np.cumsum(level[:-1] * np.diff(moments))])
    # What runs before the step's start or after its end belongs to a step just like it.
    edges = np.arange(np.floor(moments[0] / part_us), np.ceil(moments[-1] / part_us) + 1)
    parts = np.bincount(
        edges[:-1].astype(int) % _PARTS, np.diff(np.interp(edges * part_us, moments, spent)), _PARTS
    )
    drawn = (np.maximum(parts, 0) / part_us + priced.gpu.curve.idle_at(point.clock_mhz)).tolist()
    excess = 0.0
    for part in [*range(_PARTS)] * 2:
        drawn[part], excess = min(drawn[part] + excess, limit_w), max(drawn[part] + excess - limit_w, 0)
    return [round(watts, 1) for watts in drawn]


def sweep_clocks(step: PricedStep, limit_w: float | None, within_percent: float, devices: int) -> Sweep:
    """From the clock that the GPU settles at by itself, down to its lowest."""
    fastest, lowest = settle(step, None, limit_w), step.gpu.spec.min_clock_mhz
    allowed_us = fastest.step_us * (1 + within_percent / 100)
    settable = np.arange(np.ceil(lowest / CLOCK_STEP_MHZ) * CLOCK_STEP_MHZ, fastest.clock_mhz, CLOCK_STEP_MHZ)
    stride = max(len(settable) // _CLOCKS_SWEPT, 1)
    tried = {clock: at_clock(step, clock) for clock in settable[::stride].tolist()} | {
        fastest.clock_mhz: fastest
    }

    def cheapest() -> OperatingPoint:
        return min(
            (each for each in tried.values() if each.step_us <= allowed_us), key=lambda each: each.energy_j
        )

    close = np.abs(settable - cheapest().clock_mhz) < stride * CLOCK_STEP_MHZ
    tried |= {clock: at_clock(step, clock) for clock in settable[close].tolist()}
    points = {
        clock: ClockPoint(clock, each.step_us / 1000, each.power_w, each.energy_j * devices)
        for clock, each in sorted(tried.items(), reverse=True)
    }
    least_j = np.inf
    for point in sorted(points.values(), key=lambda point: (point.step_ms, point.energy_j)):
        point.on_frontier, least_j = bool(point.energy_j < least_j), min(least_j, point.energy_j)
    return Sweep(list(points.values()), within_percent, points[cheapest().clock_mhz])
