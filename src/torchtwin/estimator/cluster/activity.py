"""What a simulated rank did when: its kernels and transfers, where its time went, and the power it drew."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from torchtwin.estimator.cluster.job import Simulated
from torchtwin.estimator.cluster.script import Script
from torchtwin.estimator.power import power_over_time
from torchtwin.estimator.timeline import Timeline
from torchtwin.twin.columns import Floats


class Split(NamedTuple):
    """The parts of a step, in microseconds. Each leaves out what the ones before it cover."""

    compute: float
    exposed: float
    """A transfer is under way."""
    waiting: float
    """Another rank has yet to reach a transfer, or the slowest device has yet to catch up."""
    idle: float
    """The host is behind, or the rank is done before the others."""


@dataclass(frozen=True, eq=False)
class Activity:
    """Times are on the simulation's clock. Arrays have an entry for each op of the script."""

    script: Script
    step_us: float
    issued_us: Floats
    started_us: Floats
    """When its kernels begin."""
    reached_us: Floats
    """This and the next two have an entry for each transfer."""
    opened_us: Floats
    closed_us: Floats

    @classmethod
    def of(cls, simulated: Simulated, cohort: int) -> "Activity":
        script, run = simulated.scripts[cohort], simulated.runs[cohort]
        issued, ends = script.op_times(run.free_us, run.stall_us)
        started, transfers = ends - script.device_us, script.transfers
        reached = np.where(transfers.folded, started[script.work.transfers], ends[script.work.transfers])
        opened, closed = reached.copy(), reached + transfers.alone_us
        opened[~transfers.folded], closed[~transfers.folded] = run.spans_us.T
        return cls(script, simulated.step_us, issued, started, reached, opened, closed)

    @cached_property
    def split(self) -> Split:
        script, kept = self.script, self.script.work.unexplained_us
        computing, unexplained = script.kernel_us > 0, kept > 0
        began, ends = self.started_us[computing], self.started_us + script.kernel_us
        spans = [
            (began, ends[computing]),
            (began, (ends + script.kernel_us * script.lag)[computing]),
            (
                np.append(self.opened_us, ends[unexplained]),
                np.append(self.closed_us, (ends + kept)[unexplained]),
            ),
            (self.reached_us, self.opened_us),
        ]
        covered, starts, stops = [0.0], np.zeros(0), np.zeros(0)
        for more_starts, more_stops in spans:
            starts, stops = _union(np.append(starts, more_starts), np.append(stops, more_stops))
            covered.append(min(float((stops - starts).sum()), self.step_us))
        compute, lag, exposed, waiting, idle = np.diff([*covered, self.step_us]).tolist()
        return Split(compute, exposed, lag + waiting, idle)

    @property
    def communication_us(self) -> float:
        starts, stops = _union(self.opened_us, self.closed_us)
        return float((stops - starts).sum() + self.script.work.unexplained_us.sum())

    def power_w(self, origin_us: float, limit_w: float) -> list[float]:
        """In equal parts of the step that begins at `origin_us`."""
        priced, none = self.script.work.priced, np.zeros(0)
        ends = (self.started_us + self.script.kernel_us)[priced.schedule.active] - origin_us
        timeline = Timeline(self.step_us, priced.schedule, ends, none, [])
        outcome = self.script.outcome._replace(step_us=self.step_us, timeline=timeline)
        return power_over_time(priced, outcome, limit_w)


def _union(starts: Floats, stops: Floats) -> tuple[Floats, Floats]:
    if not len(starts):
        return starts, stops
    order = np.argsort(starts, kind="stable")
    starts, reach = starts[order], np.maximum.accumulate(stops[order])
    apart = starts[1:] > reach[:-1]
    return starts[np.append(True, apart)], reach[np.append(apart, True)]
