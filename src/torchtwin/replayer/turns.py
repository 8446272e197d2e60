"""Timing two jobs in turns, so that a change in the machine's speed touches both. No torch here."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress
from statistics import fmean, median, stdev

from torchtwin import progress
from torchtwin.agent.pacing import PacedJob, Request, Round
from torchtwin.results.replay import OperatorTime
from torchtwin.twin import Twin, main_device
from torchtwin.twin.timings import trimmed_mean

Rounds = list[list[Round]]
"""Each has an answer from every rank."""

_FEWEST_ROUNDS = 4
_ROUND_MS = {"cpu": 50, "cuda": 1000}
"""Short, since the machine's speed changes quickly; but NVML needs time to read power."""
_WARMS_ITS_OWN_CACHES_MS = 50


@dataclass
class Turns:
    """`reference` is what `other` is held against. Each run is a fresh process of the reference."""

    reference: PacedJob
    other: PacedJob
    twin: Twin
    runs: list[tuple[Rounds, Rounds]] = field(default_factory=list)
    steps: int = 1
    discard: int = 0

    def run(self, seconds: float, between: Callable[[int], None] = lambda _: None) -> None:
        """`between` is called after each round, with its number."""
        progress.report("starting both sides")
        if self.runs:
            self.reference.stop()
        self.reference.start()
        self.other.start()
        self.other.ask(Request("time", 1))
        step_ms = step_time([self.reference.ask(Request("time", 1)) for _ in range(2)])
        on_cpu = main_device(self.twin.ranks[0].typical_step.program) == "cpu"
        self.steps = min(math.ceil(_ROUND_MS["cpu" if on_cpu else "cuda"] / step_ms), 5 if on_cpu else 2000)
        # Ranks wake at different moments, and the first step brings them together.
        self.discard = int(step_ms < _WARMS_ITS_OWN_CACHES_MS or self.reference.ranks > 1 or not on_cpu)
        self.runs.append(([], []))
        self.go_on(seconds, between)

    def go_on(self, seconds: float, between: Callable[[int], None]) -> None:
        """With the run that is under way."""
        (first, second), deadline = self.runs[-1], time.monotonic() + seconds
        while len(first) < _FEWEST_ROUNDS or time.monotonic() < deadline:
            spent = round(seconds + time.monotonic() - deadline)
            progress.report(f"timing both sides in run {len(self.runs)}, seconds", spent, round(seconds))
            core = len(self.runs) if self.reference.ranks == 1 else None
            first.append(self.reference.ask(Request("time", self.steps, self.discard, core)))
            if not any(first[-1][0].typical):  # or a round might fall on the evaluation every time
                first[-1] = self.reference.ask(Request("time", self.steps))
            second.append(self.other.ask(Request("time", self.steps, self.discard, core)))
            between(len(first))

    @property
    def rounds(self) -> int:
        return sum(len(first) for first, _ in self.runs)

    @property
    def sides(self) -> tuple[Rounds, Rounds]:
        return [each for run in self.runs for each in run[0]], [each for run in self.runs for each in run[1]]

    @property
    def run_errors_percent(self) -> list[float]:
        return [percent(step_time(second), step_time(first)) for first, second in self.runs]

    @property
    def noise_percent(self) -> float:
        """The standard error of the difference: between runs, or between stretches of rounds if that is more."""
        first, second = self.sides
        size = max(len(first) // 8, 1)
        parts = [slice(start, start + size) for start in range(0, len(first) - size + 1, size)]
        stretches = [percent(step_time(second[part]), step_time(first[part])) for part in parts]
        samples = (each for each in (stretches, self.run_errors_percent) if len(each) > 1)
        return max(stdev(each) / math.sqrt(len(each)) for each in samples)

    def operators(self, profiles: int) -> list[OperatorTime]:
        """From steps of both sides that are profiled in turns. The largest difference comes first."""
        request = Request("operators", core=0 if self.reference.ranks == 1 else None)
        pairs = [(usual_answer(self.reference, request), self.other.ask(request)) for _ in range(profiles)]
        sides = [[pair[side][0].operators for pair in pairs] for side in (0, 1)]
        rows = []
        for name in {name for side in sides for each in side for name in each}:
            first, second = ([each.get(name, (0, 0.0)) for each in side] for side in sides)
            calls = max(count for count, _ in first) or max(count for count, _ in second)
            rows.append(
                OperatorTime(name, calls, *(median(ms for _, ms in each) for each in (first, second)))
            )
        return sorted(rows, key=lambda row: (-abs(row.replayed_ms - row.recorded_ms), row.op))


def usual_answer(job: PacedJob, request: Request) -> list[Round]:
    """About a step of the usual kind, if one comes soon."""
    for attempt in range(4):
        answers = job.ask(request)
        if all(all(each.typical) for each in answers):
            break
        job.ask(Request("time", attempt + 1))
    return answers


def step_time(rounds: Rounds) -> float:
    """Of the slowest rank, leaving out the steps in which any rank did something else."""
    times = [max(step) for ranks in rounds for step in zip(*(rank.step_ms for rank in ranks), strict=True)]
    typical = [all(step) for ranks in rounds for step in zip(*(rank.typical for rank in ranks), strict=True)]
    return trimmed_mean(list(compress(times, typical)) or times)


def mean_of_known(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def percent(value: float, reference: float) -> float:
    return (value / reference - 1) * 100
