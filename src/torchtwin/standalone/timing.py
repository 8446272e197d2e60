"""Running a step again and again, and timing it."""

import math
import time
from collections.abc import Callable

import torch

from .clock import StepClock
from .pages import FreshPages, page_faults
from .streams import Streams
from .workspace import Workspace

StepFunction = Callable[[Workspace], None]

_RESTORE_EVERY = 10
_BUDGET_S = 3.0
_ITERATIONS = (3, 100)
_SLOW_STEP_S = 2.0


class Benchmark:
    def __init__(
        self,
        make_inputs: StepFunction,
        step: StepFunction,
        workspace: Workspace,
        recorded_page_faults: int = 0,
    ) -> None:
        self.workspace = workspace
        self._recorded_page_faults = recorded_page_faults if workspace.device.type == "cpu" else 0
        self._pages = FreshPages(0)
        self._step = step
        self._clock = StepClock(workspace.device.type == "cuda")
        self._steps_run = 0
        workspace.streams = Streams(workspace.device)
        make_inputs(workspace)

    def warm_up(self) -> int:
        """Returns how many iterations would take about three seconds."""
        samples = [self._sample()]
        if self._slowest(samples[0][0]) < _SLOW_STEP_S:
            samples += [self._sample() for _ in range(3)]
        seconds, own_faults = map(min, zip(*samples, strict=True))
        # The largest blocks are always fresh, here as in the original.
        self._pages.count = max(self._recorded_page_faults - int(own_faults), 0)
        seconds = self._slowest(seconds)
        return min(max(math.ceil(_BUDGET_S / seconds), _ITERATIONS[0]), _ITERATIONS[1])

    def run(
        self, iterations: int, each: Callable[[int], None] | None = None, *, upkeep: bool = True
    ) -> list[float]:
        """The time of each step in milliseconds. The upkeep between steps is not in it."""
        marks = []
        for iteration in range(iterations):
            if upkeep:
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
            network = self.workspace.network
            for _ in range(times):
                if network is not None:
                    network.begin_step()
                self._step(self.workspace)
                self._pages.touch()
                if network is not None:
                    network.end_step()

    def _sample(self) -> tuple[float, float]:
        """The seconds and page faults of one step."""
        started, faults = time.perf_counter(), page_faults()
        self.run(1)
        return time.perf_counter() - started, page_faults() - faults

    def _slowest(self, seconds: float) -> float:
        network = self.workspace.network
        return seconds if network is None else float(network.largest(seconds))
