"""One step under PyTorch's profiler: how much is operators, and whose the backward pass is."""

import os
from collections import defaultdict
from typing import Any, NamedTuple

import torch

_PROFILING_NS = 700
"""What the profiler adds to an operator for each event inside it."""


class OperatorTimes(NamedTuple):
    operators_ms: float | None = None
    copies_ms: float = 0.0
    backward_shares: dict[int, float] = {}  # noqa: RUF012
    """By autograd's sequence number, which `probes.profiler` does not keep."""


def start_profiler(*, cuda: bool) -> Any:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    return torch.autograd.profiler.profile(use_kineto=True, use_device="cuda" if cuda else None).__enter__()


def finish(profiler: Any, since_ns: int) -> OperatorTimes:
    profiler.__exit__(None, None, None)
    events = sorted(
        profiler.kineto_results.events(), key=lambda event: (event.start_ns(), -event.duration_ns())
    )
    host_ns, kernel_ns, copy_ns = 0, 0, 0
    backward: dict[int, float] = defaultdict(float)
    ends: dict[int, int] = defaultdict(int)
    for event in (event for event in events if not event.is_user_annotation()):
        name, start, duration, thread = (
            event.name(),
            event.start_ns(),
            event.duration_ns(),
            event.start_thread_id(),
        )
        if event.device_type().name != "CPU":
            crosses = "HtoD" in name or "DtoH" in name
            copy_ns, kernel_ns = (
                copy_ns + duration * crosses,
                kernel_ns + duration * (not crosses and "Sync" not in name),
            )
        elif name.startswith(("aten::", "autograd::")):
            is_outermost = start >= ends[thread]
            ends[thread] = max(ends[thread], start + duration)
            host_ns += (duration if is_outermost else -_PROFILING_NS) * (start >= since_ns)
            if name.startswith("autograd::engine::evaluate_function"):
                backward[event.sequence_nr()] += duration
    total = sum(backward.values())
    shares = {number: ns / total for number, ns in backward.items() if number >= 0}
    return OperatorTimes(max(kernel_ns or host_ns, 0) / 1e6, copy_ns / 1e6, shares)
