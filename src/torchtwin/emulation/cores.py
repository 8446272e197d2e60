"""Holding a rank to its share of the CPUs, so that its compute and its transport compete as they would."""

import math
import os
from contextlib import suppress

import psutil
import torch

from torchtwin.patches import Undo


def confine(cores: float, place: int | None) -> Undo:
    """`place` tells real ranks apart where there are several, so that each gets other CPUs."""
    count = max(math.ceil(cores), torch.get_num_threads())
    if not hasattr(os, "sched_setaffinity") or count >= len(allowed := sorted(os.sched_getaffinity(0))):
        return lambda: None
    first = allowed.index(psutil.Process().cpu_num()) if place is None else place * count
    _set_for_all_threads([allowed[(first + offset) % len(allowed)] for offset in range(count)])
    return lambda: _set_for_all_threads(allowed)


def _set_for_all_threads(cpus: list[int]) -> None:
    for thread in psutil.Process().threads():
        with suppress(OSError):  # it has ended since
            os.sched_setaffinity(thread.id, cpus)
