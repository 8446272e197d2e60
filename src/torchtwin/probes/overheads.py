"""What the profiler, an operator call and freeing memory cost on this machine, to take out of a profile."""

import mmap
import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import torch

from torchtwin.probes.profiler import Profiler

USUAL_EVENT_COST = 2.0
"""What a profiler event costs among real work, against its cost in a tight loop."""
EVENT_COST_RANGE = (0.75, 4.0)

_CALLS = 200


class Overheads(NamedTuple):
    event_us: float
    """For each event that the profiler writes, in a tight loop. Among real work it costs more."""
    call_us: float
    release_us_per_byte: float


def measure_overheads(*, can_profile: bool) -> Overheads:
    return Overheads(event_us() if can_profile else 0.0, _call_us(), _release_us_per_byte())


def event_us() -> float:
    plain_us = _call_us()
    profiler = Profiler(cuda=False)
    profiled_us = _call_us()
    profiler.stop()
    return max(profiled_us - plain_us, 0.0)


def _call_us() -> float:
    tensor = torch.empty(1, 1, device="cpu")
    alias = torch.ops.aten.alias.default._op
    return _each_us(lambda: alias(tensor))


def _each_us(action: Callable[[], object]) -> float:
    times = []
    for _ in range(9):
        started = time.perf_counter()
        for _ in range(_CALLS):
            action()
        times.append((time.perf_counter() - started) * 1e6 / _CALLS)
    return median(times)


def _release_us_per_byte(nbytes: int = 8 << 20) -> float:
    times = []
    for _ in range(3):
        block = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        block[:: mmap.PAGESIZE] = bytes(nbytes // mmap.PAGESIZE)
        started = time.perf_counter()
        block.close()
        times.append((time.perf_counter() - started) * 1e6 / nbytes)
    return median(times)
