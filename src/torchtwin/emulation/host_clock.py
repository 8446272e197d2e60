"""Making transfers take their modelled time by the host's clock.

A thread that waits keeps the time itself. A background thread does what nobody waits for: it moves data,
completes futures, and spends the CPU time that the transport would have taken from the script.
"""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter, thread_time

import numpy as np

from torchtwin.emulation.schedule import Schedule, ScheduledTransfer
from torchtwin.emulation.step_log import StepLog
from torchtwin.errors import TorchtwinError
from torchtwin.hardware.clusters import Cluster

_SPIN_S = 200e-6
"""A sleep overshoots by about this much, so the end of a wait is spun."""
_CPU_TICK_S = 1e-3
_LONGEST_NAP_S = 0.5


@dataclass(eq=False, slots=True)
class PendingTransfer:
    """A transfer under way, with all that must be over before it is."""

    scheduled: ScheduledTransfer
    name: str
    move: Callable[[], None] | None = None
    """Writes its results. Whoever gets to it first takes it."""
    moved: bool = True
    unpaid_s: float = 0.0
    paid_at: float = 0.0
    awaited: bool = False
    done_at: float = 0.0
    on_done: Callable[[BaseException | None], None] | None = None

    def is_done(self, now: float) -> bool:
        return self.scheduled.ended is not None and self.moved and self.unpaid_s <= 0 and now >= self.paid_at


class HostClock:
    def __init__(self, cluster: Cluster, on_failure: Callable[[TorchtwinError], None] | None) -> None:
        self.step_log = StepLog()
        self.changed = threading.Condition()
        """Guards the schedule and every pending transfer."""
        self._schedule = Schedule(cluster, self._enter)
        self._tended: dict[PendingTransfer, None] = {}
        self._on_failure = on_failure
        self._failure: TorchtwinError | None = None
        self._thread: threading.Thread | None = None
        self._closed = False

    def launch(self, pending: PendingTransfer) -> None:
        with self.changed:
            self._schedule.add(pending.scheduled)
            self._schedule.advance(perf_counter())
            if self._tended:
                self.changed.notify_all()

    def tend(self, pending: PendingTransfer) -> None:
        """Have the background thread see to it."""
        with self.changed:
            self._tended[pending] = None
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="torchtwin network", daemon=True)
                self._thread.start()
            self.changed.notify_all()

    def release(self, pending: PendingTransfer, ready: float) -> None:
        with self.changed:
            pending.scheduled.ready = ready
            self.changed.notify_all()

    def mark_moved(self, pending: PendingTransfer) -> None:
        with self.changed:
            pending.moved = True
            self._schedule.advance(perf_counter())
            self.changed.notify_all()

    def poll(self, pending: PendingTransfer) -> bool:
        with self.changed:
            self._schedule.advance(now := perf_counter())
            return pending.is_done(now)

    def wait(self, pending: PendingTransfer) -> None:
        with self.changed:
            move, pending.move = pending.move, None
            if pending.unpaid_s > 0:
                # Nothing competes with the transport for the CPU now, so there is no need to spend it.
                pending.paid_at, pending.unpaid_s = perf_counter() + pending.unpaid_s, 0.0
        if move:
            self._move(pending, move)
        with self.changed:
            while True:
                due = self._schedule.advance(now := perf_counter())
                if pending.is_done(now):
                    done, pending.on_done = pending.on_done, None
                    break
                if due == math.inf and pending.moved and pending.scheduled.ended is None:
                    self.fail(
                        f"{pending.name} would wait for ever: in the --peers twin, the other ranks are "
                        "themselves waiting for this one. Capture the twin again from this same script."
                    )
                if self._failure:
                    raise self._failure
                due = min(due, pending.paid_at if pending.paid_at > now else math.inf)
                if due - now > _SPIN_S:
                    self.changed.wait(min(due - now - _SPIN_S, _LONGEST_NAP_S))
        if done:
            done(None)

    def take_step_log(self, now: float) -> StepLog:
        with self.changed:
            self._schedule.advance(now)
            step_log, self.step_log = self.step_log, StepLog()
            return step_log

    def fail(self, message: str) -> TorchtwinError:
        """From now on, every wait raises."""
        error = TorchtwinError(message)
        if self._on_failure:
            self._on_failure(error)
        with self.changed:
            self._failure = self._failure or error
            self.changed.notify_all()
        return error

    def close(self) -> None:
        with self.changed:
            self._closed = True
            self.changed.notify_all()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(timeout=5)

    def _enter(self, scheduled: ScheduledTransfer, started: float, ended: float) -> None:
        self.step_log.transfers.append((started, ended))
        if scheduled.ready and scheduled.ready > scheduled.issued:
            self.step_log.absences.append((scheduled.issued, scheduled.ready))

    def _serve(self) -> None:
        burner, charged_at = _Burner(), thread_time()
        while not self._closed:
            with self.changed:
                due = self._schedule.advance(now := perf_counter())
                # All of this thread's time is the transport's, also what it spends on moving data and waking.
                spent, charged_at = thread_time() - charged_at, thread_time()
                owed = self._charge(spent, now)
                chore = self._next_chore(now)
                if chore is None and owed < _CPU_TICK_S / 20:
                    self.changed.wait(self._nap(now, due))
                    continue
            try:
                chore() if chore else burner.burn(min(owed, _CPU_TICK_S))
            except Exception as error:
                self.fail(f"an emulated collective failed: {error}")

    def _charge(self, spent: float, now: float) -> float:
        """Pay CPU time off, and give what is due by the next tick. A transfer uses it evenly while it runs."""
        owed = 0.0
        for pending in self._tended:
            scheduled = pending.scheduled
            if pending.unpaid_s > 0 and scheduled.started is not None:
                paid = min(spent, pending.unpaid_s)
                spent, pending.unpaid_s = spent - paid, pending.unpaid_s - paid
                if pending.unpaid_s < _CPU_TICK_S / 20:
                    pending.unpaid_s = 0.0
                ahead = max(0.0, 1 - (now + _CPU_TICK_S - scheduled.started) / max(scheduled.alone_s, 1e-9))
                due = pending.unpaid_s - ahead * scheduled.transfer.cpu_s
                # Time goes on while it pays, so it would never rest if it paid every trifle at once.
                owed += due if due > _CPU_TICK_S / 4 or not ahead else 0.0
        return owed

    def _next_chore(self, now: float) -> Callable[[], None] | None:
        for pending in list(self._tended):
            if move := pending.move:
                pending.move = None
                return partial(self._move, pending, move)
            if pending.is_done(now) or self._failure:
                del self._tended[pending]
                done, pending.on_done = pending.on_done, None
                if done:
                    return partial(done, self._failure)
        return None

    def _move(self, pending: PendingTransfer, move: Callable[[], None]) -> None:
        move()
        self.mark_moved(pending)

    def _nap(self, now: float, due: float) -> float | None:
        if not self._tended:
            return None
        for pending in self._tended:
            if pending.unpaid_s > 0 and pending.scheduled.started is not None:
                due = min(due, now + _CPU_TICK_S)
            elif pending.paid_at > now:
                due = min(due, pending.paid_at)
        return min(due - now, _LONGEST_NAP_S)


class _Burner:
    """Spends CPU time in one call that does not hold the interpreter's lock."""

    def __init__(self) -> None:
        self._source, self._target = np.ones((2, 2**17))
        self._element_s = 10e-9

    def burn(self, seconds: float) -> None:
        count = min(max(1024, int(seconds / self._element_s)), len(self._source))
        began = thread_time()
        np.sin(self._source[:count], out=self._target[:count])
        self._element_s = max((thread_time() - began) / count, 1e-10)
