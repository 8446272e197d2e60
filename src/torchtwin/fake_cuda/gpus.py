"""The state of the fake GPUs of one machine, and their streams and events."""

import itertools
import time
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch

from torchtwin.fake_cuda.notices import Notices
from torchtwin.fake_cuda.placement import HOST, Device, Memory, actual_device
from torchtwin.fake_cuda.properties import Questions
from torchtwin.fake_cuda.transfers import Transfer
from torchtwin.hardware.gpus.identity import Identity

_CUDA = 1  # c10::DeviceType::CUDA


class Gpus:
    installed: ClassVar["Gpus | None"] = None

    def __init__(
        self, count: int, on_transfer: Callable[[Transfer], None] | None, gpu: Identity | None = None
    ) -> None:
        self.count, self.on_transfer = count, on_transfer
        self.identity = gpu or Identity()
        self.questions = Questions(self.identity)
        self.memory, self.notices = Memory(), Notices()
        self.current, self.was_chosen = 0, False
        self.streams: dict[int, Stream] = {}
        self.capture_graph: Callable[[], Any] | None = None
        """Begins to record a CUDA graph, and gives what `graphs.Captured` describes."""
        self.is_capturing = False
        self.stream_numbers = itertools.count(1)

    def index_named(self, device: Any) -> int | None:
        """Which GPU a `device` argument means. None for the host and the meta device."""
        if type(device) is int:
            return device
        named = Device(device)
        if named.type == "cuda":
            return self.current if named.index is None else named.index
        return named.index if named.type == "cpu" and not isinstance(device, str) else None

    def actual(self, device: Any) -> Any:
        """A `device` argument as PyTorch's C++ code must get it. Any other argument is left as it is."""
        if type(device) not in (int, str, Device):
            return device
        index = self.index_named(device)
        if index is None:
            return HOST if Device(device).type == "cpu" else device
        return actual_device(index)

    def index_or_current(self, device: Any = None) -> int:
        index = None if device is None else self.index_named(getattr(device, "idx", device))
        return self.current if index is None or index < 0 else index

    def exchange_device(self, device: Any) -> int:
        before, self.current = self.current, self.index_or_current(device)
        return before

    def default_stream(self, device: Any = None) -> "Stream":
        return Stream(stream_id=0, device_index=self.index_or_current(device))

    def current_stream(self, device: Any = None) -> "Stream":
        index = self.index_or_current(device)
        if index not in self.streams:
            self.streams[index] = self.default_stream(index)
        return self.streams[index]

    def set_stream(self, stream: "Stream | None") -> None:
        if stream is not None:
            self.streams[stream.device_index] = stream

    def wait(self, function: str) -> None:
        if self.on_transfer:
            self.on_transfer(Transfer("sync", operator=function))


def installed_gpus() -> Gpus:
    return Gpus.installed or Gpus(1, None)


class Stream(torch.Stream):
    """All work is done by the time that it has been issued, so there is never anything to wait for."""

    priority = 0
    _outer: list["Stream"]

    def __new__(cls, device: Any = None, priority: int = 0, **named: Any) -> Self:
        number = named["stream_id"] if "stream_id" in named else next(installed_gpus().stream_numbers)
        index = installed_gpus().index_or_current(named.get("device_index", device))
        stream = super().__new__(cls, stream_id=number, device_index=index, device_type=_CUDA)
        stream.priority, stream._outer = priority, []
        return stream

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> Self:
        self._outer.append(installed_gpus().current_stream(self.device_index))
        installed_gpus().set_stream(self)
        return self

    def __exit__(self, *_: object) -> None:
        installed_gpus().set_stream(self._outer.pop())

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        self.wait_event(stream.record_event())

    def synchronize(self) -> None:
        installed_gpus().wait("torch.cuda.Stream.synchronize")

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return installed_gpus().is_capturing

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3


class Event:
    """Its times are the host's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.device = Device("cuda", installed_gpus().current)
        self._recorded_s = 0.0

    def record(self, stream: Any = None) -> None:
        self._recorded_s = time.perf_counter()

    def wait(self, stream: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        installed_gpus().wait("torch.cuda.Event.synchronize")

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        return (end_event._recorded_s - self._recorded_s) * 1000
