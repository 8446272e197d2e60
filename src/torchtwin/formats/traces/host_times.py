"""When the host ran each op, and how much of the time between ops was the script's own."""

import numpy as np

from torchtwin.formats.traces.events import Trace
from torchtwin.formats.traces.outline import Found, Outline
from torchtwin.formats.traces.waits import transfers_within
from torchtwin.twin.columns import Floats
from torchtwin.twin.timings import HostTimes

_IDLE_OPERATORS = ("aten::as_strided", "aten::empty", "aten::view")
_SAMPLED_NODES = 20_000


class HostClock:
    def __init__(self, trace: Trace, outline: Outline) -> None:
        self._transfers = outline.transfers
        self._observed = trace.observed
        self._between = np.array(outline.between)
        self._python_calls = np.sort(np.array(trace.python_calls))
        idle = [
            node.end - node.start
            for node in trace.nodes[:_SAMPLED_NODES]
            if node.signature.name in _IDLE_OPERATORS
        ]
        self.event_us = float(np.percentile(idle, 25)) if idle else 0.0

    def times(self, ops: list[Found], start: float, end: float) -> HostTimes:
        starts = np.array([found.start for found in ops] + [end])
        ends = np.array([start] + [found.end for found in ops])
        durations = ends[1:] - starts[:-1]
        free_from = np.minimum(np.maximum.accumulate(ends), starts)
        # A gap in which a transfer ended was spent waiting for it.
        for transfer in transfers_within(self._transfers, start, end):
            at = min(int(np.searchsorted(starts, transfer.end)), len(ops))
            if free_from[at] < transfer.end:
                free_from[at] = min(transfer.end, starts[at])
        gaps = self._own_work(free_from, starts)
        return HostTimes(starts[:-1] - start, durations, gaps[:-1], float(gaps[-1]))

    def _own_work(self, since: Floats, until: Floats) -> Floats:
        events = 1 + _count_between(self._between, since, until)
        overhead = events * self.event_us + 0.5 * _count_between(self._python_calls, since, until)
        return np.maximum(until - since - overhead, 0.0)


def _count_between(times: Floats, since: Floats, until: Floats) -> Floats:
    return (np.searchsorted(times, until) - np.searchsorted(times, since)).astype(np.float64)
