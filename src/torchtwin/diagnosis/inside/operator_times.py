"""One step under PyTorch's profiler: how much is operators, and whose the backward pass is."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from torchtwin.torch_private.profiler import Events, HostEvent
from torchtwin.twin import Floats
from torchtwin.twin.spans import union

_TABLE_BACKWARD = re.compile(r"autograd::engine::evaluate_function: Embedding(Bag)?Backward")
_PROFILING_US = 0.7
"""What the profiler adds to an operator for each event inside it."""


class OperatorTimes(NamedTuple):
    kernels_ms: float = 0.0
    copies_ms: float = 0.0
    operators_share: float = 0.0
    """Of the profiled step, which on a busy machine may be much longer or shorter than the others."""
    backward_shares: Mapping[int, float] = MappingProxyType({})
    """By autograd's sequence number."""
    optimizer_share: float = 0.0
    tables_share: float = 0.0


def operator_times(events: Events, model_started_us: float, step_ms: float) -> OperatorTimes:
    copies_us = kernels_us = busy_until = 0.0
    for each in sorted(events.device, key=lambda each: each.start_us):
        if "HtoD" in each.name or "DtoH" in each.name:
            copies_us += each.duration_us
        else:  # Kernels on several streams may overlap.
            start, busy_until = (
                max(each.start_us, busy_until),
                max(each.start_us + each.duration_us, busy_until),
            )
            kernels_us += busy_until - start
    host_us = sum(
        event.end_us - event.start_us - _PROFILING_US * event.descendants()
        for event in events.since(model_started_us).roots
    )
    backward: dict[int, float] = defaultdict(float)
    for event in events.host:
        if event.name.startswith("autograd::engine::evaluate_function"):
            backward[event.sequence_number] += event.end_us - event.start_us
    total = sum(backward.values())
    shares = {number: us / total for number, us in backward.items() if number >= 0}
    share = host_us / max(step_ms * 1000 - _PROFILING_US * len(events.host), host_us, 1)
    updates = [each for each in events.host if each.is_label and each.name.startswith("Optimizer.step")]
    updating = [each for each in events.roots if any(u.start_us <= each.start_us < u.end_us for u in updates)]
    tables = [each for each in events.roots if _TABLE_BACKWARD.match(each.name)]
    whole_us = max(step_ms * 1000, kernels_us, 1)
    return OperatorTimes(
        kernels_us / 1000,
        copies_us / 1000,
        max(share, 0),
        shares,
        *(_time_us(each, on_gpu=bool(events.device)) / whole_us for each in (updating, tables)),
    )


def time_in_operators(events: Events, moments_us: Sequence[float]) -> Floats:
    """Between each of the moments and the next."""
    starts, stops = union(
        *np.array([(each.start_us, each.end_us) for each in events.roots] or [(0, 0)], float).T
    )
    edges = np.column_stack((starts, stops)).ravel()
    busy = np.cumsum(np.diff(edges, prepend=edges[0]) * (np.arange(len(edges)) % 2))
    return np.diff(np.interp(moments_us, edges, busy))


def _time_us(events: list[HostEvent], *, on_gpu: bool) -> float:
    if on_gpu:
        return sum(kernel.duration_us for each in events for kernel in each.all_kernels())
    return sum(each.end_us - each.start_us for each in events)
