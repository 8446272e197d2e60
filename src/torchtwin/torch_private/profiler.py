"""PyTorch's profiler, reduced to the events that we use. Its private API stays in this module."""

import os
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch._C._autograd import DeviceType
from torch._C._profiler import _ExperimentalConfig

from torchtwin.patches import Undo, replace

_RUNTIME_CALL = re.compile(r"(cuda|cu|hip)[A-Z]\w*")
_BLOCKING_CALL = re.compile(r"Synchronize|Memcpy")
"""A copy into pageable memory returns only when it is done, even if it is named Async."""
_LABEL_SCOPE = 7


@dataclass(eq=False, slots=True)
class HostEvent:
    name: str
    overload: str
    start_us: float
    end_us: float
    thread: int
    is_label: bool
    sequence_number: int = -1
    """Shared by a forward operator and its autograd node."""
    children: list["HostEvent"] = field(default_factory=list)
    kernels: list["DeviceEvent"] = field(default_factory=list)

    def all_kernels(self) -> list["DeviceEvent"]:
        return [*self.kernels, *(kernel for child in self.children for kernel in child.all_kernels())]

    def descendants(self) -> int:
        return sum(1 + child.descendants() for child in self.children)


class DeviceEvent(NamedTuple):
    name: str
    stream: int
    start_us: float
    duration_us: float


class Allocation(NamedTuple):
    time_us: float
    nbytes: int
    """Negative for a release."""
    device: str


@dataclass
class Events:
    """Times are on the clock of `now_us`."""

    host: list[HostEvent] = field(default_factory=list)
    """All of them, by start. Each also lists those directly inside it."""
    roots: list[HostEvent] = field(default_factory=list)
    device: list[DeviceEvent] = field(default_factory=list)
    device_waits: list[tuple[float, float]] = field(default_factory=list)
    """When a profiled thread was blocked on the device."""
    allocations: list[Allocation] = field(default_factory=list)
    main_thread: int | None = None
    """The one that started the profiler. None if it ran no operator."""

    def since(self, start_us: float) -> "Events":
        return Events(
            [event for event in self.host if event.start_us >= start_us],
            [event for event in self.roots if event.start_us >= start_us],
            [event for event in self.device if event.start_us >= start_us],
            [wait for wait in self.device_waits if wait[0] >= start_us],
            [allocation for allocation in self.allocations if allocation.time_us >= start_us],
            self.main_thread,
        )


_EPOCH_NS = time.time_ns()


def now_us() -> float:
    # Counted from import, because a float cannot hold microseconds since 1970 finely enough.
    return (time.time_ns() - _EPOCH_NS) / 1000


def is_running() -> bool:
    return bool(torch._C._autograd._profiler_enabled())


def watch_other_profilers(starting: Callable[[], None]) -> Undo:
    """`starting` is called before the script's own profiler starts, since only one can run at a time."""

    def wrap(prepare: Callable[..., None]) -> Callable[..., None]:
        def watched(profile: Any) -> None:
            if not isinstance(profile, _OurProfile):
                starting()
            prepare(profile)

        return watched

    return replace(torch.autograd.profiler.profile, "_prepare_trace", wrap)


class _OurProfile(torch.autograd.profiler.profile):
    pass


class Profiler:
    """Starts when it is made."""

    def __init__(self, *, cuda: bool, memory: bool = False) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints a line at every start and stop
        self._profile = _OurProfile(
            use_kineto=True,
            use_device="cuda" if cuda else None,
            profile_memory=memory,
            experimental_config=_ExperimentalConfig(capture_overload_names=True),
        )
        self._system_thread = threading.get_native_id()
        self._profile.__enter__()

    def stop(self) -> "Profiler":
        self._profile.__exit__(None, None, None)
        return self

    def events(self) -> Events:
        events = Events()
        by_correlation: dict[int, HostEvent] = {}
        launched: list[tuple[int, DeviceEvent]] = []
        # PyTorch numbers threads for itself. CUDA's calls carry only the system's ids.
        threads: dict[int, int] = {}
        waits: list[tuple[int, tuple[float, float]]] = []
        # Let go of at once: PyTorch's copy is scattered through the heap, and keeps large blocks from reuse.
        results: Any = self._profile.kineto_results
        self._profile.kineto_results = None
        for raw in results.events():
            name, start = raw.name(), (raw.start_ns() - _EPOCH_NS) / 1000
            duration = raw.duration_ns() / 1000
            if name == "[memory]":
                events.allocations.append(Allocation(start, raw.nbytes(), raw.device_type().name.lower()))
            elif raw.device_type() != DeviceType.CPU:
                if not raw.is_user_annotation() and not name.endswith((" Sync", " Wait Event")):
                    events.device.append(DeviceEvent(name, raw.device_resource_id(), start, duration))
                    launched.append((raw.linked_correlation_id(), events.device[-1]))
            elif _RUNTIME_CALL.fullmatch(name) and not raw.is_user_annotation():
                if _BLOCKING_CALL.search(name):
                    waits.append((raw.device_resource_id(), (start, start + duration)))
            else:
                is_label = raw.scope() == _LABEL_SCOPE
                thread = raw.start_thread_id()
                event = HostEvent(
                    name, raw.overload_name(), start, start + duration, thread, is_label, raw.sequence_nr()
                )
                events.host.append(event)
                if "::" in name:
                    threads[raw.device_resource_id()] = thread
                by_correlation.setdefault(raw.correlation_id(), event)
        for correlation, kernel in launched:
            if correlation and correlation in by_correlation:
                by_correlation[correlation].kernels.append(kernel)
        events.device_waits = [wait for system_thread, wait in waits if system_thread in threads]
        events.main_thread = threads.get(self._system_thread)
        events.host.sort(key=lambda event: (event.start_us, -event.end_us))
        events.allocations.sort()
        events.roots = _nest(events.host)
        return events


def _nest(events: list[HostEvent]) -> list[HostEvent]:
    """Labels stay out of the tree: they begin and end inside the operators that open and close them."""
    roots: list[HostEvent] = []
    open_events: dict[int, list[HostEvent]] = {}
    for event in events:
        if event.is_label:
            continue
        stack = open_events.setdefault(event.thread, [])
        while stack and stack[-1].end_us <= event.start_us:
            stack.pop()
        (stack[-1].children if stack else roots).append(event)
        stack.append(event)
    return roots
