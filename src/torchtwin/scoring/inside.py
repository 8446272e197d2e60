"""The hook that `compare` puts inside each rank: it checks the first steps, times the next, and records one."""

import sys
import time
from contextlib import ExitStack
from itertools import pairwise
from multiprocessing.util import Finalize
from typing import Any

import psutil
import torch

from torchtwin.agent.eager import force_eager
from torchtwin.agent.link import Link
from torchtwin.agent.steps import StepFinder
from torchtwin.hardware.meters import Consumption, Meter
from torchtwin.recorder.session import Session
from torchtwin.recorder.twin_maker import rank_and_world
from torchtwin.scoring.gate_probe import GateProbe
from torchtwin.scoring.protocol import Phases, RankReport
from torchtwin.standalone.clock import StepClock
from torchtwin.twin import file

# One is recorded and one follows it. Of the rest, four are profiled.
_SESSION_STEPS = 10
_SHORTEST_LOAD_SPAN_S = 0.2  # the system counts CPU time in ticks of 10 ms


def install(link: Link) -> None:
    RankObserver(link, link.settings(Phases))


class RankObserver:
    def __init__(self, link: Link, phases: Phases) -> None:
        self._link, self._phases = link, phases
        self._finder = StepFinder(self, 1, phases.step_on)
        self._probe = GateProbe()
        self._report: RankReport | None = None
        self._completed = self._steps = 0
        self._clock = StepClock(cuda=False)
        self._marks: list[Any] = []
        self._cpu_before = _cpu_seconds()
        self._metering = ExitStack()
        self._used: Consumption | None = None
        self._session: Session | None = None
        self._reported = False
        Finalize(None, self._at_exit, exitpriority=100)

    def boundary(self, completed: int) -> None:
        phases = self._phases
        if self._finder.counts_module_calls and self._finder.may_train_later:
            return
        report, seen = self._own_report(), self._probe.take()
        advanced, self._completed = completed > self._completed, completed
        if not advanced:
            return
        self._steps += 1
        if self._steps <= phases.checked:
            report.checked.append(seen)
        if self._steps >= phases.checked:
            self._probe.close()
        timed = self._steps - phases.checked - phases.untimed
        if timed == 0 and phases.timed:
            self._start_timing()
        if 0 <= timed <= phases.timed:
            self._marks.append(self._clock.mark())
        if timed == phases.timed:
            self._stop_timing()
        if timed >= phases.timed and not self._record(timed - phases.timed):
            self._link.send_last("report", self._conclude())

    def restart(self) -> None:
        self._completed = 0

    def _own_report(self) -> RankReport:
        if self._report is None:
            rank, world_size = rank_and_world()
            joined = torch.distributed.is_available() and torch.distributed.is_initialized()
            self._report = RankReport(rank=rank, world_size=world_size if joined else 1)
        return self._report

    def _start_timing(self) -> None:
        cuda, uuid = torch.cuda.is_initialized(), None
        if cuda:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            uuid = torch.cuda.get_device_properties(torch.cuda.current_device()).uuid
        self._clock, self._cpu_before = StepClock(cuda), _cpu_seconds()
        self._used = self._metering.enter_context(Meter(uuid).measuring())

    def _stop_timing(self) -> None:
        report = self._own_report()
        report.step_ms = [self._clock.elapsed_ms(*pair) for pair in pairwise(self._marks)]
        self._metering.close()
        elapsed, own, busy = (now - then for now, then in zip(_cpu_seconds(), self._cpu_before, strict=True))
        if elapsed >= _SHORTEST_LOAD_SPAN_S:
            report.own_cores, report.busy_cores = own / elapsed, busy / elapsed

    def _record(self, position: int) -> bool:
        """Whether more steps are wanted."""
        if not self._phases.record or position == _SESSION_STEPS:
            return False
        if self._session is None:
            force_eager()
            self._session = Session(0, 1, lambda: self._finder.optimizers)
        self._session.boundary(position, self._finder.input_shapes)
        return not self._session.is_complete

    def _conclude(self) -> RankReport:
        self._reported, report = True, self._own_report()
        if self._used and len(self._marks) > self._phases.timed:
            report.energy_j = self._used.energy_j and self._used.energy_j / self._phases.timed
            report.energy_reason = self._used.reason
        else:
            self._stop_timing()
            unmetered = self._used and self._used.reason
            report.energy_reason = unmetered or "the script ended before its timed steps were over"
        self._finder.close()
        if self._session is not None and self._session.recorded_steps:
            report.twin = file.encode(self._session.twin())
        elif self._session is not None:
            self._session.close()
        report.shortage = self._finder.explain_shortage(self._phases.checked + self._phases.untimed + 1)
        return report

    def _at_exit(self) -> None:
        if (error := getattr(sys, "last_value", None)) is not None:
            if not type(error).__module__.startswith("torch.distributed.elastic"):
                self._link.send("failed", f"{type(error).__name__}: {error}"[:500])
        elif not self._reported and self._finder.saw_anything:
            self._link.send("report", self._conclude())


def _cpu_seconds() -> tuple[float, float, float]:
    """The clock, the CPU time of this process, and that of all."""
    machine = psutil.cpu_times()
    return time.perf_counter(), time.process_time(), machine.user + machine.nice + machine.system
