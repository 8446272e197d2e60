"""Checks on a twin from outside, so that the code after them can trust its indices, sizes and times."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from torchtwin.errors import InputError, TorchtwinError
from torchtwin.ops import GENERATED, Call, Handle, TensorSpec, item_bytes, tensors_in
from torchtwin.ops.calls import MAX_DIMENSIONS
from torchtwin.twin import limits
from torchtwin.twin.autocast import Cache, Cast
from torchtwin.twin.columns import OP_COLUMNS, OPERAND_COLUMNS, Floats, Ints
from torchtwin.twin.model import Environment, Rank, Step, Twin
from torchtwin.twin.program import HANDED_ON, NONE, Phase, Program
from torchtwin.twin.timings import KernelKind, Kernels

_LARGEST = 2**62
"""Leaves room to add two numbers in 64 bits."""
_CLOCK_US = 1e18
_TAKES_A_HANDLE = ("c10d::wait", "cuda::stream_wait_event", "cuda::synchronize_event")


class OverLimitError(ValueError):
    def explained(self, name: str) -> TorchtwinError:
        return InputError(f"{name} is too large: {self}. Record fewer steps or ranks, or a smaller step.")


def require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def require_within(numbers: Sequence[int] | Ints | Floats, low: int, stop: int, what: str) -> None:
    if len(numbers):
        is_array = isinstance(numbers, np.ndarray)
        least, most = (np.min(numbers), np.max(numbers)) if is_array else (min(numbers), max(numbers))
        require(low <= least and most < stop, f"a {what} is out of range")


def require_at_most(amount: float, limit: float, what: str) -> None:
    if amount > limit:
        raise OverLimitError(f"it has more {what} than the limit of {limit:,.0f}")


def check_twin(twin: Twin, name: str = "the twin") -> None:
    """For a twin that was built in memory. One that was read from its file has been checked."""
    try:
        check_parts(twin)
    except OverLimitError as error:
        raise error.explained(name) from error
    except ValueError as error:
        raise InputError(f"{name} is not valid: {error}. Record it again.") from error


def check_parts(twin: Twin) -> None:
    """Raises ValueError, or OverLimitError."""
    numbers = [rank.rank for rank in twin.ranks]
    require(numbers and numbers == sorted(set(numbers)), "its ranks are missing or out of order")
    require_at_most(twin.world_size, limits.MAX_RANKS, "ranks")
    require_within(numbers, 0, twin.world_size, "rank number")
    _check_environment(twin.environment)
    steps = dict.fromkeys(step for rank in twin.ranks for step in rank.steps)
    require_at_most(len(steps), limits.MAX_STORED_STEPS, "steps")
    group_counts = {program: check_program(program) for program in dict.fromkeys(s.program for s in steps)}
    repeated = sum(len(program) - len(program.stored) for program in group_counts)
    require_at_most(repeated, limits.MAX_REPEATED_OPS, "operators in repeats")
    for step in steps:
        _check_step(step)
    for group in {group for rank in twin.ranks for group in rank.groups}:
        require_within(group.ranks, 0, limits.MAX_RANKS, "process group's member")
    for rank in twin.ranks:
        _check_rank(rank, group_counts)


def _check_rank(rank: Rank, group_counts: dict[Program, int]) -> None:
    require(rank.steps, f"rank {rank.rank} has no step")
    require_at_most(len(rank.steps), limits.MAX_STEPS, "steps in a rank")
    needed = max(group_counts[step.program] for step in rank.steps)
    require(needed <= len(rank.groups), f"rank {rank.rank} lacks a process group that it uses")
    _check_kernels(rank.outside_kernels, 0)


def _check_environment(environment: Environment) -> None:
    _check_counts([environment.threads, environment.device_memory_bytes], "thread count or memory size")
    require(environment.allocator.is_valid, "a setting of its allocator is out of range")
    for time_us in (environment.host_unit_us, environment.call_us):
        require(not time_us or 1e-6 < abs(time_us) < 1e6, "the host's speed is out of range")
    if seen := environment.fake_gpu:
        texts = [seen.name, *(text for a in seen.answers for text in (a.fact, a.value, *a.askers))]
        require(sum(map(len, texts)) + len(texts) <= 2**16, "the fake GPU's answers are too long")


def check_program(program: Program) -> int:
    """Returns how many groups a rank needs to run it."""
    inner = [each for call in program.calls for each in call.inside]
    require(not any(call.inside for call in inner), "calls are nested too deep")
    for spec in {spec for call in (*program.calls, *inner) for spec in tensors_in(call.args + call.outputs)}:
        _check_tensor(spec)
    for call in (*program.calls, *inner):
        _check_call(call)
    depths: list[int] = []
    for scope in program.scopes:
        require(NONE <= scope.parent < len(depths), "a scope comes before its parent")
        depths.append(1 if scope.parent == NONE else depths[scope.parent] + 1)
    require_at_most(max(depths, default=0), limits.MAX_SCOPE_DEPTH, "scopes inside one another")
    _check_names(call.name for call in program.calls)
    _check_names(scope.name for scope in program.scopes)
    _check_names(source.file for source in program.sources)
    _check_bytes([content.storage_bytes for content in program.contents], "storage")
    _check_repeats(program)
    _check_columns(program)
    return max((call.collective.group + 1 for call in program.calls if call.collective), default=0)


def _check_tensor(spec: TensorSpec) -> None:
    dimensions = len(spec.shape)
    require_at_most(max(dimensions, len(spec.block)), MAX_DIMENSIONS, "dimensions in a tensor")
    require(spec.strides is None or len(spec.strides) == dimensions, "a tensor has wrong strides")
    sizes = (*spec.shape, *(spec.strides or ()), *spec.block, spec.nnz, spec.dense_dims)
    require(min(sizes) >= 0 and max(sizes) < 2**63, "a tensor's size is out of range")
    require(spec.dense_dims <= dimensions, "a sparse tensor has wrong dimensions")
    if spec.parts:
        require_at_most(max(map(len, spec.parts)), MAX_DIMENSIONS, "dimensions in a tensor")
        is_whole = sum(map(math.prod, spec.parts)) == spec.numel and len(set(map(len, spec.parts))) == 1
        require(is_whole and min(chain((0,), *spec.parts)) == 0, "a nested tensor has wrong parts")
    # Broadcast, sparse and empty tensors have more places than bytes.
    places = math.prod(filter(None, spec.shape))
    require_at_most(places, 2**63 - 1, "elements in a tensor")
    is_plain = spec.strides is None and not spec.is_sparse
    nbytes = spec.numel * item_bytes(spec.dtype) if is_plain else max(spec.nbytes, spec.span_bytes)
    require_at_most(nbytes, limits.MAX_TENSOR_BYTES, "bytes in a tensor")
    require_at_most(len(spec.dtype + spec.device + spec.layout), 256, "letters in a tensor's type")


def _check_call(call: Call) -> None:
    if call.writes:
        require_at_most(len(call.writes), limits.MAX_WRITTEN_ARGUMENTS, "arguments written by a call")
        require_within(call.writes, 0, len(call.args), "written argument's position")
    if call.loops or call.name == GENERATED:
        _check_loops(call)
    if call.name in _TAKES_A_HANDLE:
        require(call.args == (Handle(),), f"a {call.name} lacks its handle")
    elif call.name == "cuda::record_event":
        require(call.outputs == (Handle(),), f"a {call.name} lacks its handle")
    if collective := call.collective:
        lists = [each for each in call.args if isinstance(each, tuple) and len(tensors_in(each)) == len(each)]
        is_whole = len(lists) == len(call.args) == 2 and call.outputs == (Handle(),)
        require(is_whole and call.name == f"c10d::{collective.kind}", "a collective has the wrong form")
        require(collective.group >= 0, "a group number is out of range")
        require_within([collective.peer or 0], 0, limits.MAX_RANKS, "collective's peer")
        _check_bytes([collective.input_bytes, collective.output_bytes], "collective")
        _check_bytes(collective.input_splits + collective.output_splits, "collective")


def _check_loops(call: Call) -> None:
    lists = [each for each in call.args if isinstance(each, tuple) and len(tensors_in(each)) == len(each)]
    is_whole = call.name == GENERATED and call.loops and len(lists) == len(call.args) == 2
    require(is_whole, "a generated kernel has the wrong form")
    for loop in call.loops:
        require_at_most(len(loop.sizes), MAX_DIMENSIONS, "dimensions in a loop")
        require(
            min(loop.sizes, default=0) >= 0 and 0 <= loop.reduced <= len(loop.sizes), "a loop has wrong sizes"
        )
        require_at_most(math.prod(filter(None, loop.sizes)), 2**63 - 1, "elements in a loop")
        for at, each in enumerate(loop.body):
            integers = len(each.constants) if all(type(number) is int for number in each.constants) else None
            is_sound = all(0 <= operand < at for operand in each.operands)
            if each.operation == "index":
                is_sound &= integers == len(loop.sizes) + 1
            elif each.operation in ("load", "store", "atomic_add"):
                is_sound &= integers == 1 and int(each.constants[0]) >= 0 and len(each.operands) > 0
            require(is_sound, "a loop has a wrong instruction")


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
        require_at_most(len(enclosing), limits.MAX_REPEAT_DEPTH, "repeats inside one another")
        require_at_most(repeat.count, limits.MAX_OPS, "operators in a step")
        operands = stored.bounds[repeat.stop] - stored.bounds[repeat.start]
        fits = (len(repeat.op_steps), len(repeat.operand_steps)) == (repeat.stop - repeat.start, operands)
        require(fits and not repeat.op_steps[:, 0].any(), "a repeat does not match its ops")
        runs[repeat.start : repeat.stop] *= repeat.count
    require_at_most(runs.sum(), limits.MAX_OPS, "operators in a step")
    require_at_most((runs * np.diff(stored.bounds)).sum(), limits.MAX_OPERANDS, "operands in a step")


def _check_columns(program: Program) -> None:
    stored = program.stored
    op_blocks = [(r.start, r.op_steps, r.count) for r in program.repeats]
    operand_blocks = [(int(stored.bounds[r.start]), r.operand_steps, r.count) for r in program.repeats]
    found = [*_extremes(stored.ops, op_blocks), *_extremes(stored.operands, operand_blocks)]
    allowed = {
        "call": (0, len(program.calls)),
        "scope": (NONE, len(program.scopes)),
        "source": (NONE, len(program.sources)),
        "thread": (0, limits.MAX_LANES),
        "stream": (0, limits.MAX_LANES),
        "phase": (0, len(Phase)),
        "tensor": (0, _LARGEST),
        "storage": (NONE, _LARGEST),
        "offset": (0, _LARGEST),
        "content": (0, len(program.contents)),
        "held": (HANDED_ON, _LARGEST),
    }
    for name, extremes in zip(OP_COLUMNS + OPERAND_COLUMNS, found, strict=True):
        require_within(extremes, *allowed[name], f"{name} number")


def _extremes(rows: Ints, blocks: list[tuple[int, Ints, int]]) -> Floats:
    """For each column, the least and greatest value that it takes, found without unrolling."""
    if not len(rows):
        return np.zeros((rows.shape[1], 0))
    # As floats, which cannot wrap around.
    low, high = (rows.astype(np.float64), rows.astype(np.float64)) if blocks else (rows, rows)
    for start, steps, count in blocks:
        reach = steps * float(count - 1)
        low[start : start + len(steps)] += np.minimum(reach, 0)
        high[start : start + len(steps)] += np.maximum(reach, 0)
    return np.stack([low.min(axis=0), high.max(axis=0)], axis=1, dtype=np.float64)


def _check_step(step: Step) -> None:
    ops = len(step.program)
    if (host := step.host) is not None:
        for times in (host.start_us, host.duration_us, host.gap_us):
            require(len(times) == ops, "the timings do not match the ops")
            _check_times(times[~np.isnan(times)])
        _check_times([host.tail_us])
    _check_times([(step.step_ms or 0) * 1000, *(work.time_us for work in step.unseen)])
    require((step.step_ms or 0) >= 0 and abs(step.start_us or 0) < _CLOCK_US, "a time is out of range")
    _check_counts([step.peak_memory_bytes, step.page_faults, *(w.count for w in step.unseen)], "step's count")
    if (job := step.job_memory) is not None:
        sizes = [job.untouched_bytes, job.host_bytes, job.peak_bytes, job.growth_bytes, job.most_bytes]
        sizes += [job.batch_peak_bytes, job.process_bytes, job.host_tensor_bytes, job.workers_bytes]
        sizes += [size for shape in job.input_shapes for size in shape]
        _check_counts([job.steps_watched, job.peak_length, *sizes], "job's memory")
        require(0 <= job.peak_scale < _LARGEST, "the scale of its job's peak is out of range")
    if (autocast := step.autocast) is not None:
        require(len(autocast.cast) == ops, "the autocast marks do not match the ops")
        require_within(autocast.cast, 0, len(Cast), "op's cast")
        require_within(autocast.cache, 0, len(Cache), "op's cache of casts")
        require_within(np.append(autocast.call, autocast.forward), NONE, ops, "op in an autocast mark")
    if (loading := step.loading) is not None:
        lengths = [
            loading.workers_us,
            loading.waited_us,
            *(us for _, us in loading.stalls),
        ]
        _check_times(lengths)
        _check_counts([loading.workers], "count of workers")
        require(
            min(lengths) >= 0 and all(0 <= op < ops for op, _ in loading.stalls),
            "its loading is out of range",
        )
    _check_names(work.name for work in step.unseen)
    _check_kernels(step.kernels, ops)
    if (traced := step.traced) is not None:
        _check_times(
            [traced.host_end_us, traced.backlog_us, *(at_us for _, at_us in traced.lost + traced.holes)]
        )
        require_within([kernel for kernel, _ in traced.holes], 0, len(step.kernels), "hole's kernel")
        require_within([op for op, _ in traced.lost], NONE, ops, "lost kernel's op")
        require_within(traced.devices, 0, len(traced.devices), "stream's device")
        if traced.devices:
            require_within(step.kernels.stream, 0, len(traced.devices), "kernel's stream")


def _check_kernels(kernels: Kernels, ops: int) -> None:
    if len(kernels):
        require_within(kernels.name, 0, len(kernels.names), "kernel's name")
        require_within(kernels.kind, 0, len(KernelKind), "kernel's kind")
        require_within(kernels.op, NONE, ops, "kernel's op")
        require_within(kernels.stream, -_LARGEST, _LARGEST, "kernel's stream")
        _check_times(kernels.start_us)
        _check_times(kernels.duration_us)
        _check_names(kernels.names)
        if kernels.launches is not None:
            _check_times(kernels.launches[~np.isnan(kernels.launches)])


def _check_times(times_us: Sequence[float] | Floats) -> None:
    require((np.abs(times_us) < limits.MAX_TIME_US).all(), "a time is out of range, or not a number")


def _check_counts(counts: Iterable[int | None], what: str) -> None:
    require_within([count or 0 for count in counts], 0, _LARGEST, what)


def _check_bytes(sizes: Sequence[int], what: str) -> None:
    require(min(sizes, default=0) >= 0, f"a {what} has a negative size")
    require_at_most(max(sizes, default=0), limits.MAX_TENSOR_BYTES, f"bytes in a {what}")


def _check_names(names: Iterable[str]) -> None:
    require_at_most(max(map(len, names), default=0), limits.MAX_NAME_LENGTH, "letters in a name")
