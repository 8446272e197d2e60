"""One step under PyTorch's profiler: how much is operators, and whose the backward pass is."""

from collections import defaultdict
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from torchtwin.torch_private.profiler import Events

_PROFILING_US = 0.7
"""What the profiler adds to an operator for each event inside it."""


class OperatorTimes(NamedTuple):
    kernels_ms: float = 0.0
    copies_ms: float = 0.0
    operators_share: float = 0.0
    """Of the profiled step, which on a busy machine may be much longer or shorter than the others."""
    backward_shares: Mapping[int, float] = MappingProxyType({})
    """By autograd's sequence number."""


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
    return OperatorTimes(kernels_us / 1000, copies_us / 1000, max(share, 0), shares)
