"""What the profiler and freeing memory cost on this machine, to take out of a profile."""

import mmap
import time
from statistics import median
from typing import NamedTuple

import torch

from torchtwin.replayer.runtime import host
from torchtwin.torch_private.operators import bare_call
from torchtwin.torch_private.profiler import Profiler

USUAL_EVENT_COST = 1.8
"""What a profiler event costs among real work, against its cost in a tight loop."""
EVENT_COST_RANGE = (0.75, 4.0)

_CALLS = 100


class Overheads(NamedTuple):
    event_us: float
    """For each event that the profiler writes, in a tight loop. Among real work it costs more."""
    release_us_per_byte: float


def measure_overheads(unit_us: float, *, can_profile: bool) -> Overheads:
    """At the moment when a unit of host work takes `unit_us`."""
    event = event_units() if can_profile else 0.0
    return Overheads(event * unit_us, _release_us_per_byte())


def event_units() -> float:
    plain = _call_units()
    profiler = Profiler(cuda=False)
    profiled = _call_units()
    profiler.stop()
    return max(profiled - plain, 0.0)


def _call_units() -> float:
    """In units of host work, timed in turns with it, so that the machine's changing speed cancels."""
    tensor = torch.empty(1, 1, device="cpu")
    alias = bare_call(torch.ops.aten.alias.default)
    ratios = []
    for _ in range(21):
        started = time.perf_counter()
        for _ in range(_CALLS):
            alias(tensor)
        ratios.append((time.perf_counter() - started) * 1e6 / _CALLS / host.unit_us())
    return median(ratios)


def _release_us_per_byte(nbytes: int = 8 << 20) -> float:
    times = []
    for _ in range(3):
        block = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        block[:: mmap.PAGESIZE] = bytes(nbytes // mmap.PAGESIZE)
        started = time.perf_counter()
        block.close()
        times.append((time.perf_counter() - started) * 1e6 / nbytes)
    return median(times)
