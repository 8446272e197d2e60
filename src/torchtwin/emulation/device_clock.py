"""Making transfers take their modelled time on a GPU: a kernel that only waits, on the communication stream.

The host runs ahead, as it does with NCCL, and learns the times from events.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from torchtwin.emulation import torch_private
from torchtwin.emulation.ledger import Ledger
from torchtwin.emulation.requests import Request
from torchtwin.emulation.work import EmulatedWork
from torchtwin.hardware.network import Transfer
from torchtwin.launch.torch_hooks import replace

Event = torch.cuda.Event

_SHARED_FROM_S = 20e-6
_PROBE_CYCLES = 20_000_000


@dataclass
class DeviceSpans:
    transfers: list[tuple[Event, Event]] = field(default_factory=list)
    stalls: list[tuple[Event, Event]] = field(default_factory=list)
    overruns: list[tuple[Event, Event]] = field(default_factory=list)

    def enter_into(self, ledger: Ledger, origin: Event, origin_s: float) -> None:
        for name in ("transfers", "stalls", "overruns"):
            for begin, end in getattr(self, name):
                end.synchronize()
                span = tuple(origin_s + origin.elapsed_time(event) / 1e3 for event in (begin, end))
                getattr(ledger, name).append(span)


class DeviceClock:
    def __init__(self, after_backward: Callable[[Callable[[], None], Callable[[], None]], None]) -> None:
        self._spans = DeviceSpans()
        self._streams: dict[Hashable, torch.cuda.Stream] = defaultdict(
            partial(torch.cuda.Stream, priority=-1)
        )
        self._cycles_per_s = _spin_rate()
        self._after_backward = after_backward
        self._wait_event = Event.wait
        # FSDP communicates on streams of its own, and the compute stream then waits for their events.
        self.undo = replace(Event, "wait", self._watch_waits)

    def take_spans(self) -> DeviceSpans:
        spans, self._spans = self._spans, DeviceSpans()
        return spans

    def issue(
        self, request: Request, lane: Hashable, transfer: Transfer, move: Callable[[], None]
    ) -> EmulatedWork:
        stream = self._streams[lane]
        self._wait_event(_mark(torch.cuda.current_stream()), stream)
        begin = _mark(stream)
        # A link's stream takes one transfer at a time, which is how groups come to share the link.
        direction = "in" if request.kind == "recv" else "out"
        links = [
            self._spin(self._streams[link, direction], busy_s, begin)
            for link, busy_s in (("intra", transfer.intra_s), ("inter", transfer.inter_s))
            if busy_s > _SHARED_FROM_S
        ]
        self._spin(stream, transfer.seconds, begin)
        for event in links:
            self._wait_event(event, stream)
        due = _mark(stream)
        data = self._streams[lane, "data"]
        self._wait_event(begin, data)
        with torch.cuda.stream(data):
            move()
        self._wait_event(_mark(data), stream)
        for tensor in request.tensors():
            if not tensor.is_sparse:
                tensor.record_stream(data)
        end = _mark(stream)
        self._spans.transfers.append((begin, due))
        self._spans.overruns.append((due, end))
        return EmulatedWork(request, end.wait, end.query, partial(self._future, request, stream))

    def _future(self, request: Request, stream: torch.cuda.Stream) -> "torch.futures.Future[Any]":
        future = torch.futures.Future[Any](devices=[stream.device])
        with torch.cuda.stream(stream):
            future.set_result(request.results())
        marks: list[Event] = []

        def mark() -> None:
            marks.append(_mark(torch.cuda.current_stream()))
            if len(marks) == 2:
                self._spans.stalls.append((marks[0], marks[1]))

        self._after_backward(mark, mark)
        return future

    def _spin(self, stream: torch.cuda.Stream, seconds: float, after: Event) -> Event:
        self._wait_event(after, stream)
        with torch.cuda.stream(stream):
            torch_private.spin_gpu(int(seconds * self._cycles_per_s))
        return _mark(stream)

    def _watch_waits(self, wait: Callable[..., None]) -> Callable[..., None]:
        def watched(event: Event, stream: torch.cuda.Stream | None = None) -> None:
            stream = stream or torch.cuda.current_stream()
            with self._stall(stream):
                wait(event, stream)

        return watched

    @contextmanager
    def _stall(self, stream: torch.cuda.Stream) -> Iterator[None]:
        computing = stream == torch.cuda.default_stream() and not torch.cuda.is_current_stream_capturing()
        begin = _mark(stream) if computing else None
        yield
        if begin:
            self._spans.stalls.append((begin, _mark(stream)))


def mark_now() -> Event:
    return _mark(torch.cuda.current_stream())


def _mark(stream: torch.cuda.Stream) -> Event:
    event = Event(enable_timing=True)
    event.record(stream)
    return event


def _spin_rate() -> float:
    """Cycles a second. The first spins bring the clock up from idle."""
    for _ in range(5):
        begin = mark_now()
        torch_private.spin_gpu(_PROBE_CYCLES)
        end = mark_now()
        end.synchronize()
    rate: float = _PROBE_CYCLES / begin.elapsed_time(end) * 1e3
    return rate
