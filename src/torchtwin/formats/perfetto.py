"""A twin's timeline as a Perfetto trace: a process for each rank, with a track for each thread and stream."""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache, partial
from heapq import heappop, heappush
from itertools import count
from typing import BinaryIO, NamedTuple

import numpy as np

from torchtwin import progress
from torchtwin.formats.schemas import perfetto_pb2
from torchtwin.twin import NONE, Floats, Phase, Program, Rank, Step, Twin
from torchtwin.twin.builder import as_text
from torchtwin.twin.redaction import redacted

_BEGIN, _END = 1, 2
_PACKETS_HELD = 4096
_UNTIMED_OP_US = 1.0
_MOST_TENSORS_LISTED = 16


class _Slice(NamedTuple):
    start_us: float
    end_us: float
    name: str
    category: str
    notes: dict[str, str] | None = None
    flows: Sequence[int] = ()
    depth: int = 0


def write_perfetto(twin: Twin, stream: BinaryIO) -> None:
    """Every step of every rank. An op with no time is drawn one microsecond long."""
    twin = redacted(twin)
    starts = [step.start_us for rank in twin.ranks for step in rank.steps if step.start_us is not None]
    firsts = [
        float(kernels.start_us.min(initial=0))
        for rank in twin.ranks
        for kernels in (rank.outside_kernels, rank.steps[0].kernels)
    ]
    writer = _Writer(stream, min(starts, default=0.0), -min(firsts))
    for done, rank in enumerate(twin.ranks):
        progress.report("writing the timeline", done, len(twin.ranks))
        writer.add_rank(rank)


class _Writer:
    def __init__(self, stream: BinaryIO, origin_us: float, lead_us: float) -> None:
        self._stream, self._origin_us, self._lead_us = stream, origin_us, lead_us
        self._numbers = count(1)

    def add_rank(self, rank: Rank) -> None:
        steps: list[_Slice] = []
        threads: dict[int, list[_Slice]] = {}
        streams: dict[int, list[_Slice]] = {}
        for number, step in enumerate(rank.steps):
            start = steps[-1].end_us if steps else self._lead_us
            if step.start_us is not None:
                start = max(start, step.start_us - self._origin_us + self._lead_us)
            starts, ends = (start + times for times in _op_times(step))
            flows = [next(self._numbers) if op != NONE else 0 for op in step.kernels.op.tolist()]
            _add_ops(step, starts, ends, flows, threads)
            for index, flow in enumerate(flows):
                _add_kernel(step, index, start, flow, streams)
            end = max(start + (step.step_ms or 0) * 1000, float(ends.max(initial=start)))
            steps.append(_Slice(start, end, f"step {number}", "step"))
        outside = Step(rank.steps[0].program, kernels=rank.outside_kernels)
        for index in range(len(outside.kernels)):
            _add_kernel(outside, index, steps[0].start_us, 0, streams)

        # Perfetto keeps process and thread 0 for the idle task, and wants a thread's id to be its own.
        pid, process = rank.rank + 1, next(self._numbers)
        self._write([{"track": {"uuid": process, "process": {"pid": pid, "name": f"rank {rank.rank}"}}}])
        self._add_track({"name": "steps", "parent": process}, steps)
        for thread, slices in sorted(threads.items()):
            tid = (1 << 21) + next(self._numbers) % (1 << 30)
            self._add_track({"thread": {"pid": pid, "tid": tid, "name": f"thread {thread}"}}, slices)
        for stream, slices in sorted(streams.items()):
            for lane in _lanes(slices):
                self._add_track({"name": f"stream {stream}", "parent": process}, lane)

    def _add_track(self, description: dict[str, object], slices: list[_Slice]) -> None:
        """The slices come in the order in which they begin, and an inner one after the one around it."""
        track = next(self._numbers)
        packets: list[dict[str, object]] = [{"track": {"uuid": track, **description}}]
        open_ends: list[int] = []
        now = 0
        for piece in [*slices, None]:
            start = max(now, _nanoseconds(piece.start_us)) if piece else 1 << 63
            while len(open_ends) > (piece.depth if piece else 0):
                now = max(now, min(open_ends.pop(), start))
                packets.append({"timestamp": now, "event": {"type": _END, "track": track}})
            if piece:
                now = start
                open_ends.append(_nanoseconds(piece.end_us))
                packets.append({"timestamp": now, "event": _begin(piece, track)})
            if len(packets) >= _PACKETS_HELD:
                self._write(packets)
                packets.clear()
        self._write(packets)

    def _write(self, packets: Iterable[dict[str, object]]) -> None:
        # Traces that follow one another in a file are one trace.
        self._stream.write(
            perfetto_pb2.Trace(packet=[{"sequence": 1, **packet} for packet in packets]).SerializeToString()
        )


def _begin(piece: _Slice, track: int) -> dict[str, object]:
    notes = [{"name": name, "value": as_text(value)} for name, value in (piece.notes or {}).items()]
    flows = {"flows" if piece.category == "op" else "ending_flows": piece.flows}
    return {
        "type": _BEGIN,
        "track": track,
        "name": as_text(piece.name),
        "categories": [piece.category],
        "notes": notes,
        **flows,
    }


def _nanoseconds(time_us: float) -> int:
    return round(min(time_us * 1000, 2.0**62)) if time_us > 0 else 0


def _op_times(step: Step) -> tuple[Floats, Floats]:
    starts: Floats
    if step.host is None:
        starts = np.arange(len(step.program), dtype=np.float64) * _UNTIMED_OP_US
        return starts, starts + _UNTIMED_OP_US
    starts = step.host.start_us
    ends = starts + np.nan_to_num(step.host.duration_us)
    # An op that was not timed sits where the one before it ended.
    starts = np.where(np.isnan(starts), np.maximum.accumulate(np.nan_to_num(ends)), starts)
    return starts, starts + np.nan_to_num(step.host.duration_us)


def _add_ops(
    step: Step, starts: Floats, ends: Floats, flows: list[int], threads: dict[int, list[_Slice]]
) -> None:
    """A scope lasts from its first op to the last that follows without a break."""
    program, launched = step.program, dict[int, list[int]]()
    for op, flow in zip(step.kernels.op.tolist(), flows, strict=True):
        launched.setdefault(op, []).append(flow)
    notes_of = cache(partial(_notes, program))
    chain_of = lru_cache(256)(lambda scope: _chain(program, scope))
    open_scopes: dict[int, list[tuple[int, int]]] = {}
    rows = zip(program.table.ops.tolist(), starts.tolist(), ends.tolist(), strict=True)
    for index, ((call, scope, source, thread, _, phase), start, end) in enumerate(rows):
        slices, stack, chain = (
            threads.setdefault(thread, []),
            open_scopes.setdefault(thread, []),
            chain_of(scope),
        )
        shared = min(len(stack), len(chain))
        while shared and stack[shared - 1][0] != chain[shared - 1]:
            shared -= 1
        _close_scopes(stack, shared, slices)
        for number in chain[shared:]:
            stack.append((number, len(slices)))
            slices.append(
                _Slice(
                    start, end, program.scopes[number].name, program.scopes[number].kind, depth=len(stack) - 1
                )
            )
        notes = notes_of(call, phase, source)
        slices.append(
            _Slice(start, end, program.calls[call].name, "op", notes, launched.get(index, ()), len(stack))
        )
    for thread, stack in open_scopes.items():
        _close_scopes(stack, 0, threads[thread])


def _close_scopes(stack: list[tuple[int, int]], kept: int, slices: list[_Slice]) -> None:
    """All but the outermost `kept` end with the latest op."""
    while len(stack) > kept:
        at = stack.pop()[1]
        slices[at] = slices[at]._replace(end_us=slices[-1].end_us)


def _chain(program: Program, scope: int) -> list[int]:
    chain = []
    while scope != NONE:
        chain.append(scope)
        scope = program.scopes[scope].parent
    return chain[::-1]


def _notes(program: Program, call: int, phase: int, source: int) -> dict[str, str]:
    sides = {"inputs": program.calls[call].input_tensors, "outputs": program.calls[call].output_tensors}
    notes = {
        side: ", ".join(map(str, specs[:_MOST_TENSORS_LISTED])) + ", …" * (len(specs) > _MOST_TENSORS_LISTED)
        for side, specs in sides.items()
        if specs
    }
    notes["phase"] = Phase(phase).name.lower()
    if source != NONE:
        notes["source"] = f"{program.sources[source].file}:{program.sources[source].line}"
    return notes


def _add_kernel(
    step: Step, index: int, offset_us: float, flow: int, streams: dict[int, list[_Slice]]
) -> None:
    kernel = step.kernels[index]
    start = offset_us + kernel.start_us
    piece = _Slice(
        start, start + kernel.duration_us, kernel.name, kernel.kind.name.lower(), None, (flow,) * bool(flow)
    )
    streams.setdefault(kernel.stream, []).append(piece)


def _lanes(slices: list[_Slice]) -> list[list[_Slice]]:
    """Kernels of one stream can overlap, as those of a graph do, and slices of one track cannot."""
    lanes: list[list[_Slice]] = []
    free_from: list[tuple[int, int]] = []
    for piece in sorted(slices, key=lambda piece: piece.start_us):
        if free_from and free_from[0][0] <= _nanoseconds(piece.start_us):
            lane = heappop(free_from)[1]
        else:
            lane = len(lanes)
            lanes.append([])
        lanes[lane].append(piece)
        heappush(free_from, (_nanoseconds(piece.end_us), lane))
    return lanes
