"""When each of a rank's transfers starts and ends. It keeps no clock: callers say what time it is."""

import math
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from torchtwin.hardware.clusters import Cluster
from torchtwin.hardware.network import Transfer
from torchtwin.hardware.sharing import SharedLinks

_DIRECTIONS = {"send": ("out",), "recv": ("in",)}
_GLOO_WORKERS = 2


def busy_links(operation: str, transfer: Transfer) -> dict[Hashable, float]:
    """For how long it fills each of a rank's links, in each direction. There are always the same four."""
    used = _DIRECTIONS.get(operation, ("in", "out"))
    return {
        (link, direction): busy_s if direction in used else 0.0
        for link, busy_s in (("intra", transfer.intra_s), ("inter", transfer.inter_s))
        for direction in ("in", "out")
    }


@dataclass(eq=False, slots=True)
class ScheduledTransfer:
    operation: str
    transfer: Transfer
    lane: Hashable
    """Transfers of one lane start in order, as those of one communicator do."""
    issued: float
    ready: float | None = None
    """When the last rank arrives, once that is known."""
    started: float | None = None
    alone_s: float = 0.0
    ended: float | None = None
    on_end: Callable[[float], None] | None = None


@dataclass(slots=True)
class _Lane:
    free: int
    waiting: deque[ScheduledTransfer] = field(default_factory=deque)


class Schedule:
    def __init__(self, cluster: Cluster, ended: Callable[[ScheduledTransfer, float, float], None]) -> None:
        links = {"intra": cluster.intra_node, "inter": cluster.inter_node}
        bursts: dict[Hashable, float] = {
            (name, direction): link.burst / link.bandwidth
            for name, link in links.items()
            for direction in ("in", "out")
            if link and link.burst
        }
        self._links = SharedLinks[ScheduledTransfer](bursts)
        self._width = _GLOO_WORKERS if cluster.library == "gloo" else 1
        self._lanes: dict[Hashable, _Lane] = {}
        self._crowded: dict[Hashable, _Lane] = {}
        self._ended = ended

    def add(self, scheduled: ScheduledTransfer) -> None:
        if scheduled.lane not in self._lanes:
            self._lanes[scheduled.lane] = _Lane(1 if scheduled.operation in _DIRECTIONS else self._width)
        self._crowded[scheduled.lane] = lane = self._lanes[scheduled.lane]
        lane.waiting.append(scheduled)

    def advance(self, now: float) -> float:
        """Start and end all that is due, and say when the next thing is."""
        while True:
            start, key = math.inf, None
            for name, lane in self._crowded.items():
                ready = lane.waiting[0].ready
                if lane.free and ready is not None and ready < start:
                    start, key = ready, name
            end = self._links.next_end()
            if min(start, end) > now:
                return min(start, end)
            for scheduled, moment in self._links.advance(min(start, end)):
                self._end(scheduled, moment)
            if start < end:
                self._start(key)

    def _start(self, key: Hashable) -> None:
        lane = self._lanes[key]
        scheduled = lane.waiting.popleft()
        lane.free -= 1
        if not lane.waiting:
            del self._crowded[key]
        transfer, busy = scheduled.transfer, busy_links(scheduled.operation, scheduled.transfer)
        scheduled.started = self._links.now
        scheduled.alone_s = self._links.start(scheduled, transfer.seconds, busy)

    def _end(self, scheduled: ScheduledTransfer, moment: float) -> None:
        scheduled.ended = moment
        self._lanes[scheduled.lane].free += 1
        self._ended(scheduled, scheduled.started or moment, moment)
        if scheduled.on_end:
            scheduled.on_end(moment)
