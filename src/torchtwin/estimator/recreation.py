"""A step that was timed on a GPU, as a schedule: its ops, its kernels and the waits between them.

No kernel is told when to start. That follows from the host's pace, the streams and the waits, as on any target.

- The host: keeps its recorded pace, with the profiler's overhead, less the time that it was blocked in a
  synchronisation, a copy or a full launch queue. `--host-us` replaces it.
- A stream waits for another: where the trace says so; where a launch follows `cudaStreamWaitEvent`; and where a
  kernel started late, just as another ended. Kernels that overlapped never wait for each other.
- The host waits: for the stream or device that it named, or else for the kernel that ended as the call returned.
- A lost kernel: takes the time of the same call elsewhere in the step, or else is priced from its shapes. A hole in
  a CUDA graph is taken for lost kernels of that length. If what is still unknown could fill 2% of the step, the
  estimate is refused. `show` gives no `device_busy_ms`.
"""

from typing import NamedTuple

import numpy as np

from torchtwin.errors import Notice
from torchtwin.estimator.host_waits import HostWaits
from torchtwin.estimator.launch_order import LaunchOrder
from torchtwin.estimator.recorded import communicates, traced_of
from torchtwin.estimator.simulator import Action, Schedule
from torchtwin.ops import WAIT
from torchtwin.twin import NONE, Floats, Ints, Twin

_STARTS_AFRESH_US = 100.0
_WELL_RECREATED_PERCENT = 5.0
# The order of the rows that belong to one op, and of those that belong to one kernel.
_BEFORE, _OWN, _AFTER, _LAST = range(4)


class SelfCheck(NamedTuple):
    """The fields of an estimate that say how well the recorded step was understood."""

    recorded_step_ms: float | None = None
    recreated_step_ms: float | None = None
    self_check_error_percent: float | None = None

    @classmethod
    def of(cls, recorded_ms: float, recreated_ms: float) -> "SelfCheck":
        return cls(recorded_ms, recreated_ms, 100 * (recreated_ms / recorded_ms - 1))

    def warnings(self) -> list[Notice]:
        if abs(self.self_check_error_percent or 0) <= _WELL_RECREATED_PERCENT:
            return []
        text = (
            f"With its own kernel times, the simulated step is off the recorded one by "
            f"{self.self_check_error_percent:+.0f}%: the recording does not show everything that it waited for. "
            "Trust the difference between two targets more than either time."
        )
        return [Notice("poorly-recreated", text)]


class Recreation(NamedTuple):
    """Arrays have an entry for each row of the schedule."""

    schedule: Schedule
    """With the recorded time of every kernel."""
    op: Ints
    kernel: Ints
    """A row is an op's, or a kernel's, or else NONE in both."""
    kernel_us: Floats
    gap_us: float


class _Row(NamedTuple):
    after_op: int
    kernel_before: float
    """Among the rows of that op: -1 for its own, or else a kernel's place in the launch order."""
    part: int
    action: Action
    stream: int
    event: int


def recreate(twin: Twin, issued: Schedule, keep_pace: bool) -> Recreation:
    """`issued` has a row for each op of the twin's one step. `keep_pace` replaces its host times by a trace's."""
    step = twin.ranks[0].steps[0]
    traced = traced_of(twin, step)
    order = LaunchOrder(step, from_trace=twin.origin != "capture")
    rows = _Rows(order, issued)
    rows.add_collectives()
    for kernel, awaited in sorted(order.inferred_waits()):
        rows.add_stream_wait(kernel, awaited)
    host = HostWaits(order, issued, traced) if traced and order.timed else None
    rows.add_host_waits(host)
    for stream in order.held_by_the_step_before(traced.backlog_us) if traced and order.timed else ():
        rows.add_wait_for_the_end(stream)

    ops, kernels = np.arange(len(issued.action)), np.arange(len(order.index))
    added = np.array([*rows.added, (len(ops), 0, _LAST, Action.NONE, 0, NONE)], np.float64).T
    after_op = np.concatenate([ops, order.after, added[0]])
    before = np.concatenate([np.full(len(ops), -1), kernels, added[1]])
    sequence = np.lexsort((np.append(np.full(len(ops) + len(kernels), _OWN), added[2]), before, after_op))

    def column(
        of_ops: np.ndarray | float, of_kernels: np.ndarray | float, others: np.ndarray | float
    ) -> Floats:
        parts = zip((of_ops, of_kernels, others), (ops, kernels, added[0]), strict=True)
        return np.concatenate([np.broadcast_to(values, len(like)) for values, like in parts])[sequence]

    host_us = column(issued.host_us, 0, 0)
    if traced and host and keep_pace:
        # An op that only takes the host's time has that in its own row.
        alone = (rows.action == Action.NONE) & ~np.isin(ops, order.after)
        until_us = np.minimum(order.op_end_us, np.append(order.op_issue_us[1:], np.inf))
        moments = column(np.where(alone, until_us, order.op_issue_us), order.launch_us, 0.0)
        moments[-1] = traced.host_end_us
        host_us = np.diff(host.own_time_us(np.maximum.accumulate(np.append(0, moments))))
    # A step that began on an idle device and ended on a busy one did not overlap with its neighbours.
    drains = issued.drains or bool(
        traced and traced.backlog_us < _STARTS_AFRESH_US and order.end_us.max() > traced.host_end_us
    )
    schedule = Schedule(
        column(rows.action, Action.LAUNCH, added[3]).astype(np.int64),
        column(rows.stream, order.stream, added[4]).astype(np.int64),
        column(rows.event, NONE, added[5]).astype(np.int64),
        np.maximum(host_us, 0),
        column(0.0, order.held_us + order.gap_us, 0.0),
        drains,
    )
    kernel_us = column(0.0, order.held_us, 0.0)
    op, of_kernel = column(ops, NONE, NONE).astype(np.int64), column(NONE, order.index, NONE).astype(np.int64)
    return Recreation(schedule, op, of_kernel, kernel_us, order.gap_us)


class _Rows:
    """What the ops' own rows do, and the rows that are added for events and waits."""

    def __init__(self, order: LaunchOrder, issued: Schedule) -> None:
        self._order, table = order, order.step.program.table
        self.action = np.where(issued.action == Action.LAUNCH, Action.NONE, issued.action)
        self.stream, self.event = issued.stream.copy(), issued.event.copy()
        self.added: list[_Row] = []
        self._handle = np.append(table.column("tensor"), NONE)[table.bounds[1:] - 1]
        self._first_event = int(table.column("tensor").max(initial=0)) + 1
        self._marked: set[int] = set()
        self._first_call: dict[int, int] = {}
        """For the first kernel of a collective, the first op of its batch."""

    def add_collectives(self) -> None:
        """A transfer runs on the stream of its kernel, which is left with nothing to do but wait for it."""
        order, program = self._order, self._order.step.program
        kernels_of: dict[int, list[int]] = {}
        for kernel in np.flatnonzero(communicates(order.kernels)).tolist():
            kernels_of.setdefault(int(order.kernels.op[kernel]), []).append(kernel)
        blocks = program.of_each_op(lambda call: bool(call.collective and call.collective.blocking))
        ends: dict[int, int] = {}
        for op in np.flatnonzero(order.holder != NONE).tolist():
            own, handle, stream = (
                kernels_of[int(order.holder[op])],
                int(self._handle[op]),
                int(self.stream[op]),
            )
            first, last = own[0], own[-1]
            ends[handle], self.stream[op] = last, order.stream[first]
            if self._first_call.setdefault(first, op) == op:
                made_by = order.around(stream, order.launched_by(op))[0]
                if made_by != NONE and stream != order.stream[first] and order.may_follow(first, made_by):
                    self.add_stream_wait(first, made_by)
            self._at_kernel(first, _BEFORE, Action.STREAM_WAITS_FOR_EVENT, handle)
            self._at_kernel(last, _AFTER, Action.RECORD_EVENT, handle)
            if blocks[op] and order.may_follow(order.around(stream, last + 1)[1], last):
                self._at_kernel(last, _LAST, Action.STREAM_WAITS_FOR_EVENT, handle, stream)
        for op in np.flatnonzero(program.of_each_op(lambda call: call.name == WAIT.name)).tolist():
            if (last := ends.get(int(self._handle[op]), NONE)) != NONE:
                following = order.around(int(self.stream[op]), order.launched_by(op))[1]
                holds = order.may_follow(following, last)
                self.action[op] = Action.STREAM_WAITS_FOR_EVENT if holds else Action.NONE

    def add_stream_wait(self, kernel: int, awaited: int) -> None:
        order, action = self._order, Action.STREAM_WAITS_FOR_EVENT
        if (op := self._first_call.get(kernel)) is not None and order.after[awaited] < op:
            self.added.append(_Row(op, -1, _BEFORE, action, int(order.stream[kernel]), self._end_of(awaited)))
        else:
            self._at_kernel(kernel, _BEFORE, action, self._end_of(awaited))

    def add_wait_for_the_end(self, stream: int) -> None:
        """So that the next step waits for this one as this one did for the last."""
        event = self._end_of(int(self._order.end_us.argmax()))
        self.added.append(_Row(len(self.action), 0, _OWN, Action.STREAM_WAITS_FOR_EVENT, stream, event))

    def add_host_waits(self, traced: HostWaits | None) -> None:
        """An op that waits does so after its own launches."""
        self.action[traced.refuted if traced else []] = Action.NONE
        program = self._order.step.program
        works = program.of_each_op(lambda call: not call.name.startswith("cuda::"))
        for op in np.flatnonzero((self.action == Action.HOST_WAITS_FOR_STREAM) & works).tolist():
            self.added.append(_Row(op, np.inf, _OWN, Action.HOST_WAITS_FOR_STREAM, self.stream[op], NONE))
            self.action[op] = Action.NONE
        for op, kernel in traced.waits if traced else ():
            event, stream = self._end_of(kernel), int(self._order.stream[kernel])
            if op == NONE:
                self._at_kernel(kernel, _LAST, Action.HOST_WAITS_FOR_EVENT, event)
            else:
                self.added.append(_Row(op, np.inf, _OWN, Action.HOST_WAITS_FOR_EVENT, stream, event))

    def _end_of(self, kernel: int) -> int:
        if kernel not in self._marked:
            self._marked.add(kernel)
            self._at_kernel(kernel, _AFTER, Action.RECORD_EVENT, self._first_event + kernel)
        return self._first_event + kernel

    def _at_kernel(
        self, kernel: int, part: int, action: Action, event: int, stream: int | None = None
    ) -> None:
        stream = int(self._order.stream[kernel]) if stream is None else stream
        self.added.append(_Row(int(self._order.after[kernel]), kernel, part, action, stream, event))
