"""The one simulator: hosts launch, streams run, waits wait, and transfers meet. It knows nothing of what ops cost.

One device is a cluster of one. Each host and stream runs on until it needs a moment that is not known yet.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

from torchtwin import progress
from torchtwin.errors import TorchtwinError
from torchtwin.estimator.channels import mismatch
from torchtwin.estimator.fabric import KINDS, Fabric, Moment, PendingTransfer
from torchtwin.twin import Floats, Ints

WAKE_US = 5.0
"""From the end of a kernel until the host that waited for it runs again."""
BLOCK = 256
BLOCKS_QUEUED = 4
"""The driver holds about 1,024 launches, and then blocks the host. They are counted in blocks."""
_REPORT_EVERY = 20_000


class Action(IntEnum):
    """What an op does once it has been issued."""

    NONE = 0
    LAUNCH = 1
    RECORD_EVENT = 2
    STREAM_WAITS_FOR_EVENT = 3
    HOST_WAITS_FOR_EVENT = 4
    HOST_WAITS_FOR_STREAM = 5
    """After launching its own kernel, if it has one."""
    HOST_WAITS_FOR_DEVICE = 6
    TRANSFER = 7
    STREAM_WAITS_FOR_TRANSFER = 8
    HOST_WAITS_FOR_TRANSFER = 9


_LAUNCH, _RECORD, _STREAM_WAITS, _TRANSFER = map(
    int, (Action.LAUNCH, Action.RECORD_EVENT, Action.STREAM_WAITS_FOR_EVENT, Action.TRANSFER)
)
_Runnable = list[Callable[[], None]]


@dataclass(frozen=True, eq=False)
class Schedule:
    """One rank's step, with an entry for each op in the order in which the host issues them."""

    action: Ints
    stream: Ints
    event: Ints
    """The event or handle that it makes or waits for."""
    host_us: Floats
    """The host's time before its launch."""
    device_us: Floats
    drains: bool = False
    """The host waits for the device at the end of each step, so that the next starts afresh."""
    places: Ints | None = None
    """Two rows: a transfer's channel, and its turn on that channel."""

    @cached_property
    def active(self) -> Ints:
        return np.flatnonzero(self.action != Action.NONE)

    @cached_property
    def runs(self) -> Ints:
        """Where in `active` each run starts: launches on one stream, of which only the last may do more."""
        action, stream = self.action[self.active], self.stream[self.active]
        starts = np.arange(len(action)) % BLOCK == 0
        starts[1:] |= (stream[1:] != stream[:-1]) | (action[:-1] != Action.LAUNCH)
        return np.flatnonzero(starts)

    @cached_property
    def clocks(self) -> tuple[Floats, Floats, Floats]:
        """For each active op: when it is issued if the host never waits, and the work before and up to it."""
        queued = np.cumsum(self.device_us[self.active])
        return np.cumsum(self.host_us)[self.active], queued - self.device_us[self.active], queued

    def rows(self) -> list[tuple[Any, ...]]:
        """For each run: the action, stream, event, channel and turn of its last op; whether it opens a block of the
        launch queue; when its first and last are issued; its time on the device; and its end on an idle stream."""
        if not len(self.active):
            return []
        issued, before, queued = self.clocks
        firsts, lasts = self.runs, np.append(self.runs[1:], len(self.active)) - 1
        places = (self.stream, self.stream) if self.places is None else self.places
        columns = (
            *(column[self.active[lasts]] for column in (self.action, self.stream, self.event, *places)),
            firsts % BLOCK == 0,
            issued[firsts],
            issued[lasts],
            queued[lasts] - before[firsts],
            queued[lasts] + np.maximum.reduceat(issued - before, firsts),
        )
        return list(zip(*(column.tolist() for column in columns), strict=True))


@dataclass(frozen=True, eq=False)
class Timeline:
    """A rank's last simulated step."""

    schedule: Schedule
    began_us: float
    """When it was done with the step before."""
    ended_us: float
    free_us: Floats
    """For each run of the schedule, when its stream was free for it."""
    stall_us: Floats
    """For each run, how far waiting had set the host back."""
    spans_us: Floats
    """For each transfer, its start and its end."""

    @property
    def step_us(self) -> float:
        return max(self.ended_us - self.began_us, float(self.schedule.host_us.sum()))

    def op_times(self) -> tuple[Floats, Floats]:
        """When each op is issued, and when its device work ends."""
        schedule = self.schedule
        issue, ends = np.cumsum(schedule.host_us), np.zeros(len(schedule.action))
        if not len(schedule.active):
            return issue, ends
        issued, before, queued = schedule.clocks
        run = np.searchsorted(schedule.runs, np.arange(len(issued)), "right") - 1
        # Lifting each run above the one before makes the running maximum start afresh in it.
        lift = run * (np.ptp(issued - before) + 1)
        slack = np.maximum.accumulate(issued - before + lift) - lift
        ends[schedule.active] = queued + np.maximum(
            (self.free_us - before[schedule.runs])[run], self.stall_us[run] + slack
        )
        owner = np.searchsorted(schedule.active[schedule.runs], np.arange(len(issue)), "right") - 1
        return issue + self.stall_us[np.maximum(owner, 0)], ends


class DeadlockError(TorchtwinError):
    """Every rank makes the calls that the others expect, but not in an order that can run."""


class _Task(Moment):
    """A run that the host has issued. Its moment is when the stream is done with it."""

    __slots__ = ("awaited", "earliest", "free", "stall", "transfer", "work")

    def __init__(self, work: float, stall: float, reach: float) -> None:
        self.at, self.waiting = None, None
        self.work, self.stall, self.earliest, self.free = work, stall, stall + reach, 0.0
        self.awaited: Moment | None = None
        self.transfer: PendingTransfer | None = None


class _Stream:
    def __init__(self, fabric: Fabric, runnable: _Runnable, free_us: float) -> None:
        self._fabric, self._runnable, self._free_us = fabric, runnable, free_us
        self._reached = False
        self.queue = deque[_Task]()
        self.last: _Task | None = None

    def run(self) -> None:
        queue = self.queue
        while queue:
            task = queue[0]
            if not self._reached:
                task.free = self._free_us
                self._free_us = max(task.free + task.work, task.earliest)
                if task.transfer is not None:
                    self._fabric.arrive(task.transfer, self._free_us)
            if task.awaited is not None:
                self._reached = task.awaited.at is None
                if task.awaited.at is None:
                    task.awaited.then(self.run)
                    return
                self._free_us = max(self._free_us, task.awaited.at)
            task.at = self._free_us
            queue.popleft()
            if task.waiting:
                self._runnable += task.waiting


class _Host:
    def __init__(
        self, schedule: Schedule, fabric: Fabric, runnable: _Runnable, start: tuple[float, float], steps: int
    ) -> None:
        self._schedule, self._fabric, self._runnable, self._start = schedule, fabric, runnable, start
        self._streams: dict[int, _Stream] = {}
        self._tasks: list[_Task] = []
        self._ends: list[tuple[float, list[Moment]]] = []
        self._waits = self._issue(steps)
        self.done = False

    def resume(self) -> None:
        for moment in self._waits:
            if moment.at is None:
                moment.then(self.resume)
                return
        self.done = True

    def _issue(self, steps: int) -> Iterator[Moment]:
        """Yields each moment that it needs to know before it can go on."""
        rows, streams, stall = self._schedule.rows(), self._streams, self._start[0]
        blocks = deque[_Task](maxlen=BLOCKS_QUEUED + 1)
        task = None
        for step in range(steps):
            events: dict[int, Moment] = {}
            transfers: dict[int, Moment] = {}
            self._tasks = tasks = []
            for action, number, event, channel, turn, opens_block, first, last, work, reach in rows:
                if opens_block and task is not None:
                    blocks.append(task)
                    if len(blocks) > BLOCKS_QUEUED:
                        yield blocks[0]
                        stall = max(stall, (blocks[0].at or 0) - first)
                task = _Task(work, stall, reach)
                tasks.append(task)
                if action >= _TRANSFER:
                    task.transfer = self._fabric.transfer(channel, turn, step)
                    events[event] = transfers[channel] = task.transfer
                    task.awaited = None if action == _TRANSFER else task.transfer
                elif action == _STREAM_WAITS:
                    task.awaited = events.get(event)
                elif action == _RECORD:
                    events[event] = task
                if number not in streams:
                    streams[number] = _Stream(self._fabric, self._runnable, self._start[1])
                stream = streams[number]
                stream.queue.append(task)
                stream.last = task
                if len(stream.queue) == 1:
                    stream.run()
                if _STREAM_WAITS < action < _TRANSFER or action == Action.HOST_WAITS_FOR_TRANSFER:
                    awaited: list[Moment] = [task]
                    if action == Action.HOST_WAITS_FOR_EVENT:
                        awaited = [events[event]] if event in events else []
                    elif action == Action.HOST_WAITS_FOR_DEVICE:
                        awaited = self._under_way(transfers)
                    yield from awaited
                    stall = max([stall, *((moment.at or 0) + WAKE_US - last for moment in awaited)])
            stall += float(self._schedule.host_us.sum())
            self._ends.append((stall, self._under_way(transfers)))
        yield from self._ends[-1][1]

    def _under_way(self, transfers: dict[int, Moment]) -> list[Moment]:
        return [*(stream.last for stream in self._streams.values() if stream.last), *transfers.values()]

    def timeline(self) -> Timeline:
        ends = [max([host_us, *(moment.at or 0 for moment in moments)]) for host_us, moments in self._ends]
        spans = [(task.transfer.started, task.transfer.at) for task in self._tasks if task.transfer]
        return Timeline(
            schedule=self._schedule,
            began_us=ends[-2] if len(ends) > 1 else self._start[0],
            ended_us=ends[-1],
            free_us=np.array([task.free for task in self._tasks]),
            stall_us=np.array([task.stall for task in self._tasks]),
            spans_us=np.array(spans, np.float64).reshape(-1, 2),
        )

    def stuck_at(self) -> str | None:
        """The first transfer that it has reached and that some other rank has not."""
        for task in self._tasks:
            if task.transfer is not None and task.transfer.absent:
                traffic, turn = task.transfer.channel.traffic, task.transfer.turn
                return f"{KINDS[traffic.kind[turn]]} number {turn + 1} {traffic.channel}"
        return None


def simulate(
    schedules: Mapping[int, Schedule],
    fabric: Fabric | None = None,
    starts: Sequence[tuple[float, float]] | None = None,
) -> list[Timeline]:
    """`schedules` are by rank. It gives the steady state, in which hosts may run ahead into the next step; or else
    one step, given when each rank's host and device become free."""
    steps = 1 if starts or all(each.drains for each in schedules.values()) else 2
    fabric, runnable = fabric or Fabric(), _Runnable()
    begun = zip(schedules.values(), starts or [(0.0, 0.0)] * len(schedules), strict=True)
    hosts = [_Host(schedule, fabric, runnable, start, steps) for schedule, start in begun]
    runnable += [host.resume for host in hosts]
    for transfers in count(1):
        while runnable:
            runnable.pop()()
        if not (ended := fabric.advance()):
            break
        for transfer in ended:
            runnable += transfer.waiting or ()
        if transfers % _REPORT_EVERY == 0:
            progress.report("simulating transfers", transfers)
    if not all(host.done for host in hosts):
        places = zip(schedules, (host.stuck_at() for host in hosts), strict=True)
        stuck = [f"rank {rank} waits at {place}" for rank, place in places if place]
        raise DeadlockError(*mismatch(f"they deadlock, as {' while '.join(stuck[:3])}").args)
    return [host.timeline() for host in hosts]


def simulate_alone(schedule: Schedule) -> Timeline:
    return simulate({0: schedule})[0]
