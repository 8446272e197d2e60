"""One capture: warm-up, the recorded steps, and then the steps that are timed and profiled."""

import os
from collections.abc import Callable, Iterable

import torch

from torchtwin.agent.steps import Shapes
from torchtwin.probes import profiler
from torchtwin.recorder.observations import Duty, Observation, measuring_schedule
from torchtwin.recorder.operators import OperatorRecorder
from torchtwin.recorder.twin_maker import Findings, make_twin, rank_and_world
from torchtwin.twin.model import Twin

_MOST_OPS_TO_PROFILE_AGAIN = 30_000
"""The profiler keeps about 7 kB for each op of each step."""


class Session:
    """Tell it of each boundary between steps until `is_complete`, or until there are no more."""

    def __init__(
        self, skip: int, steps: int, optimizers: Callable[[], Iterable[torch.optim.Optimizer]]
    ) -> None:
        self.is_complete = False
        self._skip, self._steps, self._optimizers = skip, steps, optimizers
        self._findings = Findings()
        self._current: Observation | None = None
        self._position = -1
        self._recorder: OperatorRecorder | None = None
        self._profiler: profiler.Profiler | None = None
        self._process = os.getpid()
        self._unwatch_profilers = profiler.watch_other_profilers(self._give_way)

    @property
    def duty(self) -> Duty | None:
        return self._current.duty if self._current else None

    @property
    def recorded_steps(self) -> int:
        return len(self._findings.of(Duty.RECORD))

    def boundary(self, completed: int, shapes: Shapes = ()) -> None:
        if self.is_complete or os.getpid() != self._process:
            return
        counts = completed > self._position
        if self._current is not None and counts:
            self._current.end(shapes)
            self._findings.observations.append(self._current)
        self._current, self._position = None, completed
        duty = self._duty_of(completed)
        self._switch_recorder(duty, keep_last=counts)
        if duty is not Duty.PROFILE:
            self._stop_profiler()
        if duty is None:
            self.is_complete = True
            return
        if duty in (Duty.TIME, Duty.PROFILE):
            duty = self._start_profiler() if duty is Duty.PROFILE else duty
            if torch.cuda.is_initialized() and not self._findings.of(Duty.TIME, Duty.PROFILE):
                torch.cuda.reset_peak_memory_stats()  # loading, autotuning and the recorder had peaks of their own
            self._findings.script_was_profiling |= self._profiler is None and profiler.is_running()
        self._current = Observation(duty)

    def close(self) -> None:
        """Stop looking. A step that is under way is dropped."""
        self._switch_recorder(None, keep_last=self.duty is Duty.FOLLOW)
        self._stop_profiler()
        self._unwatch_profilers()
        self._current, self.is_complete = None, True

    def twin(self) -> Twin:
        self.close()
        return make_twin(self._findings)

    def _duty_of(self, position: int) -> Duty | None:
        measured = position - self._skip - self._steps - 1
        if measured < 0:
            return Duty.WARM_UP if position < self._skip else Duty.FOLLOW if measured == -1 else Duty.RECORD
        timed = self._findings.of(Duty.TIME)
        step_s = (timed[0].end_us - timed[0].start_us) / 1e6 if timed else 0.0
        schedule = measuring_schedule(step_s if self._findings.world_size == 1 else None)
        if measured >= len(schedule):
            return None
        is_long = any(len(tape.entries) > _MOST_OPS_TO_PROFILE_AGAIN for tape in self._findings.tapes)
        return Duty.TIME if is_long and self._findings.of(Duty.PROFILE) else schedule[measured]

    def _switch_recorder(self, duty: Duty | None, *, keep_last: bool) -> None:
        recorder, wanted = self._recorder, duty in (Duty.RECORD, Duty.FOLLOW)
        if recorder is not None:
            if keep_last:
                self._findings.tapes.append(recorder.writer.tapes[-1])
            if wanted:
                recorder.next_step(self._optimizers())
            else:
                recorder.stop(self._optimizers())
                self._findings.groups, self._recorder = tuple(recorder.collectives.groups.values), None
        elif wanted:
            # Noted now, since the script may leave its process group before we finish.
            self._findings.rank, self._findings.world_size = rank_and_world()
            self._recorder = OperatorRecorder()
        if self._recorder is not None:
            self._recorder.writer.summarising = self._recorder.writer.locating = duty is Duty.RECORD

    def _start_profiler(self) -> Duty:
        if self._profiler is None and not profiler.is_running() and not self._findings.script_has_profiler:
            self._profiler = profiler.Profiler(cuda=torch.cuda.is_initialized())
        return Duty.TIME if self._profiler is None else Duty.PROFILE

    def _stop_profiler(self) -> None:
        if self._profiler is not None:
            events = self._profiler.stop().events()
            for observation in self._findings.of(Duty.PROFILE):
                observation.events = observation.events or events
            self._profiler = None

    def _give_way(self) -> None:
        self._findings.script_has_profiler = True
        if self._profiler is not None:
            self._stop_profiler()
            self._current = None
