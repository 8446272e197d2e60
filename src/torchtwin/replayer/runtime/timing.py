"""Running a step again and again, and timing it."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from .clock import StepClock
from .pages import FreshPages, page_faults
from .streams import Streams
from .workspace import Workspace

StepFunction = Callable[[Workspace], None]

_STEPS_BETWEEN_RESTORES = 10
_BUDGET_S = 3.0
_FEWEST_ITERATIONS = 3
_MOST_ITERATIONS = {"cpu": 100, "cuda": 2000}
_SLOW_STEP_S = 2.0


class Benchmark:
    def __init__(
        self,
        make_inputs: StepFunction,
        step: StepFunction,
        workspace: Workspace,
        usual_page_faults: int = 0,
    ) -> None:
        self.workspace = workspace
        self._usual_page_faults = usual_page_faults if workspace.device.type == "cpu" else 0
        self._pages = FreshPages()
        self._step = step
        self._clock = StepClock(workspace.device.type == "cuda")
        self._stretch, self._steps_run = _STEPS_BETWEEN_RESTORES, 0
        workspace.streams = Streams(workspace.device)
        make_inputs(workspace)

    def warm_up(self) -> int:
        """Returns how many iterations would take about three seconds."""
        samples = [self._sample()]
        if self._slowest(samples[0][0]) < _SLOW_STEP_S:
            samples += [self._sample() for _ in range(3)]
        seconds, own_faults = map(min, zip(*samples, strict=True))
        # The largest blocks are always fresh, here as in the original.
        self._pages.count, self._pages.unavoidable = self._usual_page_faults, int(own_faults)
        kind = self.workspace.device.type
        enough = math.ceil(_BUDGET_S / self._slowest(seconds))
        enough = min(max(enough, _FEWEST_ITERATIONS), _MOST_ITERATIONS[kind])
        if kind == "cuda":
            # A GPU's clock and power settle only in an unbroken run.
            self._stretch = self._steps_run = max(enough, _STEPS_BETWEEN_RESTORES)
        return enough

    def run(
        self,
        iterations: int,
        each: Callable[[int], None] | None = None,
        around: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> list[float]:
        """The time of each step in milliseconds. `around` encloses each unbroken stretch of them."""
        times: list[float] = []
        while len(times) < iterations:
            self.restore_if_due()
            count, marks = min(iterations - len(times), self._stretch - self._steps_run), []
            with around():
                for iteration in range(len(times), len(times) + count):
                    self.workspace.next_batch()
                    if each:
                        each(iteration)
                    start = self._clock.mark()
                    self.step()
                    marks.append((start, self._clock.mark()))
                times += [self._clock.elapsed_ms(*pair) for pair in marks]
        return times

    def restore_if_due(self) -> None:
        if self._steps_run >= self._stretch:
            self._steps_run = 0
            self.workspace.restore()
            if self.workspace.network is not None:
                self.workspace.network.line_up()

    def time_one_step(self) -> float:
        """In milliseconds, with no upkeep before it."""
        start = self._clock.mark()
        self.step()
        return self._clock.elapsed_ms(start, self._clock.mark())

    def step(self, times: int = 1, *, tops_up_faults: bool = True) -> None:
        self._steps_run += times
        with torch.no_grad():
            network = self.workspace.network
            for _ in range(times):
                if network is not None:
                    network.begin_step()
                self._pages.before_step()
                self._step(self.workspace)
                if tops_up_faults:
                    self._pages.after_step()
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
