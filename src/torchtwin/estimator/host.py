"""The host's time for each op: Python, the launch, and any work of its own."""

import numpy as np

from torchtwin.estimator.priced_step import unfused_attention
from torchtwin.estimator.simulator import Action
from torchtwin.ops import FUSED, Call, Family, moved_bytes, operator_of
from torchtwin.ops.math_attention import math_calls
from torchtwin.twin import NONE, Floats, Ints, Mask, Phase, Program, Step

# As shares of the host's time for an operator: where only the launch is added to the script's recorded
# time, and where autograd calls it with no Python.
LAUNCH_SHARE = 0.35
_BACKWARD_SHARE = 0.6
_LISTED_SHARE = 0.05  # For each tensor of a foreach operator, which is gathered in Python and checked.
_HOST_BYTES_PER_US = 8000.0
_COLD_CACHES_US = 200.0
_FULL_QUEUE = 512
"""With this many launches outstanding, a host that stops is waiting for the device."""
_LONGEST_UNBLOCKED_US = 200.0
_SYNCHRONIZE_US = 3.0


def launch_counts(program: Program, on_gpu: Mask) -> Floats:
    """How many operators' worth of the host's time each op takes."""
    shares = np.where(program.table.column("phase") == Phase.BACKWARD, _BACKWARD_SHARE, 1)
    return np.asarray(program.of_each_op(_launches) * on_gpu * shares, np.float64)


def _launches(call: Call) -> float:
    if not (calls := call.runs_as):
        return 0
    entry = operator_of(calls[0])
    if entry.family in (Family.FOREACH, Family.FUSED_OPTIMIZER):
        return 1 + _LISTED_SHARE * len(calls[0].input_tensors)
    if shape := unfused_attention(call):
        return len(math_calls(shape))
    return call.integer("kernels", default=1) if call.name == FUSED else len(calls)


def host_work_us(step: Step, on_host: Mask) -> Floats:
    """The time of the ops that compute on the host."""
    times, calls = np.zeros(len(on_host)), step.program.calls
    numbers, which = np.unique(step.program.table.column("call")[on_host], return_inverse=True)
    times[on_host] = (
        np.array([moved_bytes(calls[each].runs_as[0]) for each in numbers])[which] / _HOST_BYTES_PER_US + 1
    )
    return (
        times
        if step.host is None
        else np.where(on_host & ~np.isnan(step.host.duration_us), step.host.duration_us, times)
    )


def with_recorded_gaps(
    step: Step, launches: Floats, work_us: Floats, waits: Mask, per_op_us: float, on_cpu: bool
) -> Floats:
    """The script's own time between ops as it was recorded, and the target's for the launches."""
    if (host := step.host) is None or not len(launches):
        return launches * per_op_us + work_us
    launch, gaps = launches * per_op_us * LAUNCH_SHARE, np.nan_to_num(host.gap_us)
    if on_cpu:
        # An op that computes on the CPU empties its caches, and Python crawls after it. A GPU's would not.
        moved_us = np.append(0, np.nan_to_num(host.duration_us * (work_us == 0))[:-1])
        warm = np.minimum(gaps, per_op_us * (1 - LAUNCH_SHARE))
        gaps = np.maximum(gaps - np.minimum(moved_us, _COLD_CACHES_US), warm)
    elif len(step.kernels):
        # A launch that took longer was being profiled, or was waiting for the device.
        launch = np.where(
            ~waits & ~np.isnan(host.duration_us), np.minimum(host.duration_us, per_op_us), launch
        )
    times = gaps * step.program.of_each_op(lambda call: bool(call.runs_as)) + np.maximum(launch, work_us)
    times[-1] += host.tail_us
    return np.asarray(np.maximum(times, 0))


def host_pace_us(step: Step, action: Ints) -> Floats | None:
    """The host's time before each launch as it was recorded, less its waits for the device.

    Its stalls are kept, as they are what the other ranks waited for. None if no device was traced.
    """
    host, kernels = step.host, step.kernels
    if host is None or not len(kernels) or not len(action) or np.isnan(host.start_us).any():
        return None
    duration = np.nan_to_num(host.duration_us)
    ends = np.maximum.accumulate(np.maximum(host.start_us + duration, 0))
    pace = np.diff(ends, prepend=0.0)
    waits = action >= Action.HOST_WAITS_FOR_EVENT
    pace[waits] = np.maximum(pace - duration, 0)[waits] + np.minimum(duration, _SYNCHRONIZE_US)[waits]
    owned = kernels.op != NONE
    launched = np.cumsum(np.bincount(kernels.op[owned], minlength=len(pace)))
    finished = np.searchsorted(np.sort((kernels.start_us + kernels.duration_us)[owned]), ends)
    blocked = (launched - finished >= _FULL_QUEUE) & (pace > _LONGEST_UNBLOCKED_US)
    pace[blocked] = np.median(pace)
    pace[-1] += host.tail_us
    return pace
