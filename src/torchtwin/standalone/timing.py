"""Running a step again and again, and timing it."""

import math
import time
from collections.abc import Callable

import torch

from .clock import StepClock
from .streams import Streams
from .workspace import Workspace

StepFunction = Callable[[Workspace], None]

_RESTORE_EVERY = 10
_BUDGET_S = 3.0
_ITERATIONS = (3, 100)
_SLOW_STEP_S = 2.0


class Benchmark:
    def __init__(self, make_inputs: StepFunction, step: StepFunction, workspace: Workspace) -> None:
        self.workspace = workspace
        self._step = step
        self._clock = StepClock(workspace.device.type == "cuda")
        self._steps_run = 0
        workspace.streams = Streams(workspace.device)
        make_inputs(workspace)

    def warm_up(self) -> int:
        """Returns how many iterations would take about three seconds."""
        seconds = self._slowest(self._time_on_host())
        if seconds < _SLOW_STEP_S:
            self.run(2)
            seconds = self._slowest(self._time_on_host())
        return min(max(math.ceil(_BUDGET_S / seconds), _ITERATIONS[0]), _ITERATIONS[1])

    def run(self, iterations: int, each: Callable[[int], None] | None = None) -> list[float]:
        """The time of each step in milliseconds. The upkeep between steps is not in it."""
        marks = []
        for iteration in range(iterations):
            self.prepare()
            if each:
                each(iteration)
            start = self._clock.mark()
            self.step()
            marks.append((start, self._clock.mark()))
        return [self._clock.elapsed_ms(*pair) for pair in marks]

    def prepare(self) -> None:
        self._steps_run += 1
        self.workspace.next_batch()
        if self._steps_run % _RESTORE_EVERY == 0:
            self.workspace.restore()
            if self.workspace.network is not None:
                self.workspace.network.line_up()

    def step(self, times: int = 1) -> None:
        with torch.no_grad():
            for _ in range(times):
                self._step(self.workspace)

    def _time_on_host(self) -> float:
        started = time.perf_counter()
        self.run(1)
        return time.perf_counter() - started

    def _slowest(self, seconds: float) -> float:
        network = self.workspace.network
        return seconds if network is None else float(network.largest(seconds))
