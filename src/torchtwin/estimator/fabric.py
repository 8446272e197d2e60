"""The network during a simulation. It alone moves through time in order, as its transfers share links."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import get_args

import numpy as np

from torchtwin.estimator.channels import Channel, Port
from torchtwin.hardware.clusters import Cluster
from torchtwin.hardware.network import Transfer
from torchtwin.hardware.sharing import SharedLinks
from torchtwin.ops import CollectiveKind
from torchtwin.twin import Floats, Ints

_WAYS = {"send": ("out",), "recv": ("in",), "": ("in", "out")}


KINDS: tuple[CollectiveKind, ...] = get_args(CollectiveKind)


@dataclass(frozen=True, eq=False)
class Traffic:
    """Arrays have an entry for each transfer of the channel, in order."""

    channel: Channel
    ops: list[Ints]
    """For each of the channel's ends, the ops that take part."""
    kind: Ints
    nbytes: Ints
    costs: list[Transfer]
    cost: Ints

    def times_us(self, field: str = "steady_s") -> Floats:
        return np.array([getattr(cost, field) * 1e6 for cost in self.costs], np.float64)[self.cost]


class Moment:
    """A time in microseconds, which may not be known yet."""

    __slots__ = ("at", "waiting")

    def __init__(self) -> None:
        self.at: float | None = None
        self.waiting: list[Callable[[], None]] | None = None

    def then(self, resume: Callable[[], None]) -> None:
        self.waiting = [*(self.waiting or ()), resume]


class PendingTransfer(Moment):
    """Its moment is its end."""

    __slots__ = ("absent", "channel", "ready", "started", "turn")

    def __init__(self, channel: "ChannelQueue", turn: int) -> None:
        self.at, self.waiting = None, None
        self.channel, self.turn, self.absent = channel, turn, len(channel.traffic.ops)
        self.ready = self.started = -math.inf


class ChannelQueue:
    """A channel's transfers, which run in the order in which they were issued."""

    def __init__(self, traffic: Traffic, ports: Sequence[Sequence[Port]]) -> None:
        self.traffic, self.cost = traffic, traffic.cost.tolist()
        self.transfers: dict[tuple[int, int], PendingTransfer] = {}
        self.queue = deque[PendingTransfer]()
        self.free_us = -math.inf
        ends = traffic.channel.ends
        ways = [(end.cohort, way) for end in ends for way in _WAYS[ports[end.cohort][end.ports[0]].direction]]
        self.busy: list[dict[Hashable, float]] = [
            {(*way, side): busy for way in ways for side, busy in enumerate((c.intra_s, c.inter_s)) if busy}
            for c in traffic.costs
        ]


class Fabric:
    def __init__(
        self,
        traffic: Sequence[Traffic] = (),
        ports: Sequence[Sequence[Port]] = (),
        cluster: Cluster | None = None,
    ) -> None:
        """`ports` are those of each cohort."""
        self.channels = [ChannelQueue(each, ports) for each in traffic]
        bursts: dict[Hashable, float] = {
            (cohort, way, side): link.burst / link.bandwidth
            for side, link in enumerate((cluster.intra_node, cluster.inter_node) if cluster else ())
            if link and link.burst
            for cohort in range(len(ports))
            for way in _WAYS[""]
        }
        self._links = SharedLinks[PendingTransfer](bursts)
        self._starts: list[tuple[float, int, PendingTransfer]] = []
        self._order = count()

    def transfer(self, number: int, turn: int, step: int) -> PendingTransfer:
        channel = self.channels[number]
        if (transfer := channel.transfers.get((step, turn))) is None:
            channel.transfers[step, turn] = transfer = PendingTransfer(channel, turn)
            channel.queue.append(transfer)
        return transfer

    def arrive(self, transfer: PendingTransfer, at_us: float) -> None:
        transfer.ready = max(transfer.ready, at_us)
        transfer.absent -= 1
        if not transfer.absent and transfer.channel.queue[0] is transfer:
            self._book(transfer)

    def advance(self) -> list[PendingTransfer]:
        """Move on until transfers end, and give those. There are none if nothing can start."""
        links, starts = self._links, self._starts
        while starts and starts[0][0] * 1e-6 < links.next_end():
            at_us, _, transfer = heapq.heappop(starts)
            channel, transfer.started = transfer.channel, at_us
            cost = channel.cost[transfer.turn]
            links.advance(at_us * 1e-6)
            links.start(transfer, channel.traffic.costs[cost].seconds, channel.busy[cost])
        ended = []
        for transfer, at_s in links.advance(links.next_end()):
            channel = transfer.channel
            transfer.at = channel.free_us = max(at_s * 1e6, transfer.started)
            channel.queue.popleft()
            if channel.queue and not channel.queue[0].absent:
                self._book(channel.queue[0])
            ended.append(transfer)
        return ended

    def _book(self, transfer: PendingTransfer) -> None:
        heapq.heappush(
            self._starts, (max(transfer.ready, transfer.channel.free_us), next(self._order), transfer)
        )
