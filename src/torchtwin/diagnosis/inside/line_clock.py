"""The host's profile: the time of each of the user's lines, under each stack.

A sampling profiler would do it more cheaply, but Python takes signals only at calls and jumps, and would
blame indexing and arithmetic on the line that follows. So lines are traced, and the tracing is subtracted.
"""

import os
import sys
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import pairwise
from statistics import median_low
from types import CodeType, FrameType
from typing import Any

from torchtwin.diagnosis.inside.loaders import origin_of
from torchtwin.diagnosis.inside.operator_times import time_in_operators
from torchtwin.diagnosis.inside.start import users_file
from torchtwin.diagnosis.protocol import BACKWARD, LOADER, MODULE, OPTIMIZER, Frame
from torchtwin.torch_private.autograd import next_sequence_number
from torchtwin.torch_private.profiler import Events, now_us

_MARKS = {
    "_BaseDataLoaderIter.__next__": LOADER,
    "DataLoader.__iter__": LOADER,
    "_engine_run_backward": BACKWARD,
    "Optimizer.profile_hook_step.<locals>.wrapper": OPTIMIZER,
    "Module._wrapped_call_impl": MODULE,
}
_CALIBRATION_PASSES = 2000
_BETWEEN_READINGS_S = 2e-4
"""Of the thread's CPU time, which takes a system call."""


class _Node:
    __slots__ = ("calls", "children", "events", "file", "is_outer", "line", "parent", "seconds", "waited")

    def __init__(self, parent: "_Node | None", file: str, line: int) -> None:
        self.parent, self.file, self.line = parent, file, line
        self.children: dict[tuple[str, int], _Node] = {}
        self.seconds, self.events, self.calls, self.waited, self.is_outer = 0.0, 0, 0, 0.0, False


class LineClock:
    """Call `start` and `stop` around each step."""

    _root: _Node
    _before_model: float | None
    _previous: Any
    _moments: list[float]

    def __init__(self, libraries: Collection[str] = ()) -> None:
        """`libraries` are files of installed packages, whose lines are timed too."""
        self._libraries, self._read_at = libraries, (0.0, 0.0)
        self._operator_shares: dict[_Node, float] = {}
        self.model_started_us = 0.0
        self._files: dict[CodeType, str | None] = {_exercise.__code__: "<calibration>"}
        self._event_s = self._call_s = 0.0
        self._reset()
        self._calibrate()
        self._reset()

    def start(self, *, note_autograd: bool = False) -> None:
        self._stack, self._current = [], self._root
        frames = [frame for frame in _frames() if self._file_of(frame.f_code) not in (None, *_MARKS.values())]
        for frame in reversed(frames):
            self._stack.append(self._current)
            self._current = self._child(self._current, self._files[frame.f_code] or "", frame.f_lineno)
            frame.f_trace, self._current.is_outer = self._in_frame, frame is not frames[0]
        self._noting, self.model_started_us, self._before_model = note_autograd, 0.0, None
        self._previous, self._last = sys.gettrace(), time.perf_counter()
        self._read_at = self._last, time.thread_time()
        self._moments = [now_us()] if note_autograd else self._moments
        sys.settrace(self._on_call)

    def stop(self) -> float:
        """The step's milliseconds, without the tracing."""
        sys.settrace(self._previous)
        self._charge()
        for frame in _frames():
            frame.f_trace = None
        times = {node: self._corrected(node) for node in self._nodes if node.events or node.seconds}
        if not self._noting:
            self._steps.append((times, self._before_model or 0.0))
            self._waits.append({node: node.waited / node.seconds for node in times if node.waited})
        for node in times:
            node.seconds, node.events, node.calls, node.waited = 0.0, 0, 0, 0.0
        return 1000 * sum(times.values())

    def note_operators(self, events: Events) -> None:
        """Those of the step in which autograd was noted."""
        inside, whole = defaultdict[_Node, float](float), defaultdict[_Node, float](float)
        spans = zip(time_in_operators(events, self._moments).tolist(), pairwise(self._moments), strict=True)
        for (_, node), (inside_us, (start, stop)) in zip(self._autograd, spans, strict=False):
            inside[node] += inside_us
            whole[node] += stop - start
        self._operator_shares = {
            node: inside[node] / time_us for node, time_us in whole.items() if time_us > 0
        }

    def frames(self, backward_shares: Mapping[int, float]) -> tuple[list[Frame], float]:
        """Each line's median, which a busy machine disturbs least; and the time before the first module.

        `backward_shares` divides the backward pass among autograd's sequence numbers.
        """
        steps = self._steps or [({}, 0.0)]
        own = {node: 1000 * median_low(times.get(node, 0) for times, _ in steps) for node in self._nodes}
        backward_ms = sum(ms for node, ms in own.items() if node.file == BACKWARD)
        owed: dict[_Node, float] = defaultdict(float)
        numbers = [number for number, _ in self._autograd]
        for number, share in backward_shares.items():
            if (place := bisect_right(numbers, number)) < len(numbers):
                owed[self._autograd[place][1]] += share * backward_ms
        places = {node: place for place, node in enumerate(self._nodes)}
        frames = [
            Frame(
                places[node.parent] if node.parent else -1,
                node.file,
                node.line,
                own[node],
                owed[node],
                self._operator_shares.get(node, 0.0),
                median_low(each.get(node, 0.0) for each in self._waits or [{}]),
                node.is_outer,
            )
            for node in self._nodes
        ]
        return frames, 1000 * median_low(before for _, before in steps)

    def _reset(self) -> None:
        self._root = self._current = _Node(None, "", 0)
        self._nodes, self._stack = [self._root], list[_Node]()
        self._steps: list[tuple[dict[_Node, float], float]] = []
        self._waits: list[dict[_Node, float]] = []
        self._moments = []
        self._autograd: list[tuple[int, _Node]] = []
        """The sequence number that autograd had reached when a line ended."""
        self._noting, self._last = False, 0.0
        self._before_model = None
        self._previous = None

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        file = self._files.get(frame.f_code, "")
        if file is None or (file == "" and (file := self._file_of(frame.f_code)) is None):
            self._current.calls += 1
            return None
        self._charge()
        is_mark = file[0] == "<" and file != "<calibration>"
        if file is MODULE and self._before_model is None and not self._is_loading():
            self.model_started_us = now_us()
            self._before_model = sum(self._corrected(node) for node in self._nodes if node.events)
        self._stack.append(self._current)
        self._current = self._child(self._current, file, 0 if is_mark else frame.f_lineno)
        if file is LOADER and (origin := origin_of(frame.f_locals["self"])):
            self._current = self._child(self._current, *origin)
        frame.f_trace_lines = not is_mark
        self._last = time.perf_counter()
        return self._in_frame

    def _in_frame(self, frame: FrameType, event: str, _: object) -> Any:
        self._charge()
        if event == "line":
            self._current = self._child(self._stack[-1], self._current.file, frame.f_lineno)
        elif event == "return" and self._stack:
            self._current = self._stack.pop()
        self._last = time.perf_counter()
        return self._in_frame

    def _charge(self) -> None:
        node, now = self._current, time.perf_counter()
        node.seconds += now - self._last
        node.events += 1
        if now - self._read_at[0] > _BETWEEN_READINGS_S:
            (wall, running), self._read_at = self._read_at, (now, time.thread_time())
            node.waited += min(max(now - wall - (self._read_at[1] - running), 0), now - self._last)
        if self._noting:
            self._autograd.append((next_sequence_number(), node))
            self._moments.append(now_us())

    def _child(self, parent: _Node, file: str, line: int) -> _Node:
        child = parent.children.get((file, line))
        if child is None:
            child = parent.children[file, line] = _Node(parent, file, line or 0)
            self._nodes.append(child)
        return child

    def _is_loading(self) -> bool:
        return any(
            LOADER in (node.file, node.parent and node.parent.file) for node in (*self._stack, self._current)
        )

    def _corrected(self, node: _Node) -> float:
        return max(node.seconds - node.events * self._event_s - node.calls * self._call_s, node.seconds / 5)

    def _file_of(self, code: CodeType) -> str | None:
        if code not in self._files:
            real = os.path.realpath(code.co_filename) if self._libraries else None
            library = real if real in self._libraries else None
            self._files[code] = _MARKS.get(code.co_qualname) or users_file(code.co_filename) or library
        return self._files[code]

    def _calibrate(self) -> None:
        def overhead(calls: bool) -> tuple[float, int]:
            began = time.perf_counter()
            _exercise(calls)
            plain = time.perf_counter() - began
            self._reset()
            self._last = time.perf_counter()
            previous = sys.gettrace()
            sys.settrace(self._on_call)
            _exercise(calls)
            sys.settrace(previous)
            return sum(node.seconds for node in self._nodes) - plain, sum(node.events for node in self._nodes)

        lines, events = sorted(overhead(False) for _ in range(5))[1]
        with_calls, _ = sorted(overhead(True) for _ in range(5))[1]
        self._event_s = max(lines, 0) / events
        self._call_s = max(with_calls - lines, 0) / _CALIBRATION_PASSES


def _exercise(calls: bool) -> None:
    for _ in range(_CALIBRATION_PASSES):
        _ = calls and _nothing()


def _nothing() -> bool:
    return False


def _frames() -> list[FrameType]:
    frames: list[FrameType] = [sys._getframe(1)]
    while frames[-1].f_back is not None:
        frames.append(frames[-1].f_back)
    return frames
