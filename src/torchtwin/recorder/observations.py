"""What is seen of a running script, one step at a time, and in which way each step is looked at."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch

from torchtwin.agent.steps import Shapes
from torchtwin.probes.profiler import Events, now_us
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


_SCHEDULES = {5.0: "tp" + "ttpp", 0.5: "tp" + "t" * 9 + "ppptt", 0.0: "tp" + "t" * 26 + "ppppttpppp"}


def measuring_schedule(step_s: float | None) -> list[Duty]:
    """The duties after the recorded steps: fewer where steps are slow. None is for ranks, which must agree.

    One of each comes first, for short scripts. The rest of the profiling comes late, because it leaves the heap
    in a state that takes more page faults.
    """
    letters = next(
        letters for slowest, letters in _SCHEDULES.items() if (1.0 if step_s is None else step_s) >= slowest
    )
    return [Duty.TIME if letter == "t" else Duty.PROFILE for letter in letters]


@dataclass
class Observation:
    duty: Duty
    events: Events | None = None
    """Of a profiled step, once its profiler has stopped. Steps in a row share them."""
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
