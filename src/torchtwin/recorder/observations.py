"""What is seen of a running script, one step at a time, and in which way each step is looked at."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch

from torchtwin.launch.steps import Shapes
from torchtwin.probes.profiler import Profiler, now_us
from torchtwin.standalone import host
from torchtwin.standalone.clock import StepClock
from torchtwin.standalone.pages import page_faults


class Duty(Enum):
    """Recording slows a step severalfold and profiling by a little, so each has steps of its own."""

    WARM_UP = auto()
    RECORD = auto()
    FOLLOW = auto()
    """The step after the last recorded one, which shows when the tensors that it left are freed."""
    TIME = auto()
    PROFILE = auto()


# Both kinds come early, for short scripts, and then alternate, so that a drift in speed touches both.
MEASURING = tuple(
    Duty.TIME if letter == "t" else Duty.PROFILE for letter in "tpptttpptttpptttttttttpptttttttttttt"
)
BUDGETS_S = {6: 20.0, 17: 4.0}
"""From this many measured steps on, measuring stops once it has taken this long."""


@dataclass
class Observation:
    duty: Duty
    profiler: Profiler | None = None
    shapes: Shapes = ()
    page_faults: int = 0
    end_us: float = 0.0
    host_unit_us: float = 0.0
    """How fast the host was around this step. On a shared machine that changes by the second."""
    start_us: float = field(init=False)

    def __post_init__(self) -> None:
        self._cuda = torch.cuda.is_initialized()
        self._clock = StepClock(self._cuda)
        self._stop: Any = None
        self.host_unit_us = host.unit_us() / 2
        self.page_faults = -page_faults()
        self._start, self.start_us = self._clock.mark(), now_us()

    def end(self, shapes: Shapes = ()) -> None:
        self.end_us, self._stop = now_us(), self._clock.mark()
        self.page_faults += page_faults()
        self.host_unit_us += host.unit_us() / 2
        self.shapes = shapes

    @property
    def step_ms(self) -> float:
        return self._clock.elapsed_ms(self._start, self._stop)
