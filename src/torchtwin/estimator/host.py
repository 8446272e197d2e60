"""The host's time for each op: Python, the launch, and any work of its own."""

import numpy as np

from torchtwin.estimator.priced_step import unfused_attention
from torchtwin.ops import FUSED, Call, Family, kernel_count, moved_bytes, operator_of
from torchtwin.ops.math_attention import math_calls
from torchtwin.ops.triton import HOST_OPERATORS, is_launch
from torchtwin.twin import NONE, Floats, HostTimes, Mask, Phase, Program, Step, lifetimes

# As shares of the host's time for an operator: where only the launch is added to the script's recorded
# time, and where autograd calls it with no Python.
LAUNCH_SHARE = 0.35
_BACKWARD_SHARE = 0.6
_GENERATED_SHARE = 0.6  # Inductor's wrapper passes no module and no dispatcher. This is assumed.
_LISTED_SHARE = 0.05  # For each tensor of a foreach operator, which is gathered in Python and checked.
_HOST_BYTES_PER_US = 8000.0
_COLD_CACHES_US = 200.0
_EVICTING_OP_US, _EVICTING_STEP_US = 1000.0, 20_000.0
"""Ops this long empty every cache, and so much of them leaves all of a step's Python cold."""
_LARGE_BLOCK_BYTES, _SLOWEST_RELEASE_US_PER_BYTE = 1 << 17, 5e-4
_LONG_GAP_US = 2000.0


def launch_counts(program: Program, on_gpu: Mask) -> Floats:
    """How many operators' worth of the host's time each op takes."""
    shares = np.where(program.table.column("phase") == Phase.BACKWARD, _BACKWARD_SHARE, 1)
    return np.asarray(program.of_each_op(_launches) * on_gpu * shares, np.float64)


def graph_runs(program: Program) -> tuple[Mask, Mask]:
    """The ops that CUDA graphs replay, and the first of each replay: the host launches them all at once."""
    graph = program.enclosing("cuda_graph", outermost=True)
    return graph != NONE, (graph != NONE) & (graph != np.append(NONE, graph[:-1]))


def _launches(call: Call) -> float:
    if not (calls := call.runs_as):
        return 0
    entry = operator_of(calls[0])
    if entry.family in (Family.FOREACH, Family.FUSED_OPTIMIZER):
        return 1 + _LISTED_SHARE * len(calls[0].input_tensors)
    if is_launch(calls[0]):
        return HOST_OPERATORS
    if shape := unfused_attention(call):
        return len(math_calls(shape))
    if call.loops:
        return kernel_count(call) * _GENERATED_SHARE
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
    launch, gaps = launches * per_op_us * LAUNCH_SHARE, _gaps_without_workers(step, host)
    if on_cpu:
        gaps = np.maximum(
            gaps - _cost_of_computing(step, host, work_us), np.minimum(gaps, per_op_us * (1 - LAUNCH_SHARE))
        )
    elif len(step.kernels):
        # A launch that took longer was being profiled, or was waiting for the device.
        launch = np.where(
            ~waits & ~np.isnan(host.duration_us), np.minimum(host.duration_us, per_op_us), launch
        )
    times = gaps * step.program.of_each_op(lambda call: bool(call.runs_as)) + np.maximum(launch, work_us)
    times[-1] += host.tail_us
    return np.asarray(np.maximum(times, 0))


def _gaps_without_workers(step: Step, host: HostTimes) -> Floats:
    """The wait for a loader's workers is in the longest. It depends on the rest of the step, so it is taken out."""
    gaps = np.nan_to_num(host.gap_us)
    if step.loading is None or not step.loading.waited_us:
        return gaps
    longest = np.argsort(-gaps, kind="stable")
    taken = np.diff(np.minimum(np.cumsum(gaps[longest]), step.loading.waited_us), prepend=0)
    return np.asarray(gaps - taken[np.argsort(longest)])


def _cost_of_computing(step: Step, host: HostTimes, work_us: Floats) -> Floats:
    """The part of each gap that is there only because the CPU did the GPU's work: cold caches, and freed pages."""
    moved_us, gaps = np.nan_to_num(host.duration_us * (work_us == 0)), np.nan_to_num(host.gap_us)
    after_op = np.minimum(np.append(0, moved_us[:-1]), _COLD_CACHES_US)
    coldness = min(moved_us[moved_us > _EVICTING_OP_US].sum() / _EVICTING_STEP_US, 1)
    is_short = (gaps < _LONG_GAP_US) & (step.program.table.column("phase") != Phase.LOADING)
    cold = np.maximum(after_op, coldness * gaps * is_short)
    lives = lifetimes(step.program)
    large = (lives.nbytes >= _LARGE_BLOCK_BYTES) & (lives.born != NONE)
    released = np.bincount((lives.freed[large] + 1) % len(gaps), lives.nbytes[large], len(gaps))
    # Outside the model a gap may also hold the script's work, and only a capture can tell the two apart.
    freeing = released * _SLOWEST_RELEASE_US_PER_BYTE * ~_outside_the_model(step.program)
    return np.asarray(cold + freeing)


def _outside_the_model(program: Program) -> Mask:
    """For each op, whether the script's own loop ran since the op before."""
    phase = program.table.column("phase")
    within = (
        (program.enclosing("module", "autograd") != NONE)
        | (phase == Phase.BACKWARD)
        | (phase == Phase.OPTIMIZER)
    )
    return np.asarray(~(within & np.append(False, within[:-1])))


def stalls_us(step: Step, work_us: Floats) -> Floats:
    """What a capture measured apart of the script's own work, beyond that of the host's ops which it includes."""
    times, done, start = np.zeros(len(work_us)), np.cumsum(np.append(0, work_us)), 0
    for op, length_us in step.loading.stalls if step.loading else ():
        times[op] += max(length_us - (done[op] - done[min(start, op)]), 0)
        start = op
    return times


def loading_us(step: Step, host_us: Floats, stalls: Floats) -> Floats:
    """Of each op's host time, what prepares batches: the loader's ops, and long work between the model's calls.

    In a trace, such work may be the profiler's.
    """
    if not len(host_us):
        return host_us
    in_loader = step.program.table.column("phase") == Phase.LOADING
    is_long = (
        (host_us > _LONG_GAP_US) & _outside_the_model(step.program)
        if step.host is not None and step.loading
        else False
    )
    return np.asarray(np.where(in_loader | is_long, host_us, stalls), np.float64)
