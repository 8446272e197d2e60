"""How long communication takes on a cluster."""

import math
from bisect import bisect_right
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

from torchtwin.hardware.algorithms import Route, bus_factor, peer_routes, routes, steps
from torchtwin.hardware.clusters import Cluster, Correction, Layout, Operation, interpolate


class Transfer(NamedTuple):
    """One operation, as one of its ranks sees it when all begin together and the links are idle."""

    seconds: float
    intra_s: float = 0.0
    """For how long it fills the rank's link inside the node. What is left over, others can use."""
    inter_s: float = 0.0
    cpu_s: float = 0.0
    """The work that it gives the rank's CPU meanwhile."""
    algorithm: str = "none"
    host_s: float = 0.0
    """What the thread that starts it spends, beyond a launch."""

    @property
    def steady_s(self) -> float:
        """When it runs again and again, as in nccl-tests, a rate limiter has no burst left to give."""
        return max(self.seconds, self.intra_s, self.inter_s)


class Network:
    """`transfer(operation, nbytes, layout)` remembers its answers, so ask as often as is convenient."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.transfer = lru_cache(maxsize=8192)(self._transfer)
        self._plan = lru_cache(maxsize=1024)(partial(_Plan, cluster))

    def _transfer(self, operation: Operation, nbytes: int, layout: Layout) -> Transfer:
        """`nbytes` is the size as nccl-tests counts it: `Collective.message_bytes`."""
        if layout.ranks == 1:
            return Transfer(0.0)
        plan = self._plan(operation, layout)
        route, seconds = plan.quickest(nbytes), plan.seconds(nbytes)
        for own in peer_routes(self.cluster, layout) if operation == "all_reduce" else ():
            if own.seconds(nbytes) < seconds:
                route, seconds = own, own.seconds(nbytes)
        limit = math.inf if self.cluster.link(layout.side).burst else seconds
        intra_s, inter_s = min(nbytes * route.intra, limit), min(nbytes * route.inter, limit)
        sent = nbytes * bus_factor(operation, layout.ranks)
        host_s = 0.0 if operation in ("send", "recv") else self.cluster.host_per_peer * (layout.ranks - 1)
        return Transfer(
            seconds, intra_s, inter_s, self._cpu_s(operation, sent, layout.ranks), route.name, host_s
        )

    def _cpu_s(self, operation: Operation, sent: float, ranks: int) -> float:
        curve = self.cluster.cpu_us.get(operation)
        if not curve:
            return 0.0
        count = steps(operation, ranks)
        beyond = max(1.0, sent / count / max(curve[-1][0], 1)) if len(curve) > 1 else 1.0
        return count * interpolate(curve, sent / count) * beyond * 1e-6


class _Plan:
    """One operation on one layout: its routes, corrected by what was measured on layouts like it."""

    def __init__(self, cluster: Cluster, operation: Operation, layout: Layout) -> None:
        self._routes = routes(cluster, operation, layout)
        # Layouts are compared at sizes at which a rank sends the same bytes.
        curves = [
            (each.ratios, bus_factor(operation, layout.ranks) / bus_factor(operation, each.ranks), weight)
            for each, weight in _weigh(cluster.corrections_for(operation, layout.side), layout)
        ]
        sizes = {size / scale for ratios, scale, _ in curves for size, _ in ratios}
        least, most = min(sizes, default=0), max(sizes, default=0)
        self._sizes = sorted(sizes | {2**power for power in range(50) if least < 2**power < most})
        times = (
            self._modelled(size)
            * math.prod(interpolate(ratios, size * scale) ** w for ratios, scale, w in curves)
            for size in self._sizes
        )
        # Whatever the noise in the corrections, more bytes never take less time.
        self._times = list(accumulate(times, max))

    def quickest(self, nbytes: float) -> Route:
        return min(self._routes, key=lambda route: route.seconds(nbytes))

    def seconds(self, nbytes: float) -> float:
        sizes, times = self._sizes, self._times
        if not sizes:
            return self._modelled(nbytes)
        above = bisect_right(sizes, nbytes)
        if above in (0, len(sizes)):
            end = max(above - 1, 0)
            return times[end] * self._modelled(nbytes) / (self._modelled(sizes[end]) or 1.0)
        along = (nbytes - sizes[above - 1]) / (sizes[above] - sizes[above - 1])
        return times[above - 1] + along * (times[above] - times[above - 1])

    def _modelled(self, nbytes: float) -> float:
        return self.quickest(nbytes).seconds(nbytes)


def _weigh(measured: list[Correction], layout: Layout) -> list[tuple[Correction, float]]:
    """How far each measured layout speaks for this one: wholly if it is the same, and less with distance."""
    if layout.nodes > 1:
        # Another number of GPUs to a node meets another bottleneck.
        measured = [correction for correction in measured if correction.per_node == layout.most]
    sized = sorted(((math.log2(c.ranks / layout.ranks), c) for c in measured), key=lambda x: x[0])
    below = [entry for entry in sized if entry[0] <= 0][-1:]
    above = [entry for entry in sized if entry[0] > 0][:1]
    if below and above:
        (low, smaller), (high, larger) = below[0], above[0]
        return [(smaller, high / (high - low)), (larger, -low / (high - low))]
    return [(correction, 1 / (1 + abs(distance) / 4)) for distance, correction in below + above]
