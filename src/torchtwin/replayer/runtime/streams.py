"""CUDA streams and events. On any other device these do nothing."""

from typing import Any

import torch


class Streams:
    def __init__(self, device: torch.device) -> None:
        self._device = device if device.type == "cuda" else None
        self._streams: dict[int, Any] = {0: torch.cuda.current_stream(device)} if self._device else {}

    def use(self, number: int) -> None:
        if self._device:
            torch.cuda.set_stream(self._stream(number))

    def wait_for(self, number: int) -> None:
        if self._device:
            torch.cuda.current_stream().wait_stream(self._stream(number))

    def protect(self, tensor: torch.Tensor) -> None:
        """Keep the allocator from reusing memory that this stream reads but another one allocated."""
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream())

    def record_event(self) -> Any:
        return torch.cuda.current_stream().record_event() if self._device else None

    def stream_wait_event(self, event: Any) -> None:
        if event is not None:
            torch.cuda.current_stream().wait_event(event)

    def synchronize_event(self, event: Any) -> None:
        if event is not None:
            event.synchronize()

    def synchronize_stream(self) -> None:
        if self._device:
            torch.cuda.current_stream().synchronize()

    def synchronize_device(self) -> None:
        if self._device:
            torch.cuda.synchronize()

    def _stream(self, number: int) -> Any:
        if number not in self._streams:
            self._streams[number] = torch.cuda.Stream(self._device)
        return self._streams[number]
