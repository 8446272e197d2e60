"""Where the time of one input goes: all that the fleet keeps of it."""

from collections import Counter, defaultdict

import numpy as np
from msgspec import Struct

from torchtwin.ops import Call, Unknown, flops, is_view, moved_bytes
from torchtwin.twin import Step, Twin

_MOST_SHAPES = 200
_TENSORS_LISTED = 4
# A nominal accelerator, which only has to rank the operators of jobs that have no times.
_LAUNCH_US, _FLOPS_PER_US, _BYTES_PER_US = 2.0, 5e7, 1e6


class Cost(Struct, array_like=True):
    operator: str
    shapes: str
    """Empty where they are unknown, and for the sum of an operator's cheapest shapes."""
    elements: int
    """Of its largest input."""
    time_us: float


class Profile(Struct):
    """Of one step, summed over the ranks that the input holds."""

    ranks: list[int]
    world_size: int
    timed: bool
    step_ms: float | None
    costs: list[Cost]
    replayable_share: float
    """The share of its compute time in PyTorch's own operators with their shapes and sizes known."""


def profile(twin: Twin) -> Profile:
    times: defaultdict[tuple[str, str, int], float] = defaultdict(float)
    replayable = compute = 0.0
    steps = [rank.typical_step for rank in twin.ranks]
    timed = any(len(step.kernels) or step.host is not None for step in steps)
    for step, copies in Counter(steps).items():
        for call, time_us in _call_times(step, timed):
            tensors = call.input_tensors
            shapes = ", ".join(map(str, tensors[:_TENSORS_LISTED])) + ", …" * (len(tensors) > _TENSORS_LISTED)
            times[call.name, shapes, min(max((spec.numel for spec in tensors), default=0), 2**62)] += (
                time_us * copies
            )
            compute += time_us * (call.collective is None)
            replayable += time_us * _is_replayable(call)
    ranked = sorted(times.items(), key=lambda entry: -entry[1])
    rest: defaultdict[str, float] = defaultdict(float)
    for (operator, _, _), time_us in ranked[_MOST_SHAPES:]:
        rest[operator] += time_us
    costs = [Cost(*key, time_us) for key, time_us in ranked[:_MOST_SHAPES]]
    costs += [Cost(operator, "", 0, time_us) for operator, time_us in rest.items()]
    ranks = [rank.rank for rank in twin.ranks]
    return Profile(
        ranks, twin.world_size, timed, steps[0].step_ms, costs, replayable / compute if compute else 0.0
    )


def _call_times(step: Step, timed: bool) -> list[tuple[Call, float]]:
    program, op_times = step.program, step.op_times_us()
    if not timed:
        totals = program.call_counts * [_nominal_us(call) for call in program.calls]
    elif op_times is None or not len(program):
        totals = np.zeros(len(program.calls))
    else:
        totals = np.bincount(program.table.column("call"), op_times, len(program.calls)).astype(np.float64)
    pairs = [(call, float(total)) for call, total in zip(program.calls, totals, strict=True) if total > 0]
    # A host that waits is not at work.
    pairs = [
        pair for pair in pairs if len(step.kernels) or not pair[0].name.startswith(("cuda::", "c10d::wait"))
    ]
    return pairs + [
        (Call(_kernel_family(work.name), arguments_known=False), work.time_us)
        for work in step.unseen_work()
        if work.time_us > 0
    ]


def _nominal_us(call: Call) -> float:
    if is_view(call):
        return 0.0
    return _LAUNCH_US + max((flops(call) or 0) / _FLOPS_PER_US, (moved_bytes(call) or 0) / _BYTES_PER_US)


def _kernel_family(name: str) -> str:
    """Without its template and parameters."""
    plain = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    return plain.partition("<")[0].partition("(")[0].strip()[:80] or name[:80]


def _is_replayable(call: Call) -> bool:
    lost_sizes = any(isinstance(value, Unknown) and value.kind == "int[]" for value in call.args)
    return call.name.startswith("aten::") and call.arguments_known and not lost_sizes
