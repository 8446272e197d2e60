"""Timing steps on any device."""

import time
from typing import Any

import torch


class StepClock:
    """Marks moments, and says later how far apart they were.

    On a GPU a mark is an event, which does not make the host wait: steps overlap as they do in a real job.
    """

    def __init__(self, cuda: bool, gpu: int | str | None = None) -> None:
        """With no `gpu`, it is the current one."""
        self._cuda, self._gpu = cuda, gpu

    def mark(self, ago_s: float = 0.0) -> Any:
        """An event cannot be placed in the past."""
        if not self._cuda:
            return time.perf_counter() - ago_s
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._gpu))
        return event

    def elapsed_ms(self, start: Any, stop: Any) -> float:
        if not self._cuda:
            return float(stop - start) * 1000
        stop.synchronize()
        return float(start.elapsed_time(stop))
