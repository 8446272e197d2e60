"""When the host ran each op, and how much of the time between ops was the script's own."""

from typing import NamedTuple

import numpy as np

from torchtwin.formats.traces.events import Trace, begun_within
from torchtwin.formats.traces.outline import Outline, TracedOp
from torchtwin.twin import NONE, Floats, HostTimes, Mask, Phase


class _Overhead(NamedTuple):
    """Recording costs time at each event, and leaves the caches cold for the script's own code."""

    own_share: float
    """Of a short gap, what is left when nothing records."""
    backward_share: float
    """The same in a backward pass, whose gaps hold the events of autograd's nodes."""
    most_per_event_us: float
    """A gap that is longer than this accounts for is the script's own work."""
    pause_us: float
    """Within a phase and after the last op, this much more is put down to the observer writing its file."""


# From six host-bound CPU steps, against the same steps unprofiled. A short gap is mostly the recording's.
_PROFILER = _Overhead(0.35, 0.35, 25.0, 0.0)
_OBSERVER = _Overhead(0.24, 0.17, 100.0, 6000.0)
_PYTHON_CALL_US = 1.0
# aten::as_strided does nothing but get recorded: under 1 µs with the profiler, over 10 with the observer.
_IDLE_OPERATOR, _OBSERVED_IDLE_US = "aten::as_strided", 5.0
_OBSERVED_IDLE_UNITS, _SLOWEST_UNIT_US = 35, 1.5
_SAMPLED_NODES = 10_000


def was_observed(trace: Trace) -> bool:
    """Whether the execution trace observer ran too. A profiler trace alone shows it only by its slowness."""
    return trace.observed or (trace.origin == "profiler_trace" and _idle_us(trace) > _OBSERVED_IDLE_US)


def host_unit_us(trace: Trace) -> float | None:
    """How fast the host was. The observer does about the same work for every idle operator."""
    idle_us = _idle_us(trace) if trace.observed else 0.0
    return min(idle_us / _OBSERVED_IDLE_UNITS, _SLOWEST_UNIT_US) if idle_us > _OBSERVED_IDLE_US else None


def _idle_us(trace: Trace) -> float:
    sample = trace.nodes[:_SAMPLED_NODES]
    idle = [node.end - node.start for node in sample if node.signature.name == _IDLE_OPERATOR]
    return sorted(idle)[len(idle) // 2] if len(idle) > 2 else 0.0


class HostClock:
    def __init__(self, trace: Trace, outline: Outline) -> None:
        self._transfers = outline.transfers
        self._phases = [int(place.phase) for place in outline.places]
        self._overhead = _OBSERVER if trace.observed else _PROFILER
        self._between = np.array(outline.between)
        self._python_calls = np.sort(np.array(trace.python_calls))

    def times(self, ops: list[TracedOp], start: float, end: float) -> HostTimes:
        starts = np.array([found.start for found in ops] + [end])
        ends = np.array([start] + [found.end for found in ops])
        free_from = np.minimum(np.maximum.accumulate(ends), starts)
        # A gap in which a transfer ended was spent waiting for it.
        for transfer in begun_within(self._transfers, start, end):
            at = min(int(np.searchsorted(starts, transfer.end)), len(ops))
            if free_from[at] < transfer.end:
                free_from[at] = min(transfer.end, starts[at])
        phases = np.array([NONE, *(self._phases[found.place] for found in ops), NONE])
        may_pause = phases[1:] == phases[:-1]
        may_pause[-1] = True
        gaps = self._own_work(free_from, starts, may_pause, phases[1:] == Phase.BACKWARD)
        return HostTimes(starts[:-1] - start, ends[1:] - starts[:-1], gaps[:-1], float(gaps[-1]))

    def _own_work(self, since: Floats, until: Floats, may_pause: Mask, in_backward: Mask) -> Floats:
        most = (1 + _count_between(self._between, since, until)) * self._overhead.most_per_event_us
        most += _count_between(self._python_calls, since, until) * _PYTHON_CALL_US
        share = np.where(in_backward, self._overhead.backward_share, self._overhead.own_share)
        short = np.minimum(until - since, most) * share
        return np.asarray(short + np.maximum(until - since - most - may_pause * self._overhead.pause_us, 0))


def _count_between(times: Floats, since: Floats, until: Floats) -> Floats:
    return (np.searchsorted(times, until) - np.searchsorted(times, since)).astype(np.float64)
