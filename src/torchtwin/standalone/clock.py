"""Timing steps on any device."""

import time
from typing import Any

import torch


class StepClock:
    """Marks moments, and says later how far apart they were.

    On a GPU a mark is an event, which does not make the host wait: steps overlap as they do in a real job.
    """

    def __init__(self, cuda: bool) -> None:
        self._cuda = cuda

    def mark(self) -> Any:
        if not self._cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def elapsed_ms(self, start: Any, stop: Any) -> float:
        if not self._cuda:
            return float(stop - start) * 1000
        stop.synchronize()
        return float(start.elapsed_time(stop))
