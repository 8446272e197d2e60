"""Checks on a twin read from a file, so that the code after them can trust its indices and sizes."""

import math
from collections.abc import Sequence

import numpy as np

from torchtwin.twin.calls import Call
from torchtwin.twin.columns import OP_COLUMNS, OPERAND_COLUMNS, Floats, Ints
from torchtwin.twin.model import Step, Twin
from torchtwin.twin.program import HANDED_ON, NONE, Phase, Program
from torchtwin.twin.timings import KernelKind, Kernels

MAX_OPS = 100_000_000
MAX_NESTING = 16
_LARGEST = 2**62


def require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def require_within(numbers: Sequence[int] | Ints | Floats, low: int, stop: int, what: str) -> None:
    if len(numbers):
        require(low <= np.min(numbers) and np.max(numbers) < stop, f"a {what} number is out of range")


def check_twin(twin: Twin) -> None:
    numbers = [rank.rank for rank in twin.ranks]
    require(numbers and numbers == sorted(set(numbers)), "its ranks are missing or out of order")
    require_within(numbers, 0, twin.world_size, "rank")
    groups_needed = {step: _check_step(step) for step in {step for rank in twin.ranks for step in rank.steps}}
    for rank in twin.ranks:
        require(rank.steps, f"rank {rank.rank} has no step")
        needed = max(groups_needed[step] for step in rank.steps)
        require(needed <= len(rank.groups), f"rank {rank.rank} lacks a process group that it uses")
        _check_kernels(rank.outside_kernels, 0)


def check_program(program: Program) -> None:
    for call in program.calls:
        _check_call(call)
    for index, scope in enumerate(program.scopes):
        require(NONE <= scope.parent < index, "a scope comes before its parent")
    require_within([content.storage_bytes for content in program.contents], 0, _LARGEST, "storage size")
    _check_repeats(program)
    ranges = {
        "scope": (NONE, len(program.scopes)),
        "source": (NONE, len(program.sources)),
        "thread": (0, _LARGEST),
        "stream": (0, _LARGEST),
        "phase": (0, len(Phase)),
        "tensor": (0, _LARGEST),
        "storage": (NONE, _LARGEST),
        "offset": (0, _LARGEST),
        "content": (0, len(program.contents)),
        "held": (HANDED_ON, _LARGEST),
    }
    for name, (low, stop) in ranges.items():
        require_within(_extremes(program, name), low, stop, name)


def _check_call(call: Call) -> None:
    for spec in call.input_tensors + call.output_tensors:
        require(len(spec.actual_strides) == len(spec.shape), f"a tensor of {call.name} has wrong strides")
        sizes = (*spec.shape, *spec.actual_strides, *spec.block, spec.nnz, spec.dense_dims)
        require(min(sizes) >= 0, f"a tensor of {call.name} has a negative size")
    require(all(0 <= position < len(call.args) for position in call.writes), f"{call.name} lacks an argument")
    require(call.collective is None or call.collective.group >= 0, "a group number is out of range")


def _check_repeats(program: Program) -> None:
    stored = program.stored
    runs = np.ones(len(stored))
    enclosing: list[int] = []
    for repeat in sorted(program.repeats, key=lambda repeat: (repeat.start, -repeat.stop)):
        while enclosing and enclosing[-1] <= repeat.start:
            enclosing.pop()
        limit = enclosing[-1] if enclosing else len(stored)
        require(0 <= repeat.start < repeat.stop <= limit and repeat.count > 0, "a repeat is out of range")
        enclosing.append(repeat.stop)
        require(len(enclosing) <= MAX_NESTING, f"its repeats nest deeper than the limit of {MAX_NESTING}")
        operands = stored.bounds[repeat.stop] - stored.bounds[repeat.start]
        fits = (len(repeat.op_steps), len(repeat.operand_steps)) == (repeat.stop - repeat.start, operands)
        require(fits and not repeat.op_steps[:, 0].any(), "a repeat does not match its ops")
        runs[repeat.start : repeat.stop] *= repeat.count
    require(runs.sum() <= MAX_OPS, f"a step has more ops than the limit of {MAX_OPS:,}")


def _extremes(program: Program, name: str) -> Floats:
    """The least and greatest value that each row of a column takes, without unrolling it."""
    low = program.stored.column(name).astype(np.float64)
    high, bounds = low.copy(), program.stored.bounds
    for repeat in program.repeats:
        if name in OP_COLUMNS:
            rows, steps = slice(repeat.start, repeat.stop), repeat.op_steps[:, OP_COLUMNS.index(name)]
        else:
            rows = slice(bounds[repeat.start], bounds[repeat.stop])
            steps = repeat.operand_steps[:, OPERAND_COLUMNS.index(name)]
        low[rows] += np.minimum(steps, 0) * float(repeat.count - 1)
        high[rows] += np.maximum(steps, 0) * float(repeat.count - 1)
    return np.concatenate((low, high))


def _check_step(step: Step) -> int:
    """Returns how many groups a rank needs to run it."""
    ops = len(step.program)
    if step.host is not None:
        require(len(step.host.start_us) == ops, "the timings do not match the ops")
        require(not np.isinf([step.host.duration_us, step.host.gap_us]).any(), "a time is infinite")
        require(math.isfinite(step.host.tail_us), "a time is not a number")
    require(step.step_ms is None or math.isfinite(step.step_ms), "a time is not a number")
    _check_kernels(step.kernels, ops)
    return max((call.collective.group + 1 for call in step.program.calls if call.collective), default=0)


def _check_kernels(kernels: Kernels, ops: int) -> None:
    require_within(kernels.name, 0, len(kernels.names), "kernel name")
    require_within(kernels.kind, 0, len(KernelKind), "kernel kind")
    require_within(kernels.op, NONE, ops, "kernel's op")
