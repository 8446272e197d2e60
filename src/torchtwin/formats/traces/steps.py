"""Cutting a trace into steps."""

from bisect import bisect_right
from typing import NamedTuple

from torchtwin.formats.traces.events import Trace
from torchtwin.formats.traces.names import Role
from torchtwin.formats.traces.outline import Outline, TracedOp
from torchtwin.twin import NONE


class Span(NamedTuple):
    start: float
    end: float
    host_end: float
    """Where a span is stretched to the end of the device's work, the host was done before it."""


def cut_into_steps(trace: Trace, outline: Outline) -> tuple[list[Span], list[list[TracedOp]]]:
    """One for each ProfilerStep that has work in it; failing that, one for all that is covered."""
    ops = outline.ops
    if trace.window is not None:
        ops = [found for found in ops if trace.window[0] <= found.start <= trace.window[1]]
    spans = _marked_spans(trace, outline)
    members = _members(spans, ops)
    if trace.window is not None:
        # An execution trace that begins or ends inside a ProfilerStep marks the step itself.
        everything = _members(spans, outline.ops)
        cut = [len(some) < 0.9 * len(whole) for some, whole in zip(members, everything, strict=True) if some]
        if cut and all(cut):
            members = []
    if not outline.ops:
        starts = [span.start for span in spans]
        busy = {index_at(spans, starts, (kernel.launch or kernel).start) for kernel in trace.kernels}
    else:
        busy = {
            index
            for index, own in enumerate(members)
            if any(found.signature.role < Role.LAUNCH for found in own)
        }
    kept = sorted(busy - {NONE})
    if kept:
        return [spans[index] for index in kept], [members[index] for index in kept]
    return [_whole_span(trace)], [ops]


def index_at(spans: list[Span], starts: list[float], time: float) -> int:
    index = bisect_right(starts, time) - 1
    return index if index >= 0 and time <= spans[index].end else NONE


def _marked_spans(trace: Trace, outline: Outline) -> list[Span]:
    if trace.timed:
        return [Span(node.start, node.end, node.end) for node in outline.steps]
    starts = [node.start for node in outline.steps]
    return [Span(start, end, end) for start, end in zip(starts, [*starts[1:], float("inf")], strict=False)]


def _members(spans: list[Span], ops: list[TracedOp]) -> list[list[TracedOp]]:
    members: list[list[TracedOp]] = [[] for _ in range(len(spans) + 1)]
    starts = [span.start for span in spans]
    for found in ops:
        members[index_at(spans, starts, found.start)].append(found)
    return members[:-1]


def _whole_span(trace: Trace) -> Span:
    """It lasts until the device has finished the work that was launched in it."""
    if trace.window is not None:
        start, end = trace.window
        own = [kernel for kernel in trace.kernels if kernel.launch and start <= kernel.launch.start <= end]
        return Span(start, max([end, *(kernel.start + kernel.duration for kernel in own)]), end)
    # A module's event may have begun long before the profiler did.
    nodes = [node for node in trace.nodes if node.signature.role is not Role.MODULE] or trace.nodes
    starts = [events[0].start for events in (nodes, trace.kernels) if events]
    ends = [node.end for node in nodes] + [kernel.start + kernel.duration for kernel in trace.kernels]
    return Span(min(starts), max(ends), max(ends[: len(nodes)], default=min(starts)))
