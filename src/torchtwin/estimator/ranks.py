"""One rank of a cluster, ready to be simulated: its clock, its kernels' times, and where it waits for transfers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from torchtwin.estimator import friction
from torchtwin.estimator.fabric import Traffic
from torchtwin.estimator.power import OperatingPoint, TransferTimes, allowed_power_w, least_step_us, settle
from torchtwin.estimator.priced_step import PricedStep
from torchtwin.estimator.settings import Settings
from torchtwin.estimator.simulator import Action, Schedule
from torchtwin.estimator.traffic import places_of_each
from torchtwin.twin import NONE, Floats, Ints, Mask

_SHORT_OVERLAP = 8
"""A collective that is waited for within this many launches is overlapped by those alone."""


class Use(NamedTuple):
    """A rank's part in one channel."""

    channel: int
    traffic: Traffic
    ops: Ints


class Transfers(NamedTuple):
    """One entry for each of `PricedStep.transfers`."""

    channel: Ints
    turn: Ints
    alone_us: Floats
    closed_by: Ints
    """The op that waits for it, which may be the same; or else the number of ops."""
    folded: Mask
    """It involves only like ranks and meets no other transfer, so it is simply time on the stream."""
    paired: Mask
    """It is a send or a receive."""
    host_us: Floats

    def added_to_host(self, priced: PricedStep) -> Floats:
        return priced.schedule.host_us + np.bincount(priced.transfers, self.host_us, len(priced.op))


@dataclass(frozen=True, eq=False)
class ScheduledRank:
    priced: PricedStep
    point: OperatingPoint
    """Only its clock and costs hold."""
    transfers: Transfers
    kernel_us: Floats
    lag: float
    """The share by which the slowest device's kernels take longer."""
    schedule: Schedule
    """With that lag, and with what is left of folded transfers."""
    least_us: float
    """What its loader, its GPU's shared units and its power limit allow the step."""

    def with_buffered_sends(self) -> "ScheduledRank":
        priced, action = self.priced, self.schedule.action.copy()
        sends = priced.step.program.of_each_op(
            lambda call: bool(call.collective and call.collective.kind == "send")
        )
        own = sends[priced.op[priced.transfers]]
        waits = self.transfers.closed_by[own]
        action[waits[waits < len(action)]] = Action.LAUNCH
        action[priced.transfers[own]] = Action.TRANSFER
        return replace(self, schedule=replace(self.schedule, action=action))


def uses_of(traffic: Sequence[Traffic], cohorts: int) -> list[list[Use]]:
    uses: list[list[Use]] = [[] for _ in range(cohorts)]
    for number, each in enumerate(traffic):
        for end, ops in zip(each.channel.ends, each.ops, strict=True):
            uses[end.cohort].append(Use(number, each, ops))
    return uses


def schedule_rank(
    priced: PricedStep, uses: Sequence[Use], settings: Settings, slowdown: float, devices: int
) -> ScheduledRank:
    transfers, old = transfers_of(priced, uses), priced.schedule
    serial, times = (
        _launches_between(priced, transfers.closed_by) == 0,
        transfers.alone_us * ~transfers.paired,
    )
    least = None if priced.scaled_from else _least_times(priced, transfers, times, serial)
    point = settle(priced, settings.clock_mhz, settings.power_limit_w, least)
    kernel_us, lag = priced.device_us(point.costs) * point.idling * slowdown, 0.0
    if not priced.scaled_from:
        kernel_us = with_contention(kernel_us, priced, transfers, ~serial)
        lag = friction.lag_of_slowest(devices) if len(priced.transfers) else 0.0
    device_us, action = kernel_us * (1 + lag) + priced.unexplained_us, old.action.copy()
    opened, closed = priced.transfers[transfers.folded], transfers.closed_by[transfers.folded]
    done = np.cumsum(device_us)
    device_us[closed] += np.maximum(transfers.alone_us[transfers.folded] - (done[closed] - done[opened]), 0)
    action[opened] = action[closed] = Action.LAUNCH
    places = np.zeros((2, len(action)), np.int64)
    places[:, priced.transfers] = transfers.channel, transfers.turn
    drains = old.drains or bool((action[old.active[-1:]] == Action.HOST_WAITS_FOR_DEVICE).any())
    schedule = Schedule(
        action, old.stream, old.event, transfers.added_to_host(priced) * slowdown, device_us, drains, places
    )
    spare_w = allowed_power_w(priced.gpu, settings.power_limit_w) - float(
        priced.gpu.curve.idle_at(point.clock_mhz)
    )
    paid_us = float(point.costs.dynamic_uj @ priced.weights) / max(spare_w, 1e-3)
    least_us = max(least_step_us(priced, point.clock_mhz) * slowdown, paid_us)
    return ScheduledRank(priced, point, transfers, kernel_us, lag, schedule, least_us)


def with_contention(kernel_us: Floats, priced: PricedStep, transfers: Transfers, overlapped: Mask) -> Floats:
    """A collective that blocks a stream of its own, as FSDP's do, runs beside whatever follows on the busiest one."""
    ops, stream = priced.transfers, priced.schedule.stream
    aside = ~overlapped & (stream[ops] != np.bincount(stream, kernel_us, 1).argmax())
    closed, beside = (
        np.where(aside, len(kernel_us), transfers.closed_by),
        (overlapped | aside) & ~transfers.paired,
    )
    return friction.slowed_by_transfers(kernel_us, ops[beside], closed[beside], transfers.alone_us[beside])


def _least_times(priced: PricedStep, transfers: Transfers, times_us: Floats, serial: Mask) -> TransferTimes:
    """Pipeline bubbles are too long for the clock to gain by them."""
    stream, serial_us = np.append(priced.schedule.stream, NONE), np.zeros(len(priced.op))
    serial_us[priced.transfers] = times_us * (
        serial & (stream[priced.transfers] == stream[transfers.closed_by])
    )
    return TransferTimes(serial_us, float(np.bincount(transfers.channel, times_us).max(initial=0)))


def transfers_of(priced: PricedStep, uses: Sequence[Use]) -> Transfers:
    ops = priced.transfers
    channel, turn = np.zeros((2, len(ops)), np.int64)
    times, (lone, paired) = np.zeros((4, len(ops))), np.zeros((2, len(ops)), bool)
    for number, traffic, own in uses:
        at = np.searchsorted(ops, own)
        channel[at], turn[at] = number, np.arange(len(own))
        lone[at], paired[at] = len(traffic.ops) == 1, traffic.channel.paired
        times[:, at] = [traffic.times_us(field) for field in ("steady_s", "intra_s", "inter_s", "host_s")]

    closed_by, stream = _closers(priced), priced.schedule.stream
    eventful = np.cumsum(priced.schedule.action > Action.LAUNCH)
    last = np.minimum(closed_by, len(stream) - 1)
    switches = np.cumsum(np.diff(stream, prepend=0) != 0)
    folded = (
        lone & (closed_by < len(stream)) & (priced.schedule.action[ops] != Action.HOST_WAITS_FOR_TRANSFER)
    )
    folded &= (eventful[last] - eventful[ops] <= 1) & (switches[last] == switches[ops])
    folded &= _launches_between(priced, closed_by) <= _SHORT_OVERLAP
    for users in (*map(np.flatnonzero, times[1:3] > 0), *places_of_each(channel)):
        earlier_open = np.maximum.accumulate(np.append(-1, closed_by[users]))[:-1] > ops[users]
        # The order of ops says what overlaps only if one stream issues them all.
        folded[users] &= ~earlier_open & (stream[ops[users]] == stream[ops[users[:1]]]).all()
    return Transfers(channel, turn, times[0], closed_by, folded, paired, times[3])


def _closers(priced: PricedStep) -> Ints:
    ops, waits = priced.transfers, np.flatnonzero(priced.schedule.action == Action.STREAM_WAITS_FOR_EVENT)
    events, first = np.unique(priced.schedule.event[waits], return_index=True)
    at = np.searchsorted(events, priced.schedule.event[ops])
    awaited = np.append(events, -2)[at] == priced.schedule.event[ops]
    closer = np.append(waits[first], 0)[at]
    closer = np.where(awaited & (closer > ops), closer, len(priced.schedule.action))
    return np.where(priced.schedule.action[ops] == Action.TRANSFER, closer, ops)


def _launches_between(priced: PricedStep, closed_by: Ints) -> Ints:
    launches = np.cumsum(np.append(priced.schedule.action == Action.LAUNCH, False))
    return np.asarray(launches[closed_by] - launches[priced.transfers])
