"""Saying when other programs used the machine while a command took its timings."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

import psutil

from torchtwin.errors import Notice
from torchtwin.results import Result

P = ParamSpec("P")
R = TypeVar("R", bound=Result)

_BUSY_SHARE = 0.2
_SHORTEST_S = 1.0
"""The system counts time in hundredths of a second."""


def says_if_busy(function: Callable[P, R]) -> Callable[P, R]:
    @wraps(function)
    def watched(*args: P.args, **kwargs: P.kwargs) -> R:
        with watching_load() as notices:
            result = function(*args, **kwargs)
        result.warnings = [*result.warnings, *notices]
        return result

    return watched


@contextmanager
def watching_load() -> Iterator[list[Notice]]:
    """The list is filled at the end. Processes that are started inside must end inside, to count as our own."""
    cores, notices = _cores(), list[Notice]()
    started, before = time.monotonic(), _others_s(cores)
    yield notices
    seconds = time.monotonic() - started
    share = (_others_s(cores) - before) / seconds / len(cores)
    # Under a launcher, the other ranks are not strangers.
    is_expected = os.environ.get("LOCAL_WORLD_SIZE", "1") != "1" or "TORCHTWIN_SHARED_MACHINE" in os.environ
    if share > _BUSY_SHARE and seconds > _SHORTEST_S and not is_expected:
        text = f"Other programs took {min(share, 1):.0%} of this machine's cores meanwhile"
        notices.append(Notice("busy-machine", f"{text}, so the times may be too long."))


def _cores() -> list[int]:
    everyone = range(len(psutil.cpu_times(percpu=True)))
    return [core for core in everyone if core in os.sched_getaffinity(0)] or list(everyone)


def _others_s(cores: list[int]) -> float:
    """CPU time so far that was not ours. That which a hypervisor gave to other guests counts."""
    times, own = psutil.cpu_times(percpu=True), os.times()
    used = sum(times[core].user + times[core].nice + times[core].system + times[core].steal for core in cores)
    return float(used - own.user - own.system - own.children_user - own.children_system)
