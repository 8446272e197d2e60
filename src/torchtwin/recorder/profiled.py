"""A recorded step's timings, from profiled steps that ran without the recorder."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchtwin.agent.operator_level import WAIT_TENSOR
from torchtwin.probes.alignment import align, is_operator, match_key, operators_among
from torchtwin.probes.profiler import Events, HostEvent
from torchtwin.recorder.tape import Entry
from torchtwin.twin.builder import Interned
from torchtwin.twin.columns import Floats
from torchtwin.twin.program import NONE
from torchtwin.twin.timings import Kernel, KernelKind, Kernels, UnseenWork

_SHORTEST_UNSEEN_US = 100
"""A missed operator that is quicker than this is just host time."""
_LONGEST_PYTHON_US = 500
"""A longer stretch with no operator, inside a custom autograd function, is taken for a native kernel."""


class ProfiledStep(NamedTuple):
    events: Events
    start_us: float
    end_us: float

    def within(self, events: Sequence[HostEvent]) -> list[HostEvent]:
        return [event for event in events if self.start_us <= event.start_us < self.end_us]


@dataclass
class Measurement:
    """One profiled step, laid over the recorded ops. Durations and gaps have one entry more, for the tail."""

    start_us: Floats
    duration_us: Floats
    """NaN for an op that the profile does not show."""
    gap_us: Floats
    events_inside: Floats
    """How many events the profiler wrote during each op, and so how much of its overhead fell there."""
    events_before: Floats
    in_place: set[int]
    """Ops that were recorded out of place, but run in place when nothing is recording."""
    kernels: Kernels
    unseen: list[UnseenWork]
    matched_share: float


def measure(entries: Sequence[Entry], step: ProfiledStep) -> Measurement:
    roots = _on_the_scripts_threads(step.within(step.events.roots))
    operators = sorted(operators_among(roots), key=lambda event: event.start_us)
    visible = [(index, entry.dispatched_as[0]) for index, entry in enumerate(entries) if entry.dispatched_as]
    pairs = align([match_key(name) for _, name in visible], [match_key(event.name) for event in operators])
    matched = {visible[i][0]: operators[j] for i, j in pairs}

    rows = np.array([*matched, len(entries)])
    starts = np.array([*(event.start_us for event in matched.values()), step.end_us])
    ends = np.array([*(event.end_us for event in matched.values()), step.end_us])
    previous_ends = np.maximum.accumulate(np.concatenate(([step.start_us], ends[:-1])))
    gaps = np.maximum(starts - previous_ends, 0)
    event_starts = np.array([event.start_us for event in step.within(step.events.host)])
    first, past = np.searchsorted(event_starts, starts), np.searchsorted(event_starts, ends)

    columns = np.zeros((5, len(entries) + 1))
    columns[1] = np.nan
    columns[:, rows] = (
        starts - step.start_us,
        ends - starts,
        gaps,
        np.maximum(past - first - 0.5, 0),
        np.maximum(first - np.concatenate(([0], past[:-1])), 0) + 0.5,
    )
    start_us, duration_us, gap_us, inside, before = columns
    unmatched = set(operators) - set(matched.values())
    waits = _move_waits_out_of_gaps(entries, step, unmatched, rows, previous_ends, duration_us, gap_us)
    edges = np.maximum.accumulate(np.array(waits).ravel())
    unmatched = {event for event in unmatched if not np.searchsorted(edges, event.start_us, side="right") % 2}
    return Measurement(
        np.maximum.accumulate(start_us)[:-1],
        duration_us,
        gap_us,
        inside,
        before,
        {
            i
            for i, event in matched.items()
            if event.name.endswith("_") and event.name != entries[i].call.name
        },
        _kernels(matched, step),
        _unseen(roots, unmatched),
        2 * len(pairs) / max(len(visible) + len(pairs) + len(unmatched), 1),
    )


def _on_the_scripts_threads(roots: list[HostEvent]) -> list[HostEvent]:
    """The thread that drives the step and autograd's, but not those on which gloo runs a collective."""
    own = {event.thread for event in roots if event.name.startswith(("autograd::engine::", "c10d::"))}
    communicates = any(event.name.startswith(("c10d::", "_c10d")) for event in roots)
    return [event for event in roots if event.thread in own] if own and communicates else roots


def _move_waits_out_of_gaps(
    entries: Sequence[Entry],
    step: ProfiledStep,
    unmatched: set[HostEvent],
    rows: np.typing.NDArray[np.int64],
    gap_starts: Floats,
    duration_us: Floats,
    gap_us: Floats,
) -> list[tuple[float, float]]:
    """Time blocked on a peer or on the device is not host work. It goes to the op that waited.

    Returns when each wait began and ended.
    """
    waits = []
    gloo = [event for event in step.within(step.events.host) if event.name.startswith(("gloo:", WAIT_TENSOR))]
    transfer_ends = np.sort([event.end_us for event in (*gloo, *unmatched)] if gloo else [])
    device_waits = np.array(sorted(step.events.device_waits)).reshape(-1, 2)
    wait_starts, latest_ends = device_waits[:, 0].copy(), np.maximum.accumulate(device_waits[:, 1])
    for index, entry in enumerate(entries):
        collective = entry.call.collective
        if not (
            (collective and collective.blocking) or "wait" in entry.call.name or "::sync" in entry.call.name
        ):
            continue
        following = np.searchsorted(rows, index, side="right")
        row, start = rows[following], gap_starts[following]
        stop = start + gap_us[row]
        near = device_waits[np.searchsorted(latest_ends, start) : np.searchsorted(wait_starts, stop)]
        blocked = np.clip(near, start, stop) @ (-1, 1)
        waited = float(blocked.sum())
        if len(transfer_ends) and entry.call.name.startswith("c10d::"):
            # A transfer's event may close a little after its waiter has woken.
            ended = transfer_ends[slice(*np.searchsorted(transfer_ends, (start, stop + 1000), side="right"))]
            waited = min(ended[-1], stop) - start if len(ended) else 0.0
        gap_us[row] -= min(waited, gap_us[row])
        gap_starts[following] += waited
        waits.append((start, start + waited))
        duration_us[index] = np.nan_to_num(duration_us[index]) + waited
    return waits


def _kernels(matched: dict[int, HostEvent], step: ProfiledStep) -> Kernels:
    owners = {kernel: index for index, event in matched.items() for kernel in event.all_kernels()}
    launched = {kernel for event in step.within(step.events.host) for kernel in event.kernels}
    with_launch = {kernel for event in step.events.host for kernel in event.kernels}
    own = [
        kernel
        for kernel in step.events.device
        if kernel in launched
        or (kernel not in with_launch and step.start_us <= kernel.start_us < step.end_us)
    ]
    busiest = Counter(kernel.stream for kernel in own).most_common()
    streams = Interned(stream for stream, _ in busiest)
    return Kernels.of(
        Kernel(
            kernel.name,
            _kind_of(kernel.name),
            owners.get(kernel, NONE),
            streams.number(kernel.stream),
            kernel.start_us - step.start_us,
            kernel.duration_us,
        )
        for kernel in sorted(own, key=lambda kernel: kernel.start_us)
    )


def _kind_of(name: str) -> KernelKind:
    if name.startswith(("Memcpy", "Memset")):
        return KernelKind.COPY if name.startswith("Memcpy") else KernelKind.MEMSET
    return KernelKind.COMMUNICATION if name.startswith(("nccl", "rccl")) else KernelKind.COMPUTE


def _unseen(roots: list[HostEvent], unmatched: set[HostEvent]) -> list[UnseenWork]:
    """Operators that the recorder missed, and native code called from custom autograd functions."""
    times = defaultdict(list)
    found = [(event.name, event.end_us - event.start_us) for event in unmatched]
    for name, time_us in [*found, *_time_in_functions(roots)]:
        if time_us >= _SHORTEST_UNSEEN_US:
            times[name].append(time_us)
    return [UnseenWork(name, len(each), sum(each)) for name, each in sorted(times.items())]


def _time_in_functions(events: list[HostEvent]) -> Iterator[tuple[str, float]]:
    for event in events:
        if is_operator(event):
            continue
        yield from _time_in_functions(event.children)
        if event.name.isidentifier() and not event.name[-1].isdigit():  # built-in nodes end in a digit
            starts = [*(child.start_us for child in event.children), event.end_us]
            ends = [event.start_us, *(child.end_us for child in event.children)]
            longest = max(start - end for start, end in zip(starts, ends, strict=True))
            yield from [(event.name, longest)] if longest > _LONGEST_PYTHON_US else []
