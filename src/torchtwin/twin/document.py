"""A twin as it is stored: plain records, with columns as bytes and shared parts written once.

Columns are little-endian 64-bit integers, one whole column after another. −1 means none. Phases are forward,
backward, optimizer and loading, from 0.

An argument is a plain value, a list, or a map whose `type` is `tensor`, `handle`, `symbol`, `complex` or `unknown`.
Each tensor or handle in a call's arguments and then its results takes the op's next row of `operands`. A nested
tensor lists the shapes of its `parts`. A call's `lengths` are the offsets of packed sequences, and `inside` has the
calls that a custom operator made.

A `tensor` is one view of one `storage`. A storage that is first named among results is allocated by that op; one
first named among inputs existed before the step. On its last use, `held` says for how many more ops the script kept
it, counting on into the next step: −1 is for good, and −2 is as an input of the next step.

A Triton launch is `triton::KERNEL`, with the overload `launch`. Its arguments are its tensors, its grid and its
work, as `ops/triton.py` lists them.

Collectives have one form, `c10d::KIND(inputs, outputs) -> handle`, with a `collective` record. `c10d::wait` and the
`cuda::` calls for events and synchronisation take handles.

A generated kernel is `inductor::kernel(inputs, outputs)`, with `loops`. Each has its `sizes`, of which the last
`reduced` are summed over, and a `body` of instructions that name earlier ones as `operands`. `index` holds an
offset and a stride for each size. `load`, `store` and `atomic_add` hold an operand's number, or a higher one for a
buffer that never leaves the kernel. The other operations have Inductor's names. Loops with one `kernel` number are
fused.

A repeat runs the stored ops `start:stop` `count` times. Pass *i* adds *i* times `op_steps` and `operand_steps` to
their rows, which gives each layer its own scope and weights. Repeats nest. They are found when a twin is saved, and
lose nothing.

In a step:

Times are microseconds from the start of the step, as little-endian doubles, in columns as above. Host times have
one entry for each op that runs, with repeats spelled out, and NaN where it is unknown. A negative duration is read
as 0.

- `step_ms`: of a capture, the median of unwatched steps; of a trace, the profiled time.
- `host_times`, `tail_us`: columns for each op's start, its duration, and the script's own work before it; that work
  after the last op.
- `kernels`: `names`; `numbers` with columns name, kind (compute, communication, copy, memset), op and stream;
  `times` with start and duration; from a trace, `launches` with the start and end of the launching call, and the
  time of an event that was awaited just before it.
- `traced`: from a trace of a device: `host_end_us`; `backlog_us`, until when earlier work ran; `lost`, the op and
  time of each launch with no kernel; `holes`, the next kernel and the length of each hole in a CUDA graph;
  `devices`, that of each stream if there are several.
- `unseen`: profiled host work that no op stands for.
- `loading`: what preparing the batches took: `workers_us` on `workers` side by side; `waited_us` for them, within
  the host times; and `stalls`, pairs of an op and the script's own work before it that the host times lack.
- `peak_memory_bytes`, `page_faults`, `start_us`: as measured.
- `job_memory`: what a capture saw of memory beyond the step; the `input_shapes` of its model's calls, and in
  `batch_peak_bytes` the fullest moment that grows with them; and the host's RAM in `process_bytes`,
  `host_tensor_bytes` and `workers_bytes`.
- `autocast`, `scales_gradients`: of a CPU's step, what CUDA's autocast would have done: integer columns `cast`,
  `call`, `forward` and `cache` for each op.

`environment.allocator` holds the allocator's settings under PyTorch's names. An `aten::record_stream` op is on the
stream that it names, and `torch.cuda.empty_cache` is the overload `empty_cache` of `cuda::synchronize_device`.

`environment.host_unit_us` is what one pass of the loop in `replayer/runtime/host.py` took, so that loop is part of
the format. `own_malloc` says that the process did not use glibc's allocator as it comes.
"""

import itertools
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Raw, Struct, msgpack
from msgspec.structs import astuple
from numpy.typing import NDArray

from torchtwin.errors import Notice
from torchtwin.ops import Call
from torchtwin.twin.autocast import Autocast
from torchtwin.twin.builder import Interned, as_text
from torchtwin.twin.columns import OP_COLUMNS, OPERAND_COLUMNS, Floats, Ints, OpTable, Repeat, bounds_of
from torchtwin.twin.folding import fold
from torchtwin.twin.job_memory import JobMemory
from torchtwin.twin.limits import MAX_STORED_STEPS
from torchtwin.twin.model import Environment, Group, Origin, Rank, Step, Twin
from torchtwin.twin.program import Content, Program, Scope, Source
from torchtwin.twin.timings import NO_KERNELS, HostTimes, Kernels, Loading, Traced, UnseenWork
from torchtwin.twin.validation import require, require_within


class StoredRepeat(Struct):
    start: int
    stop: int
    count: int
    op_steps: bytes
    operand_steps: bytes


class StoredProgram(Struct):
    calls: tuple[Call, ...]
    scopes: tuple[Scope, ...]
    sources: tuple[Source, ...]
    contents: tuple[Content, ...]
    ops: bytes
    operands: bytes
    repeats: list[StoredRepeat]


class StoredKernels(Struct, omit_defaults=True):
    names: tuple[str, ...]
    numbers: bytes
    times: bytes
    launches: bytes | None = None


class StoredStep(Struct, omit_defaults=True):
    program: int
    step_ms: float | None = None
    host_times: bytes | None = None
    tail_us: float = 0.0
    kernels: StoredKernels | None = None
    unseen: tuple[UnseenWork, ...] = ()
    peak_memory_bytes: int | None = None
    page_faults: int | None = None
    start_us: float | None = None
    loading: Loading | None = None
    traced: Traced | None = None
    job_memory: JobMemory | None = None
    autocast: bytes | None = None
    scales_gradients: bool = False


class StoredRank(Struct, omit_defaults=True):
    rank: int
    steps: list[int]
    groups: list[int] = []
    outside_kernels: StoredKernels | None = None


class Signed(Struct, kw_only=True):
    writer: str = ""
    """The release of torchtwin that wrote it."""


class Document(Signed):
    origin: Origin
    world_size: int
    environment: Environment
    dataflow_inferred: bool
    notes: tuple[str, ...]
    programs: list[StoredProgram]
    steps: list[StoredStep]
    groups: list[Group]
    ranks: list[StoredRank]
    note_codes: tuple[str, ...] = ()


class _ProgramColumns(Struct):
    ops: Raw
    operands: Raw


class _KernelColumns(Struct):
    numbers: Raw
    times: Raw
    launches: Raw = Raw()


class _StepColumns(Struct):
    program: int
    host_times: Raw = Raw()
    kernels: _KernelColumns | None = None


class _Columns(Struct):
    """A document's columns, which are not copied, and nothing else of it."""

    programs: Annotated[list[_ProgramColumns], Meta(max_length=MAX_STORED_STEPS)] = []
    steps: Annotated[list[_StepColumns], Meta(max_length=MAX_STORED_STEPS)] = []


def most_bytes_decoded(body: bytearray) -> int:
    """Columns take what they take in the file. A record takes up to 20 times that, and an empty map 64 bytes."""
    found = msgpack.decode(body, type=_Columns)
    columns = [each for program in found.programs for each in (program.ops, program.operands)]
    for step in found.steps:
        columns += [step.host_times, *(astuple(step.kernels) if step.kernels else ())]
    column_bytes = sum(map(len, columns))
    record_bytes = len(body) - column_bytes
    return column_bytes + 20 * record_bytes + 44 * min(body.count(b"\x80"), record_bytes)


def to_document(twin: Twin, writer: str) -> Document:
    steps, groups, fingerprints = Interned[Step](), Interned[Group](), Interned[bytes]()
    ranks = [
        StoredRank(
            rank.rank,
            [steps.number(step) for step in rank.steps],
            [groups.number(group) for group in rank.groups],
            _store_kernels(rank.outside_kernels),
        )
        for rank in twin.ranks
    ]
    programs = {step.program.fingerprint: step.program for step in steps.values}
    stored_steps = [_store_step(step, fingerprints.number(step.program.fingerprint)) for step in steps.values]
    return Document(
        twin.origin,
        twin.world_size,
        twin.environment,
        twin.dataflow_inferred,
        tuple(as_text(str(note)) for note in twin.notes),
        [_store_program(fold(programs[fingerprint])) for fingerprint in fingerprints.values],
        stored_steps,
        groups.values,
        ranks,
        tuple(note.code for note in twin.notes),
        writer=writer,
    )


def from_document(document: Document) -> Twin:
    """Raises ValueError if the parts cannot be put together. What they hold is not checked."""
    programs = [_program(stored) for stored in document.programs]
    require_within([stored.program for stored in document.steps], 0, len(programs), "program number")
    steps = [_step(stored, programs[stored.program]) for stored in document.steps]
    ranks = []
    for stored in document.ranks:
        require_within(stored.steps, 0, len(steps), "step number")
        require_within(stored.groups, 0, len(document.groups), "group number")
        own_steps = tuple(steps[number] for number in stored.steps)
        groups = tuple(document.groups[number] for number in stored.groups)
        ranks.append(Rank(stored.rank, own_steps, groups, _kernels(stored.outside_kernels)))
    return Twin(
        tuple(ranks),
        document.origin,
        document.world_size,
        document.environment,
        document.dataflow_inferred,
        tuple(
            map(Notice, itertools.chain(document.note_codes, itertools.repeat("recorded")), document.notes)
        ),
    )


def _store_program(program: Program) -> StoredProgram:
    repeats = [
        StoredRepeat(r.start, r.stop, r.count, _pack(r.op_steps.T, "<i8"), _pack(r.operand_steps.T, "<i8"))
        for r in program.repeats
    ]
    ops, operands = _pack(program.stored.ops.T, "<i8"), _pack(program.stored.operands.T, "<i8")
    return StoredProgram(
        program.calls, program.scopes, program.sources, program.contents, ops, operands, repeats
    )


def _program(stored: StoredProgram) -> Program:
    ops, operands = _ints(stored.ops, len(OP_COLUMNS)).T, _ints(stored.operands, len(OPERAND_COLUMNS)).T
    require_within(ops[:, 0], 0, len(stored.calls), "call number")
    widths = np.array(
        [len(call.input_operands) + len(call.output_operands) for call in stored.calls], np.int64
    )
    table = OpTable(ops, operands, bounds_of(widths[ops[:, 0]]))
    require(table.bounds[-1] == len(operands), "the operands do not match the calls")
    repeats = tuple(
        Repeat(
            repeat.start,
            repeat.stop,
            repeat.count,
            _ints(repeat.op_steps, len(OP_COLUMNS)).T,
            _ints(repeat.operand_steps, len(OPERAND_COLUMNS)).T,
        )
        for repeat in stored.repeats
    )
    return Program(stored.calls, stored.scopes, stored.sources, stored.contents, table, repeats)


def _store_step(step: Step, program: int) -> StoredStep:
    host = step.host
    return StoredStep(
        program,
        step.step_ms,
        None if host is None else _pack([host.start_us, host.duration_us, host.gap_us], "<f8"),
        0.0 if host is None else host.tail_us,
        _store_kernels(step.kernels),
        step.unseen,
        step.peak_memory_bytes,
        step.page_faults,
        step.start_us,
        loading=step.loading,
        traced=step.traced,
        job_memory=step.job_memory,
        autocast=None if step.autocast is None else _pack(list(step.autocast.columns), "<i8"),
        scales_gradients=step.autocast is not None and step.autocast.scales_gradients,
    )


def _step(stored: StoredStep, program: Program) -> Step:
    host = None
    if stored.host_times is not None:
        start_us, duration_us, gap_us = _floats(stored.host_times, 3)
        host = HostTimes(start_us, _not_negative(duration_us), gap_us, stored.tail_us)
    return Step(
        program,
        stored.step_ms,
        host,
        _kernels(stored.kernels),
        stored.unseen,
        stored.peak_memory_bytes,
        stored.page_faults,
        stored.start_us,
        loading=stored.loading,
        traced=stored.traced,
        job_memory=stored.job_memory,
        autocast=None
        if stored.autocast is None
        else Autocast.of(_ints(stored.autocast, 4), stored.scales_gradients),
    )


def _store_kernels(kernels: Kernels) -> StoredKernels | None:
    if not len(kernels):
        return None
    numbers = _pack([kernels.name, kernels.kind, kernels.op, kernels.stream], "<i8")
    launches = None if kernels.launches is None else _pack(kernels.launches, "<f8")
    times = _pack([kernels.start_us, kernels.duration_us], "<f8")
    return StoredKernels(kernels.names, numbers, times, launches)


def _kernels(stored: StoredKernels | None) -> Kernels:
    if stored is None:
        return NO_KERNELS
    name, kind, op, stream = _ints(stored.numbers, 4)
    start_us, duration_us = _floats(stored.times, 2)
    launches = None if stored.launches is None else _floats(stored.launches, 3)
    lengths = {len(name), len(start_us), len(name if launches is None else launches[0])}
    require(len(lengths) == 1, "the kernel columns differ in length")
    return Kernels(stored.names, name, kind, op, stream, start_us, _not_negative(duration_us), launches)


def _not_negative(duration_us: Floats) -> Floats:
    """A clock that is set back gives such a duration, which is no reason to refuse a recording."""
    return np.maximum(duration_us, 0) if (duration_us < 0).any() else duration_us


def _pack(columns: NDArray[Any] | list[Ints] | list[Floats], dtype: str) -> bytes:
    # One whole column after another: like values side by side compress several times better than rows.
    return np.asarray(columns, dtype).tobytes()


def _ints(data: bytes, columns: int) -> Ints:
    require(len(data) % (8 * columns) == 0, "its columns differ in length")
    return np.frombuffer(data, "<i8").reshape(columns, -1)


def _floats(data: bytes, columns: int) -> Floats:
    return _ints(data, columns).view("<f8")
