"""Capturing one kind of step: warm-up, the recorded steps, and then the steps that are timed and profiled.

Recording slows a step severalfold and profiling by a little, so each has steps of its own among those, and the step
time comes from steps that run plainly.

- 2: warm-up.
- 1: the operators, through a dispatch mode.
- 1: seeing when the tensors that the recorded step left are freed.
- 6 to 38: on a CPU, plain and profiled steps: 38 if a step would take under 0.5 s at that rate, 6 if over 5 s, and
  otherwise 16, as for all distributed jobs. A step of over 30,000 operators is profiled only once. One of over
  150,000 is not: it is timed in 3 steps, and its operators by the recorder.
- 4 to 10: on a GPU, plain steps and then profiled ones, since the profiler slows every later launch. If an earlier
  kind of step was profiled, the script is started again.
"""

import gc
import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from statistics import median
from typing import NamedTuple

import torch

from torchtwin.agent.plugin import rank_and_world
from torchtwin.agent.steps import Boundary
from torchtwin.agent.torch_hooks import gpu_in_use
from torchtwin.ops import flops
from torchtwin.patches import Patches
from torchtwin.recorder.observations import Observation, StepMode, measuring_schedule
from torchtwin.recorder.operators import OperatorRecorder
from torchtwin.recorder.tape import Tape
from torchtwin.recorder.triton import watch_launches
from torchtwin.recorder.twin_maker import Findings, make_twin
from torchtwin.torch_private import profiler
from torchtwin.torch_private.compiler.frames import compilations
from torchtwin.twin import Twin
from torchtwin.twin.builder import without_collector

Optimizers = Callable[[], Iterable[torch.optim.Optimizer]]

_MOST_OPS_TO_PROFILE_AGAIN = 30_000
"""The profiler keeps about 7 kB for each op of each step."""
_MOST_OPS_TO_PROFILE = 150_000
"""On a CPU, whose operators the recorder can time by itself."""
_FEWEST_TIMED = 3
_MOST_OPS_TO_FOLLOW = 100_000
_COMPARED_STEPS, _SLOW_START = 6, 1.5
"""The first steps were a slow start, if each took so many times as long as the latest do."""


class _Pace(NamedTuple):
    wall_s: float
    unit_us: float
    elements: float

    @classmethod
    def of(cls, steps: list[Observation]) -> "_Pace":
        """The slowest step's time, so that all must have become quicker."""
        elements = median(sum(map(math.prod, each.step.shapes)) for each in steps)
        return cls(max(each.wall_s for each in steps), median(each.host_unit_us for each in steps), elements)


class Session:
    """Tell it of each boundary between steps until `is_complete`, or until there are no more.

    It passes over steps that are not of the usual kind, and with `usual_shapes` records none of other shapes.
    """

    cupti_is_attached = False

    def __init__(self, skip: int, steps: int, optimizers: Optimizers, *, usual_shapes: bool = False) -> None:
        self.is_complete = self.started_slowly = False
        self.findings = Findings()
        self.start = skip
        """How many steps came before those that stand for the job."""
        self._skip, self._steps, self._optimizers, self._usual_shapes = skip, steps, optimizers, usual_shapes
        self._current: Observation | None = None
        self._recorder: OperatorRecorder | None = None
        self._profiler: profiler.Profiler | None = None
        self._unusual: tuple[Observation, Tape] | None = None
        self._measured = self._compilations = 0
        self._launches, self._frozen = Patches(), Patches()
        self._unwatch_profilers = profiler.watch_other_profilers(self._give_way)

    @property
    def recorded(self) -> list[Observation]:
        return self.findings.of(StepMode.RECORD)

    @property
    def recorder(self) -> OperatorRecorder | None:
        return self._recorder

    @property
    def mode(self) -> StepMode | None:
        """Of the step that is under way."""
        return self._current.mode if self._current else None

    def boundary(self, step: Boundary) -> None:
        kept = self._end_observation(step)
        mode = self._next_mode(step.completed)
        self.is_complete = mode is StepMode.WATCH
        self._switch_recorder(mode, keep_last=kept)
        if mode is not StepMode.PROFILE:
            self._stop_profiler()
        if not self._measured and not self.is_complete:
            self.findings.gpu = self._gpu_in_use()
        if mode in (StepMode.TIME, StepMode.PROFILE):
            mode = self._start_profiler() if mode is StepMode.PROFILE else mode
            if self.findings.gpu is not None and not (kept and self._measured):
                # Loading, autotuning, evaluation and the recorder had peaks of their own.
                torch.cuda.reset_peak_memory_stats(self.findings.gpu)
            self.findings.script_was_profiling |= self._profiler is None and profiler.is_running()
            if mode is StepMode.TIME and not self._measured:
                self.findings.timed_under_cupti = Session.cupti_is_attached
        self._launches.close()
        if mode in (StepMode.RECORD, StepMode.FOLLOW, StepMode.PROFILE):
            watch_launches(self._launches, with_work=mode is not StepMode.PROFILE)
        self._current, self._compilations = Observation(mode, self.findings.gpu), compilations()

    def resume(self) -> None:
        """Begin the present step again."""
        if self._current is not None:
            if self._recorder is not None:
                self._recorder.next_step(self._optimizers())
            if self.findings.gpu is not None:
                torch.cuda.reset_peak_memory_stats(self.findings.gpu)
            self._current = Observation(self._current.mode, self.findings.gpu)

    def close(self) -> None:
        """Stop looking. A step that is under way is dropped."""
        self._switch_recorder(
            None, keep_last=self._current is not None and self._current.mode is StepMode.FOLLOW
        )
        self._stop_profiler()
        self._unwatch_profilers()
        self._launches.close()
        self._frozen.close()
        self._current = None
        if self._unusual and not self.recorded:  # the script was too short to show another
            self.findings.observations.append(self._unusual[0])
            self.findings.tapes = [self._unusual[1]]

    def twin(self) -> Twin:
        self.close()
        with without_collector():
            return make_twin(self.findings)

    @cached_property
    def nominal_s(self) -> float:
        """What the recorded step would take on a middling machine. It is the same on any."""
        calls = [entry.call for entry in self.findings.tapes[0].entries]
        distinct, counts = {id(call): call for call in calls}, Counter(map(id, calls))
        work = sum(flops(call) * counts[key] for key, call in distinct.items())
        return len(calls) * 1e-5 + work / (5e10 if self.findings.gpu is None else 2e14)

    def _gpu_in_use(self) -> int | None:
        return gpu_in_use()

    def _new_recorder(self) -> OperatorRecorder:
        return OperatorRecorder()

    def _schedule(self) -> list[StepMode]:
        # Ranks should be profiled in the same steps, whatever their own work.
        step_s = 1.0 if self.findings.world_size > 1 else self.nominal_s
        return measuring_schedule(step_s, on_gpu=self.findings.gpu is not None)

    def _end_observation(self, step: Boundary) -> bool:
        """Whether it counts."""
        if (current := self._current) is None:
            return False
        current.end(step)
        has_odd_shapes = self._usual_shapes and step.usual_shapes not in (None, step.shapes)
        if current.mode is StepMode.RECORD and (has_odd_shapes or not step.typical) and self._recorder:
            self._unusual = current, self._recorder.writer.tapes[-1]
            return False
        if not step.typical and current.mode is not StepMode.FOLLOW:
            return False
        if self._compilations != compilations() and current.mode in (StepMode.TIME, StepMode.PROFILE):
            return False
        self.findings.observations.append(current)
        self.start = (
            step.completed - 1 if current.mode is StepMode.RECORD and len(self.recorded) == 1 else self.start
        )
        self._measured += current.mode in (StepMode.TIME, StepMode.PROFILE)
        self._forget_slow_start()
        return True

    def _forget_slow_start(self) -> None:
        """The steps are then timed again. Which step is recorded never depends on the clock."""
        plain = [
            each
            for each in self.findings.of(StepMode.TIME, StepMode.WATCH)
            if each.step.completed > self.start
        ]
        first, latest = plain[:_COMPARED_STEPS], plain[_COMPARED_STEPS:][-_COMPARED_STEPS:]
        if len(latest) < _COMPARED_STEPS or not self._schedule():
            return
        was, now = (_Pace.of(part) for part in (first, latest))
        # Neither a busy moment of the machine nor a smaller batch is one.
        is_quicker = min(each.wall_s for each in first) > _SLOW_START * now.wall_s * max(
            was.unit_us / now.unit_us, 1
        )
        if is_quicker and now.elements >= 0.9 * was.elements:
            self.started_slowly, self.start, self._measured = True, latest[0].step.completed - 1, 0
            self.findings.forget_times_before(latest)

    def _next_mode(self, completed: int) -> StepMode:
        if len(self.recorded) < self._steps:
            return StepMode.WARM_UP if completed < self._skip else StepMode.RECORD
        if not self.findings.of(StepMode.FOLLOW):
            return StepMode.FOLLOW
        mode = next(iter(self._schedule()[self._measured :]), StepMode.WATCH)
        ops = max((len(tape.entries) for tape in self.findings.tapes), default=0)
        if mode is not StepMode.WATCH and ops > _MOST_OPS_TO_PROFILE and self.findings.gpu is None:
            self.findings.is_too_long_to_profile = True
            return StepMode.TIME if self._measured < _FEWEST_TIMED else StepMode.WATCH
        was_profiled = StepMode.PROFILE in self._schedule()[: self._measured]
        if mode is StepMode.PROFILE and ops > _MOST_OPS_TO_PROFILE_AGAIN and was_profiled:
            return StepMode.TIME if self.findings.gpu is None else StepMode.WATCH
        return mode

    def _switch_recorder(self, mode: StepMode | None, *, keep_last: bool) -> None:
        recorder, wanted = self._recorder, mode in (StepMode.RECORD, StepMode.FOLLOW)
        if recorder is not None:
            if keep_last:
                self.findings.tapes.append(recorder.writer.tapes[-1])
            if wanted:
                recorder.next_step(self._optimizers())
            else:
                recorder.stop(self._optimizers())
                self.findings.groups, self._recorder = tuple(recorder.collectives.groups.values), None
                if self.findings.is_too_long_to_profile and not gc.get_freeze_count():
                    gc.freeze()  # or a timed step would stop for seconds while the tapes are walked
                    self._frozen.callback(gc.unfreeze)
        elif wanted:
            # Noted now, since the script may leave its process group before we finish.
            self.findings.rank, self.findings.world_size = rank_and_world()
            self._recorder = self._new_recorder()
        if self._recorder is not None:
            self._recorder.writer.summarising = self._recorder.writer.locating = mode is StepMode.RECORD
            self._recorder.writer.most_entries = _MOST_OPS_TO_FOLLOW if mode is StepMode.FOLLOW else math.inf

    def _start_profiler(self) -> StepMode:
        if self._profiler is None and not profiler.is_running() and not self.findings.script_has_profiler:
            self._profiler = profiler.Profiler(cuda=self.findings.gpu is not None)
            Session.cupti_is_attached |= self.findings.gpu is not None
        return StepMode.TIME if self._profiler is None else StepMode.PROFILE

    def _stop_profiler(self) -> None:
        if self._profiler is not None:
            events = self._profiler.stop().events()
            for observation in self.findings.of(StepMode.PROFILE):
                observation.events = observation.events or events
            self._profiler = None

    def _give_way(self) -> None:
        self.findings.script_has_profiler = True
        if self._profiler is not None:
            self._stop_profiler()
            self._current = None
