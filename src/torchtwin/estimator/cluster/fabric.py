"""The network during a simulation. It alone moves through time in order, as its transfers share links."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from itertools import count

from torchtwin.estimator.cluster.channels import Port
from torchtwin.estimator.cluster.traffic import Traffic
from torchtwin.hardware.clusters import Cluster
from torchtwin.hardware.sharing import SharedLinks

_WAYS = {"send": ("out",), "recv": ("in",), "": ("in", "out")}


class Moment:
    """A time in microseconds, which may not be known yet."""

    __slots__ = ("at", "waiting")

    def __init__(self) -> None:
        self.at: float | None = None
        self.waiting: list[Callable[[], None]] | None = None

    def then(self, resume: Callable[[], None]) -> None:
        self.waiting = [*(self.waiting or ()), resume]


class Meeting(Moment):
    """One transfer. Its moment is its end."""

    __slots__ = ("absent", "lane", "ready", "started", "turn")

    def __init__(self, lane: "Lane", turn: int) -> None:
        self.at, self.waiting = None, None
        self.lane, self.turn, self.absent = lane, turn, len(lane.traffic.ops)
        self.ready = self.started = -math.inf


class Lane:
    """A channel's transfers, which run in the order in which they were issued."""

    def __init__(self, traffic: Traffic, ports: Sequence[Sequence[Port]]) -> None:
        self.traffic, self.cost = traffic, traffic.cost.tolist()
        self.meetings: dict[tuple[int, int], Meeting] = {}
        self.queue = deque[Meeting]()
        self.free_us = -math.inf
        ends = traffic.channel.ends
        ways = [(end.cohort, way) for end in ends for way in _WAYS[ports[end.cohort][end.ports[0]].direction]]
        self.busy: list[dict[Hashable, float]] = [
            {(*way, side): busy for way in ways for side, busy in enumerate((c.intra_s, c.inter_s)) if busy}
            for c in traffic.costs
        ]


class Fabric:
    def __init__(self, traffic: Sequence[Traffic], ports: Sequence[Sequence[Port]], cluster: Cluster) -> None:
        """`ports` are those of each cohort."""
        self.lanes = [Lane(each, ports) for each in traffic]
        bursts: dict[Hashable, float] = {
            (cohort, way, side): link.burst / link.bandwidth
            for side, link in enumerate((cluster.intra_node, cluster.inter_node))
            if link and link.burst
            for cohort in range(len(ports))
            for way in _WAYS[""]
        }
        self._links = SharedLinks[Meeting](bursts)
        self._starts: list[tuple[float, int, Meeting]] = []
        self._order = count()

    def meeting(self, channel: int, turn: int, step: int) -> Meeting:
        lane = self.lanes[channel]
        if (meeting := lane.meetings.get((step, turn))) is None:
            lane.meetings[step, turn] = meeting = Meeting(lane, turn)
            lane.queue.append(meeting)
        return meeting

    def arrive(self, meeting: Meeting, at_us: float) -> None:
        meeting.ready = max(meeting.ready, at_us)
        meeting.absent -= 1
        if not meeting.absent and meeting.lane.queue[0] is meeting:
            self._book(meeting)

    def advance(self) -> list[Meeting]:
        """Move on until transfers end, and give those. There are none if nothing can start."""
        links, starts = self._links, self._starts
        while starts and starts[0][0] * 1e-6 < links.next_end():
            at_us, _, meeting = heapq.heappop(starts)
            lane, meeting.started = meeting.lane, at_us
            cost = lane.cost[meeting.turn]
            links.advance(at_us * 1e-6)
            links.start(meeting, lane.traffic.costs[cost].seconds, lane.busy[cost])
        ended = []
        for meeting, at_s in links.advance(links.next_end()):
            lane = meeting.lane
            meeting.at = lane.free_us = max(at_s * 1e6, meeting.started)
            lane.queue.popleft()
            if lane.queue and not lane.queue[0].absent:
                self._book(lane.queue[0])
            ended.append(meeting)
        return ended

    def _book(self, meeting: Meeting) -> None:
        heapq.heappush(self._starts, (max(meeting.ready, meeting.lane.free_us), next(self._order), meeting))
