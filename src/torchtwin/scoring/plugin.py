"""The plug-in of `compare`. In each rank it checks the first steps, times the next, and records one."""

import time
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import psutil
import torch

from torchtwin.agent.eager import force_eager
from torchtwin.agent.link import Link
from torchtwin.agent.plan import Plan
from torchtwin.agent.plugin import Plugin, has_ranks, rank_and_world
from torchtwin.agent.steps import Boundary, Change
from torchtwin.agent.torch_hooks import gpu_in_use
from torchtwin.hardware.meters import Consumption, Meter
from torchtwin.recorder.session import Session
from torchtwin.replayer.runtime.clock import StepClock
from torchtwin.scoring.gate_probe import GateProbe
from torchtwin.scoring.protocol import Phases, RankReport
from torchtwin.twin import file

# One is recorded and one follows it. Of the rest, four are profiled.
_SESSION_STEPS = 10
_SHORTEST_LOAD_SPAN_S = 0.2  # the system counts CPU time in ticks of 10 ms


class RankObserver(Plugin):
    def __init__(self, link: Link, plan: Plan) -> None:
        super().__init__(link, plan)
        self._phases = link.read("settings", Phases)
        self._probe = GateProbe()
        self._report: RankReport | None = None
        self._completed = self._steps = 0
        self._clock = StepClock(cuda=False)
        self._marks: list[Any] = []
        self._cpu_before = _cpu_seconds()
        self._metering = ExitStack()
        self._used: Consumption | None = None
        self._session: Session | None = None

    def boundary(self, step: Boundary) -> None:
        phases = self._phases
        if self.steps.counts_module_calls and self.steps.expects_training:
            return
        report, seen = self._own_report(), self._probe.take()
        advanced, self._completed = step.completed > self._completed, step.completed
        if not advanced:
            return
        self._steps += 1
        if self._steps <= phases.checked and len(report.checked) < phases.checked:
            report.checked.append(seen)
        if self._steps >= phases.checked:
            self._probe.close()
        timed = self._steps - phases.checked - phases.untimed
        if timed == 0 and phases.timed:
            self._start_timing()
        if 0 <= timed <= phases.timed:
            self._marks.append(self._clock.mark())
            report.typical += [step.typical] * (timed > 0)
        if timed == phases.timed:
            self._stop_timing()
        if timed >= phases.timed and not self._record(timed - phases.timed, step):
            self.link.send_last("report", self._conclude())

    def restart(self, change: Change) -> None:
        if change == "training":
            self._completed = 0
        elif change == "cycle" and self._session is None and self._marks:  # those were parts of a step
            self._metering.close()
            self._steps, self._marks = self._phases.checked + self._phases.untimed - 1, []
            self._own_report().typical = []

    def _own_report(self) -> RankReport:
        if self._report is None:
            rank, world_size = rank_and_world()
            self._report = RankReport(rank=rank, world_size=world_size if has_ranks() else 1)
        return self._report

    def _start_timing(self) -> None:
        gpu, uuid = gpu_in_use(), None
        if gpu is not None:
            torch.cuda.synchronize(gpu)
            uuid = torch.cuda.get_device_properties(gpu).uuid
        self._clock, self._cpu_before = StepClock(gpu is not None, gpu), _cpu_seconds()
        self._used = self._metering.enter_context(Meter(uuid).measuring())

    def _stop_timing(self) -> None:
        report = self._own_report()
        report.step_ms = [self._clock.elapsed_ms(*pair) for pair in pairwise(self._marks)]
        self._metering.close()
        elapsed, own, busy = (now - then for now, then in zip(_cpu_seconds(), self._cpu_before, strict=True))
        if elapsed >= _SHORTEST_LOAD_SPAN_S:
            report.own_cores, report.busy_cores = own / elapsed, busy / elapsed

    def _record(self, position: int, step: Boundary) -> bool:
        """Whether more steps are wanted."""
        if not self._phases.record or position == _SESSION_STEPS:
            return False
        if self._session is None:
            force_eager()
            self._session = Session(0, 1, lambda: self.steps.optimizers)
        self._session.boundary(step)
        return True  # even if the session is complete: all ranks must stop together

    def _conclude(self) -> RankReport:
        report = self._own_report()
        if self._used and len(self._marks) > self._phases.timed:
            report.energy_j = self._used.energy_j and self._used.energy_j / self._phases.timed
            remedy = ". Raise steps in the suite" * self._used.was_too_short
            report.energy_reason = self._used.reason and self._used.reason + remedy
        else:
            self._stop_timing()
            unmetered = self._used and self._used.reason
            report.energy_reason = unmetered or "the script ended before its timed steps were over"
        self.steps.close()
        if self._session is not None:
            self._session.close()
            report.twin = file.encode(self._session.twin()) if self._session.recorded else None
        report.census = self.steps.census()
        return report

    def finish(self, *, failed: bool) -> None:
        if not failed and self.steps.census().saw_anything:
            self.link.send("report", self._conclude())


def _cpu_seconds() -> tuple[float, float, float]:
    """The clock, the CPU time of this process, and that of all."""
    machine = psutil.cpu_times()
    return time.perf_counter(), time.process_time(), machine.user + machine.nice + machine.system
