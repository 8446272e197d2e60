"""A trace as one rank of a twin."""

from collections import Counter
from itertools import chain
from operator import attrgetter

import numpy as np
from msgspec import structs
from msgspec.structs import replace

from torchtwin.formats.limits import MalformedTraceError, check_count
from torchtwin.formats.traces import collectives
from torchtwin.formats.traces.caveats import INFERRED, caveats_of_device, caveats_of_ops, caveats_of_rank
from torchtwin.formats.traces.events import DeviceEvent, Trace
from torchtwin.formats.traces.groups import GroupTable
from torchtwin.formats.traces.host_times import HostClock, host_unit_us, was_observed
from torchtwin.formats.traces.launches import DeviceClock, devices_of, launch_times, lost_launches
from torchtwin.formats.traces.names import Role
from torchtwin.formats.traces.outline import Outline, TracedOp, outline
from torchtwin.formats.traces.programs import Programs
from torchtwin.formats.traces.steps import Span, cut_into_steps, index_at
from torchtwin.formats.traces.waits import Communication, events_of, without_transport
from torchtwin.twin import NO_KERNELS, NONE, Floats, Interned, KernelKind, Kernels, Rank, Step, Twin
from torchtwin.twin.limits import MAX_NAME_LENGTH, MAX_OPS, MAX_RANKS, MAX_STEPS, MAX_TIME_US

# CUPTI's number for the default stream, and ROCm's.
_DEFAULT_STREAMS = (7, 0)
_LATEST_US = 1e17


def assemble(trace: Trace, rank: int | None = None, least_world_size: int = 1) -> Twin:
    """`rank` is used if the trace does not say its own."""
    _check_times(trace)
    found = outline(trace)
    trace.observed = was_observed(trace)
    number, world_size = _position(trace, found, rank, least_world_size)
    groups = GroupTable(trace, number, world_size)
    communication = Communication(groups, found.places, trace.accelerator or "cpu")
    spans, members = cut_into_steps(trace, found)
    check_count(len(spans), MAX_STEPS, "steps")
    check_count(
        max(map(len, members)), MAX_OPS, "operators in a step", "Mark the steps with profiler.step()."
    )
    notes = caveats_of_ops(trace, found, members)
    members = [
        _numbered(communication.resolve(without_transport(ops, found)), index)
        for index, ops in enumerate(members)
    ]
    owners = _owners(trace.kernels, found.ops, communication.stands_for)
    streams = _stream_numbers(trace.kernels)
    kernels = _kernels_by_step(trace, owners, spans, streams, launch_times(trace, found.ops))
    devices, lost = devices_of(trace.kernels, streams.values), _lost_by_step(trace, found.ops, spans)
    for op in found.ops if trace.waits else ():
        if op.stream is not None:
            streams.number(op.stream)  # now, so that it does not depend on which step is built first

    programs, clock = Programs(trace.name, found, trace.accelerator), HostClock(trace, found)
    threads = Interned[int | str](
        dict.fromkeys([node.thread for node in found.steps[:1]] + [op.node.thread for op in found.ops])
    )
    steps, device_clock = [], DeviceClock(trace)
    for span, ops, own_kernels, own_lost in zip(spans, members, kernels, lost, strict=False):
        program = programs.program(ops, threads, streams)
        if trace.timed:
            host, start_us = clock.times(ops, span.start, span.host_end), trace.clock_us + span.start
            step_us, traced = span.end - span.start, None
            if len(own_kernels):
                step_us, traced = device_clock.step(span, ops, own_kernels, tuple(own_lost))
                traced = replace(traced, devices=devices)
            steps.append(Step(program, step_us / 1000, host, own_kernels, start_us=start_us, traced=traced))
        else:
            steps.append(Step(program, kernels=own_kernels))

    own = Rank(number, tuple(steps), groups.groups, kernels[-1])
    return Twin(
        (own,),
        trace.origin,
        world_size,
        structs.replace(trace.environment, host_unit_us=host_unit_us(trace)),
        INFERRED in notes,
        (*trace.notes, *notes, *caveats_of_rank(trace, groups), *caveats_of_device(trace, own.typical_step)),
    )


def _position(trace: Trace, found: Outline, rank: int | None, least_world_size: int) -> tuple[int, int]:
    """The rank and the world size. An execution trace has them only in its collectives."""
    world_size, own = trace.world_size, trace.rank
    if own is None or world_size is None:
        described = {
            tuple(node.signature for node in events_of(op))
            for op in found.ops
            if op.signature.role is Role.COLLECTIVE
        }
        messages = [collectives.described(events) for events in described]
        sizes = [
            max(m.group_size or 0, len(m.input_splits), max((*m.members[-1:], m.rank or 0)) + 1)
            for m in messages
        ]
        world_size = world_size or max([least_world_size, *sizes])
        claims = {
            claim[0]
            for claim in map(collectives.own_rank, described)
            if claim and claim[1] in (None, world_size)
        }
        # The names of several files are surer than a position in a group that may not be the whole job.
        own = own if own is not None else rank if rank is not None else min(claims, default=0)
    world_size = max(world_size, own + 1)
    check_count(world_size, MAX_RANKS, "ranks", "Record it again.")
    return own, world_size


def _check_times(trace: Trace) -> None:
    # In a trace without times, a node's are only its place in the order.
    nodes, kernels = trace.nodes if trace.timed else [], trace.kernels
    ends = np.fromiter(
        chain(map(attrgetter("end"), nodes), (each.start + each.duration for each in kernels)), float
    )
    first = min((events[0].start for events in (nodes, kernels) if events), default=0) * trace.timed
    if not (abs(first) < _LATEST_US and (np.abs(ends - first) < MAX_TIME_US).all()):
        raise MalformedTraceError(
            f"has a time that is not a number, or lasts longer than the limit of {MAX_TIME_US / 864e8:.0f} days. "
            "Record it again."
        )


def _numbered(ops: list[TracedOp], step: int) -> list[TracedOp]:
    """Without the waits for events that were recorded before the step."""
    kept: list[TracedOp] = []
    for found in ops:
        if found.awaits is None or found.awaits.step == step:
            found.step, found.row = step, len(kept)
            kept.append(found)
    return kept


def _owners(
    kernels: list[DeviceEvent], ops: list[TracedOp], stands_for: dict[TracedOp, TracedOp]
) -> list[TracedOp | None]:
    owners: list[TracedOp | None] = []
    for kernel in kernels:
        owner = None if kernel.launch is None or kernel.launch.op == NONE else ops[kernel.launch.op]
        if owner is not None:
            owner = stands_for.get(owner, owner)
            if owner.stream is None and owner.signature.role is not Role.COLLECTIVE:
                owner.stream = kernel.stream
            if kernel.kind is KernelKind.COPY:
                owner.copies = (
                    "HtoD" if "HtoD" in kernel.name else "DtoH" if "DtoH" in kernel.name else owner.copies
                )
        owners.append(owner)
    return owners


def _stream_numbers(kernels: list[DeviceEvent]) -> Interned[object]:
    uses = Counter(kernel.stream for kernel in kernels if kernel.kind is KernelKind.COMPUTE)
    by_use = [stream for stream, _ in uses.most_common()]
    defaults = [stream for stream in by_use if stream[1] in _DEFAULT_STREAMS]
    return Interned[object]((defaults or by_use)[:1] or [None])


def _lost_by_step(trace: Trace, ops: list[TracedOp], spans: list[Span]) -> list[list[tuple[int, float]]]:
    lost: list[list[tuple[int, float]]] = [[] for _ in spans]
    starts = [span.start for span in spans]
    for node in lost_launches(trace):
        covered = trace.window is None or trace.window[0] <= node.start <= trace.window[1]
        if covered and (step := index_at(spans, starts, node.start)) != NONE:
            row = ops[node.op].row if node.op != NONE and ops[node.op].step == step else NONE
            lost[step].append((row, node.end - starts[step]))
    return lost


def _kernels_by_step(
    trace: Trace,
    owners: list[TracedOp | None],
    spans: list[Span],
    streams: Interned[object],
    launches: Floats,
) -> list[Kernels]:
    """One entry for each step, and a last one for the kernels that fall in none."""
    if not trace.kernels:
        return [NO_KERNELS] * (len(spans) + 1)
    names, starts = Interned[str](), [span.start for span in spans]
    first_launch = min((kernel.correlation for kernel in trace.kernels if kernel.launch), default=0)
    rows: list[int] = []
    for kernel, owner in zip(trace.kernels, owners, strict=True):
        if owner is not None and owner.step != NONE:
            step, op = owner.step, owner.row
        else:
            time = (kernel.launch or kernel).start
            covered = trace.window is None or trace.window[0] <= time <= trace.window[1]
            # The device may still have been busy with work from before the trace began.
            covered &= not 0 < kernel.correlation < first_launch
            step, op = index_at(spans, starts, time) if covered else NONE, NONE
        rows += (
            step % (len(spans) + 1),
            names.number(kernel.name),
            int(kernel.kind),
            op,
            streams.number(kernel.stream),
        )
    step_of, name, kind, op_of, stream = np.array(rows, np.int64).reshape(-1, 5).T
    origins = np.array([*starts, starts[0]]) * trace.timed
    start_us = np.array([kernel.start for kernel in trace.kernels], np.float64) - origins[step_of]
    durations = np.array([kernel.duration for kernel in trace.kernels], np.float64)
    short = tuple(each[:MAX_NAME_LENGTH] for each in names.values)
    everything = Kernels(short, name, kind, op_of, stream, start_us, durations, launches - origins[step_of])
    order = np.argsort(step_of, kind="stable")
    bounds = np.searchsorted(step_of[order], np.arange(1, len(spans) + 1))
    return [everything.take(own) for own in np.split(order, bounds)]
