"""Making transfers take their modelled time on a GPU, on the streams that ProcessGroupNCCL would use.

As with NCCL, the host runs ahead. A blocking collective runs on the current stream. Any other runs on its
communicator's own stream, after all that the current one holds, and `wait` makes the current stream wait.

A job goes at the pace of its slowest rank. So a straggler is played by stretching this rank's own compute
wherever it meets communication, and what that adds counts as waiting for other ranks.
"""

import math
import threading
from collections.abc import Callable, Hashable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.cuda import Event, Stream

from torchtwin.emulation.requests import Request
from torchtwin.emulation.schedule import busy_links
from torchtwin.emulation.settings import Split
from torchtwin.emulation.step_log import StepLog, overlaps
from torchtwin.emulation.stragglers import Stragglers
from torchtwin.emulation.timer_kernels import Stamps, TimerKernels
from torchtwin.emulation.work import EmulatedWork
from torchtwin.hardware.network import Transfer
from torchtwin.patches import replace

AfterBackward = Callable[[Callable[[], None], Callable[[], None]], None]


@dataclass
class DeviceStep:
    """What a GPU was given in one step."""

    kernels: TimerKernels
    begin: Stamps
    end: Stamps | None = None
    transfers: list[tuple[Stamps, bool]] = field(default_factory=list)
    """Each with whether it ran on the stream that computes."""
    waits: list[tuple[Stamps, Stamps]] = field(default_factory=list)
    """Of the stream that computes, for any other."""
    stretches: list[Stamps] = field(default_factory=list)

    def is_over(self) -> bool:
        return self.end is not None and self.kernels.read(self.end) is not None

    def split(self, on_host: StepLog) -> Split:
        """Once it is over, and together with what the host timed."""
        step_log = deepcopy(on_host)

        def time(stamps: Stamps | None) -> float:
            return (stamps and self.kernels.read(stamps)) or math.inf

        communicating = []
        for stamps, is_in_the_way in self.transfers:
            begin, due, end = (time(stamps.after(count)) for count in range(3))
            step_log.transfers.append((begin, due))
            communicating.append((begin, end))
            if is_in_the_way:
                step_log.stalls.append((begin, end))
        # A wait may as well be for a batch's upload, or for FSDP's copies.
        step_log.stalls += overlaps([(time(begin), time(end)) for begin, end in self.waits], communicating)
        stretches = [(time(stamps), time(stamps.after(1))) for stamps in self.stretches]
        step_log.stalls += stretches
        step_log.absences += stretches
        return step_log.split(time(self.begin), time(self.end))


@dataclass
class _Lane:
    """A communicator, whose transfers run in order on whichever streams."""

    stream: Stream
    last: tuple[Stream, Event] | None = None


class DeviceClock:
    def __init__(self, device: int, after_backward: AfterBackward, stragglers: Stragglers | None) -> None:
        self.device, self._after_backward = device, after_backward
        self._stragglers, self._absent = stragglers, 0
        self._kernels, self._lock = TimerKernels(device), threading.RLock()
        self._computing = torch.cuda.default_stream(device)
        self._lap = DeviceStep(self._kernels, self._stamp(self._computing))
        self._resumed = self._lap.begin
        """Since when the stream that computes has neither waited nor been stretched."""
        self._lanes: dict[Hashable, _Lane] = {}
        self._in_use: dict[Event, Request] = {}
        """Keeps the caching allocator from handing out memory that another stream has yet to write."""
        self._wait_event = Event.wait
        # FSDP communicates on streams of its own, and the stream that computes then waits for their events.
        self._unwatch = replace(
            Event, "wait", lambda _: lambda *args, **named: self._watch_wait(*args, **named)
        )

    def close(self) -> None:
        self._unwatch()
        torch.cuda.synchronize(self.device)

    def lap(self) -> DeviceStep:
        """End a step. The stream that is current between steps is taken to be the one that computes."""
        self._stretch()
        self._computing = torch.cuda.current_stream(self.device)
        lap, self._lap = self._lap, DeviceStep(self._kernels, self._stamp(self._computing))
        lap.end = self._resumed = self._lap.begin
        return lap

    def issue(
        self, request: Request, key: Hashable, transfer: Transfer, absent: int, move: Callable[[], None]
    ) -> EmulatedWork:
        with self._lock:
            if key not in self._lanes:
                self._lanes[key] = _Lane(Stream(self.device, priority=-1))
            lane, current = self._lanes[key], torch.cuda.current_stream(self.device)
            stream = current if request.blocking else lane.stream
            capturing = torch.cuda.is_current_stream_capturing()
            self._absent = max(self._absent, absent)
            self._stretch()
            if lane.last and lane.last[0] != stream and not capturing:
                self._wait_event(lane.last[1], stream)
            if request.blocking:
                stamps = self._run(stream, request, transfer, move)
            else:
                self._wait_event(current.record_event(), stream)
                with torch.cuda.stream(stream):
                    stamps = self._run(stream, request, transfer, move)
            done = stream.record_event()
            # What is issued into a CUDA graph is delayed at each replay, out of our sight.
            if not capturing:
                lane.last = stream, done
                self._lap.transfers.append((stamps, stream == self._computing))
                if stream == self._computing:
                    self._resume(stamps.after(2))
                while self._in_use and (oldest := next(iter(self._in_use))).query():
                    del self._in_use[oldest]
                if not request.blocking:
                    self._in_use[done] = request
        future = partial(self._future, request, stream)
        return EmulatedWork(request, partial(self._wait, done, stream), done.query, future)

    def _run(self, stream: Stream, request: Request, transfer: Transfer, move: Callable[[], None]) -> Stamps:
        stamps = self._kernels.stamp(stream, room=3)
        move()
        shares = [busy_s / (transfer.steady_s or 1) for busy_s in busy_links(request.kind, transfer).values()]
        self._kernels.transfer(stream, stamps, transfer.steady_s, shares)
        return stamps

    def _wait(self, done: Event, stream: Stream) -> None:
        current = torch.cuda.current_stream(self.device)
        if current != stream:
            self._watch_wait(done, current)
        with self._lock:
            self._in_use.pop(done, None)

    def _future(self, request: Request, stream: Stream) -> "torch.futures.Future[Any]":
        future = torch.futures.Future[Any](devices=[stream.device])
        with torch.cuda.stream(stream):
            future.set_result(request.results())
        began: list[Stamps] = []
        self._after_backward(lambda: began.append(self._begin_wait()), lambda: self._end_wait(began[0]))
        return future

    def _watch_wait(self, event: Event, stream: Stream | None = None) -> None:
        stream = torch.cuda.current_stream() if stream is None else stream
        if stream != self._computing or torch.cuda.is_current_stream_capturing():
            self._wait_event(event, stream)
            return
        begin = self._begin_wait()
        self._wait_event(event, stream)
        self._end_wait(begin)

    def _begin_wait(self) -> Stamps:
        self._stretch()
        return self._stamp(self._computing)

    def _end_wait(self, begin: Stamps) -> None:
        self._resume(self._stamp(self._computing))
        self._lap.waits.append((begin, self._resumed))

    def _resume(self, stamps: Stamps) -> None:
        self._resumed = stamps
        if self._stragglers:
            self._stragglers.draw_again()

    def _stretch(self) -> None:
        if not (self._stragglers and self._absent) or torch.cuda.is_current_stream_capturing():
            return
        is_idle = self._computing.query()
        with self._lock:
            stamps = self._kernels.stretch(
                self._computing, self._resumed, self._stragglers.share(self._absent)
            )
        self._lap.stretches.append(stamps)
        self._resumed = stamps.after(1)
        if is_idle:  # the host sets the pace here, so it is the one to hold up
            self._computing.synchronize()

    def _stamp(self, stream: Stream) -> Stamps:
        with self._lock:
            return self._kernels.stamp(stream)
