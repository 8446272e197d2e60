"""What is seen of a running script, one step at a time, and in which way each step is looked at."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch

from torchtwin.agent.steps import Boundary
from torchtwin.recorder.loading import begin_intake
from torchtwin.replayer.runtime import host
from torchtwin.replayer.runtime.clock import StepClock
from torchtwin.replayer.runtime.pages import page_faults
from torchtwin.torch_private.profiler import Events, now_us


class StepMode(Enum):
    """Recording slows a step severalfold and profiling by a little, so each has steps of its own."""

    WARM_UP = auto()
    RECORD = auto()
    FOLLOW = auto()
    """The step after the last recorded one, which shows when the tensors that it left are freed."""
    TIME = auto()
    PROFILE = auto()
    WATCH = auto()
    """All is measured, unless the steps turn out to have started slowly."""


_ON_A_CPU = {5.0: "tp" + "ttpp", 0.5: "tp" + "t" * 9 + "ppptt", 0.0: "tp" + "t" * 26 + "ppppttpppp"}
"""One of each comes first, for short scripts."""
_ON_A_GPU = {5.0: "ttpp", 0.0: "tttt" + "p" * 6}
"""Once the profiler has run, CUPTI stays attached and slows every launch."""


def measuring_schedule(step_s: float, *, on_gpu: bool) -> list[StepMode]:
    """The modes after the recorded steps: fewer where steps are slow."""
    schedules = _ON_A_GPU if on_gpu else _ON_A_CPU
    letters = next(letters for slowest, letters in schedules.items() if step_s >= slowest)
    return [StepMode.TIME if letter == "t" else StepMode.PROFILE for letter in letters]


@dataclass
class Observation:
    mode: StepMode
    gpu: int | None
    events: Events | None = None
    """Of a profiled step, once its profiler has stopped. Steps in a row share them."""
    step: Boundary = field(init=False)
    """The one that ended it."""
    page_faults: int = 0
    peak_memory_bytes: int | None = None
    end_us: float = 0.0
    host_unit_us: float = 0.0
    """How fast the host was around this step. On a shared machine that changes by the second."""
    start_us: float = field(init=False)

    def __post_init__(self) -> None:
        self._clock = StepClock(self.gpu is not None, self.gpu)
        self._stop: Any = None
        self.host_unit_us = host.unit_us() / 2
        self.page_faults, self.intake = -page_faults(), begin_intake()
        self._start, self.start_us = self._clock.mark(), now_us()

    def end(self, step: Boundary) -> None:
        self.end_us, self._stop = now_us() - step.late_s * 1e6, self._clock.mark(step.late_s)
        self.page_faults += page_faults()
        self.host_unit_us += host.unit_us() / 2
        self.step = step
        if self.gpu is not None and self.mode is StepMode.TIME:
            self.peak_memory_bytes = torch.cuda.max_memory_allocated(self.gpu)

    @property
    def step_ms(self) -> float:
        return self._clock.elapsed_ms(self._start, self._stop)

    @property
    def wall_s(self) -> float:
        """Unlike `step_ms`, it does not wait for the GPU."""
        return (self.end_us - self.start_us) / 1e6
