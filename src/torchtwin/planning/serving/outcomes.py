"""What the clients of some replicas see, and the limits that they set on it."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from torchtwin.planning.serving.running import Run
from torchtwin.twin import Floats

Statistic = Literal["mean", "median", "p99"]


class Latency(NamedTuple):
    """In milliseconds, over the requests."""

    mean: float
    median: float
    p99: float

    @classmethod
    def of(cls, seconds: Floats, weights: Floats) -> "Latency | None":
        order = np.argsort(seconds)[: np.count_nonzero(~np.isnan(seconds))]
        if not len(order):
            return None
        ms, shares = seconds[order] * 1000, weights[order] / weights[order].sum()
        median, p99 = ms[np.searchsorted(np.cumsum(shares), (0.5 - 1e-9, 0.99 - 1e-9))].tolist()
        return cls(float(ms @ shares), median, p99)


class Share(NamedTuple):
    """A run, and what it stands for."""

    run: Run
    replicas: int
    weights: Floats
    """For each request, how many of one replica's it counts as."""


class Outcome(NamedTuple):
    ttft: Latency | None
    tpot: Latency | None
    """None if no request has a second token."""
    tokens_per_s: float
    power_w: float
    """Of the mean GPU."""
    in_flight: float
    decodes: float
    """In the mean round of a replica."""
    prefill_share: float
    """Of the time in which the GPUs work."""
    clock_mhz: float
    preemptions: float
    """For each request."""

    @classmethod
    def of(cls, shares: Sequence[Share], replicas: int, idle_w: float, seconds: float = 0.0) -> "Outcome":
        """Replicas that have no share stand idle. So do the others for what is left of the `seconds`, if given."""
        weights = np.concatenate([each.weights * each.replicas for each in shares])
        ttft, tpot = (
            Latency.of(np.concatenate([getattr(each.run, name) for each in shares]), weights)
            for name in ("ttft_s", "tpot_s")
        )
        totals = np.array([each.run.totals for each in shares])
        counts = np.array([each.replicas for each in shares])
        spans, energy_j, tokens, request_s, busy_s, prefill_s, megacycles, rounds, decodes = (
            counts / (seconds or totals[:, 0]) @ totals
        ).tolist()
        preemptions = counts @ [each.run.preemptions / len(each.weights) for each in shares] / counts.sum()
        power_w = (energy_j + idle_w * (replicas - spans)) / replicas
        return cls(
            ttft,
            tpot,
            tokens,
            power_w,
            request_s,
            decodes / rounds,
            prefill_s / busy_s,
            megacycles / busy_s,
            float(preemptions),
        )


class Limits(NamedTuple):
    ttft_ms: float = math.inf
    tpot_ms: float = math.inf
    statistic: Statistic = "mean"

    @property
    def are_set(self) -> bool:
        return min(self.ttft_ms, self.tpot_ms) < math.inf

    def strain(self, outcome: Outcome) -> float:
        """Above 1 if one is missed."""
        pairs = (outcome.ttft, self.ttft_ms), (outcome.tpot, self.tpot_ms)
        return max(
            (float(getattr(each, self.statistic)) / limit for each, limit in pairs if each), default=0.0
        )
