"""Following a job's memory through all the steps that are watched, and on to the end of what grows in them."""

import math
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

import torch
from msgspec import structs

from torchtwin.agent.holders import Holdings, holdings
from torchtwin.agent.kinds import Call, Shapes
from torchtwin.agent.loops import Loop, StepsLeft, running_loops, steps_left
from torchtwin.agent.steps import Boundary, StepFinder, running_code_mentions
from torchtwin.recorder.extrapolation import GrowingStep, appended_bytes
from torchtwin.recorder.gauge import Gauge
from torchtwin.recorder.growth import (
    NEGLIGIBLE_GROWTH,
    Growth,
    Stairs,
    has_fallen_back,
    since_last_fall,
    steady_growth,
)
from torchtwin.recorder.growth_bounds import History, bounded
from torchtwin.recorder.observations import StepMode
from torchtwin.recorder.probes import Probe, live_on_gpu
from torchtwin.recorder.residents import Placements
from torchtwin.recorder.session import Session
from torchtwin.recorder.tape import Storage, Tape
from torchtwin.recorder.writer import TapeWriter
from torchtwin.torch_private.modes import no_modes
from torchtwin.twin import JobMemory, Phase, Twin
from torchtwin.twin.job_memory import FOLLOW_THE_BATCH

_EVALUATION_WORDS = re.compile(rb"\.eval\(|no_grad|inference_mode|eval_(strategy|steps)|def validation_step")
_FAKE_WATCH_S, _MOST_FAKE_STEPS = 45, 520
"""How long an evaluation, or the end of a growth, is awaited. The seconds are those of `Session.nominal_s`."""
_MOST_PROBED_OPS = 10_000
_NOTABLY_MORE = 1.005
_TIMED = StepMode.TIME, StepMode.PROFILE, StepMode.WATCH
References = dict[Storage, Callable[[], Any]]


@dataclass
class _Stretch:
    """What ran between two boundaries."""

    calls: dict[Call, int] = field(default_factory=dict)
    """Each with the elements of its largest input."""
    does_other_work: bool = False
    """Without gradients, and at a place that the first steps did not reach."""
    peak_bytes: int = 0
    level_bytes: int = 0
    """At its end."""
    has_optimizer_state: bool = False

    @property
    def is_early_evaluation(self) -> bool:
        return bool(self.calls) and not (self.has_optimizer_state or any(call.trains for call in self.calls))


@dataclass
class _Recorded:
    """What is known of a session's first recorded step, beside its tape."""

    stretch: _Stretch
    loops: list[Loop]
    untouched_bytes: int
    host_bytes: int
    state_bytes: int
    """The optimizers'."""
    made: References
    """The storages that it left on the device."""
    held: Holdings | None
    """In inference."""
    input_shapes: Shapes
    workers_bytes: int


class MemoryWatch:
    """Call `before` and `after` around what a session does at each boundary.

    On a GPU, real or fake, the allocator is asked after every step. On a CPU, a model that is called in a new way
    or with a larger input is probed.
    """

    def __init__(
        self, finder: StepFinder, new_session: Callable[[int], Session], *, is_fake: bool = False
    ) -> None:
        self._finder, self._new_session, self._is_fake = finder, new_session, is_fake
        self._gauge, self.placements = Gauge(is_fake=is_fake), Placements()
        self._stretches = [_Stretch()]
        self._recorded = weakref.WeakKeyDictionary[Session, _Recorded]()
        self._growths: list[Growth] = []
        self._kept: References = {}
        self._probe: Probe | None = None
        self._probed: dict[tuple[Call, bool], int] = {}
        self._last_sizes: dict[Call, tuple[int, int]] = {}
        self._last_look: Session | None = None
        self._loops_at_look: list[Loop] = []
        self._was_probed = self._is_growing = self._may_evaluate = self._saw_other_work = False
        self._first_loops: list[Loop] = []
        self._has_looked = self._awaits_growth = False
        self._nominal_s, self._process_bytes = 1.0, 0
        finder.on_call = self._called

    def before(self, step: Boundary, session: Session | None) -> Boundary:
        """The boundary as the session must take it: neither our work nor a probed step is timed."""
        began, stretch, session = perf_counter(), self._stretches[-1], self._last_look or session
        recorder, mode = (session.recorder, session.mode) if session else (None, None)
        self._end_stretch(was_recorded=recorder is not None)
        if not (self._process_bytes and (recorder or self._recorded)):
            self._process_bytes = self._gauge.process_bytes()
        if session and recorder and mode is StepMode.RECORD and not session.recorded:
            if not self._gauge.spans_gpus(recorder.writer.identities.owners().values()):
                self._recorded[session] = self._after_record(recorder.writer, stretch, step.shapes)
        elif session and recorder and session in self._recorded and not session.findings.tapes[1:]:
            self._after_next(session, recorder.writer.tapes[-1], step.completed)
        is_spoilt, self._was_probed = self._was_probed and mode in _TIMED, False
        return step._replace(
            typical=step.typical and not is_spoilt, late_s=step.late_s + perf_counter() - began
        )

    def after(self) -> None:
        self._gauge.reset()

    def goes_on(self, step: Boundary, *, until: int | None = None) -> bool:
        """In the place of a session that is complete: whether more steps are wanted. `until` says how many."""
        if self._last_look is None:
            if until is None:
                is_endless = self._is_growing and self._growths[-1].most_steps is None
                self._awaits_growth = self._is_fake and (self._awaits_growth or self._is_growth_in_doubt())
                waits = self._is_fake and (is_endless or self._awaits_growth or self._misses_evaluation)
                until = min(int(_FAKE_WATCH_S / self._nominal_s), _MOST_FAKE_STEPS) * waits
            if step.completed < until:
                return True
            may_grow = self._growths or self._trend() or not self._finder.training
            if not may_grow or (self._finder.cycle.period > 1 and not self._trend()):
                return False
            # Growth may have stopped since the recorded step, or begun.
            self._last_look, self._loops_at_look = self._new_session(0), running_loops()
        if not self._has_looked:
            self._last_look.boundary(step._replace(typical=True, usual_shapes=None))
        return not self._has_looked

    def end_probe(self) -> None:
        if (probe := self._probe) is not None:
            self._probe, stretch = None, self._stretches[-1]
            stretch.peak_bytes = max(stretch.peak_bytes, probe.peak_bytes())

    def close(self) -> None:
        self._finder.on_call = None
        self._end_stretch(was_recorded=False)
        if self._last_look is not None:
            self._last_look.close()
        self._gauge.close()
        self.placements.close()

    def added_to(self, twin: Twin, session: Session, *, has_ended: bool) -> Twin:
        """Call it after `close`. `has_ended` says that the job has run to its end."""
        if (recorded := self._recorded.get(session)) is None:
            return twin
        # One call without gradients may be a trial of the model.
        evaluated_first = sum(each.is_early_evaluation for each in self._stretches) > 1
        memory = JobMemory(
            self._finder.last.completed,
            recorded.untouched_bytes,
            recorded.host_bytes,
            missed_evaluation=self._misses_evaluation and not (has_ended or evaluated_first),
            input_shapes=recorded.input_shapes,
            process_bytes=self._process_bytes,
            host_tensor_bytes=self._gauge.host_tensor_bytes(),
            workers_bytes=recorded.workers_bytes,
        )

        def with_fullest(stretches: list[_Stretch], margin: float) -> JobMemory:
            found = self._with_fullest_step(memory, recorded, stretches, margin)
            for growth in self._growths:
                goes_on = self._is_growing and growth is self._growths[-1]
                found = growth.added_to(found, has_ended=has_ended, goes_on=goes_on)
            return found

        running = with_fullest(self._stretches[1:], 1)
        job = structs.replace(
            with_fullest(self._stretches, _NOTABLY_MORE),
            batch_peak_bytes=running.peak_bytes * (running.peak_cause in FOLLOW_THE_BATCH),
        )
        return twin.map_steps(lambda step: replace(step, job_memory=job))

    def _with_fullest_step(
        self, memory: JobMemory, known: _Recorded, stretches: list[_Stretch], margin: float
    ) -> JobMemory:
        def peak_of(stretch: _Stretch) -> int:
            """An evaluation before training comes again, and then beside the optimizers' state."""
            return stretch.peak_bytes + known.state_bytes * stretch.is_early_evaluation

        fullest, recorded = max(stretches, key=peak_of), known.stretch
        # A probe of the usual step knows less of it than the recording does.
        is_usual = fullest.calls == recorded.calls and not (self._gauge.is_on or fullest.does_other_work)
        if is_usual or peak_of(fullest) <= recorded.peak_bytes * margin:
            return memory
        size, usual = (max(each.calls.values(), default=0) for each in (fullest, recorded))
        cause, scale = self._cause(fullest, recorded), size / max(usual, 1)
        return structs.replace(memory, peak_bytes=peak_of(fullest), peak_cause=cause, peak_scale=scale)

    @property
    def _misses_evaluation(self) -> bool:
        return self._finder.training and self._may_evaluate and not self._saw_other_work

    def _is_growth_in_doubt(self) -> bool:
        """Whether more steps of an inference might show how it goes on."""
        if self._finder.training:
            return False
        is_open = self._growths[-1].is_in_doubt if self._is_growing else self._trend()
        return bool(is_open or Stairs.of(self._readings()[0]).rises)

    def _called(self, call: Call | None, size: int) -> Callable[[object], None] | None:
        finder, is_running = self._finder, self._finder.process is not None
        begins_training = (
            call and call.trains and not finder.training and self._stretches[-1].is_early_evaluation
        )
        if call is not None and (len(self._stretches) == 1 or begins_training):
            self._end_stretch(was_recorded=False)
            self._gauge.reset()
        stretch = self._stretches[-1]
        if finder.last.completed > 1 and call not in self._last_sizes and not (call and call.trains):
            stretch.does_other_work, self._saw_other_work = True, self._saw_other_work or finder.training
        if call is not None:
            stretch.calls[call] = max(stretch.calls.get(call, 0), size)
            if self._probe is not None and len(self._probe.writer.tapes[0].entries) > _MOST_PROBED_OPS:
                self.end_probe()
        is_wanted = self._is_larger(call, size) if call else stretch.does_other_work
        if not is_wanted or self._probe or self._gauge.is_on:
            return None
        self._probe, self._was_probed = Probe(self.placements, finder.optimizers), True
        # What follows a trial call may be more of the setup, which is no place for a recorder.
        return (
            None
            if is_running or (finder.optimizers and torch.is_grad_enabled())
            else lambda _: self.end_probe()
        )

    def _is_larger(self, call: Call, size: int) -> bool:
        """Than any input that was probed. One that grows with every token is extrapolated instead."""
        # An evaluation before training is probed again beside the optimizer's state.
        key = call, self._finder.training or call.trains
        (older, last), probed = self._last_sizes.get(call, (size, size)), self._probed.get(key, -1)
        self._last_sizes[call] = last, size
        if size <= probed * (2 if size - last == last - older > 0 and not self._finder.training else 1.02):
            return False
        self._probed[key] = size
        return True

    def _end_stretch(self, *, was_recorded: bool) -> None:
        self.placements.stop()
        self.end_probe()
        stretch = self._stretches[-1]
        if self._gauge.is_on:
            stretch.level_bytes, peak = self._gauge.read()
            # A real allocator also counts the recorder's tensors, and cuDNN's trials on every new shape.
            is_tuning = (
                torch.backends.cudnn.benchmark
                and stretch.calls
                and all(each.calls != stretch.calls for each in self._stretches[-50:-1])
            )
            stretch.peak_bytes = peak if self._is_fake or not (was_recorded or is_tuning) else 0
        has_state = any(optimizer.state for optimizer in self._finder.optimizers)
        self._stretches.append(_Stretch(has_optimizer_state=has_state))

    def _after_record(self, writer: TapeWriter, stretch: _Stretch, shapes: Shapes) -> _Recorded:
        self._may_evaluate = running_code_mentions(_EVALUATION_WORDS)
        with no_modes():
            writer.assign_roles(self._finder.optimizers)
        tape, owners = writer.tapes[-1], writer.identities.owners()
        touched = {storage: owner for storage, owner in owners.items() if storage.last_use >= tape.first}
        if self._gauge.is_on:
            touched = {storage: owner for storage, owner in touched.items() if self._gauge.holds(owner)}
            untouched, host = max(stretch.level_bytes - sum(each.nbytes for each in touched), 0), 0
        else:
            residents = self.placements.residents(self._finder.optimizers)
            idle = (each for each in residents if writer.identities.storage_of(each) not in touched)
            untouched = sum(each.untyped_storage().nbytes() for each in idle)
            host = self.placements.data_bytes(tape, owners)
            loaded = {
                view.storage for e in tape.entries if e.place.phase is Phase.LOADING for view in e.outputs
            }
            touched = {storage: owner for storage, owner in touched.items() if storage not in loaded}
        made: References = {
            storage: weakref.ref(owner)
            for storage, owner in touched.items()
            if storage.made_by_op and storage.born >= tape.first
        }
        state = sum(storage.nbytes for storage in touched if storage.role == "optimizer_state")
        held, workers = self._holdings(), self._gauge.workers_bytes()
        return _Recorded(stretch, running_loops(), untouched, host, state, made, held, shapes, workers)

    def _holdings(self) -> Holdings | None:
        with no_modes():
            return None if self._finder.training else holdings(on_gpu=self._gauge.is_on)

    def _after_next(self, session: Session, following: Tape, completed: int) -> None:
        """Of the step after the recorded one."""
        self._has_looked, self._nominal_s = session is self._last_look, session.nominal_s
        recorded, tape = self._recorded[session], session.findings.tapes[0]
        self._first_loops, held = self._first_loops or recorded.loops, self._holdings()
        gain = max(held.gains(recorded.held, 0).values(), default=0) if held and recorded.held else 0
        found, step = self._growth(recorded, tape, following, completed, gain)
        levels, peaks = self._readings()
        if held and recorded.held:
            batches = {size for shape in self._finder.last.shapes for size in shape[:1]}
            seen = History(levels, peaks, self._first_loops, batches)
            with no_modes():
                found = bounded(found, step, recorded.held, held, seen)
        is_cache = found.is_in_step and not self._finder.training
        steps = int(min(found.lasts, 1000)) + 1
        rises = found.peak_after(steps) - found.peak_after(0) > steps * NEGLIGIBLE_GROWTH
        self._is_growing = is_cache or rises or found.most_blocks > 0
        if self._growths and found.continues(earlier := self._growths[-1]):
            self._growths.pop()  # more is known of it now
            # A buffer that was emptied within one loop has been seen at its fullest.
            is_one_loop = found.left.at_most != earlier.left.at_most or not found.is_certain
            if held and is_one_loop and has_fallen_back(levels[earlier.completed - completed - 2 :]):
                self._is_growing = False
        self._growths += [found] * self._is_growing

    def _growth(
        self, recorded: _Recorded, tape: Tape, following: Tape, completed: int, gain: int
    ) -> tuple[Growth, GrowingStep | None]:
        """`gain` is the most that a variable of an inference has gained in the following step."""
        loops, infers = running_loops(), not self._finder.training
        left = steps_left(recorded.loops, loops, completed)
        # An iteration may take two steps, as with classifier-free guidance, each with a cache of its own.
        over_two = steps_left(self._loops_at_look, loops, completed, apart=2) if self._has_looked else left
        is_regular = (over_two.at_most or 0) <= 1.5 * (left.at_most or 0) + 2
        put_by, rest = self._put_by(recorded, tape, following), recorded.untouched_bytes - recorded.host_bytes
        sizes = [sum(each.calls.values()) for each in self._stretches[2:-1][-8:]]
        window = next((loop.window for loop in loops if loop.window), None)
        if is_regular and self._finder.cycle.period == 1:
            step = GrowingStep.of(tape, following, window, is_steady=infers and sizes == sorted(sizes))
            if step is not None:
                return _from_step(step, completed, left, rest, put_by, is_certain=infers), step
        appended = appended_bytes(following).values()
        # The old part of one cache is alive beside the new.
        rate = sum(appended) + max(appended, default=0) // (1 if is_regular else 2)
        if gain and not (appended or (put_by and not self._gauge.is_on)):
            # An output that is kept may also be the next step's input.
            alive = (storage for storage, owner in recorded.made.items() if self.placements.stays(owner()))
            rate = put_by = min(sum(storage.nbytes for storage in alive), gain)
        else:
            rate += put_by if appended or not self._gauge.is_on else 0
        rate = self._trend() or rate
        now = max(each.peak_bytes for each in self._stretches[-8:])
        if rate and not self._gauge.is_on:
            now = int(live_on_gpu(tape).max()) + rest + put_by * completed + 2 * rate
        is_certain = infers and bool(appended or self._trend())  # one step's gain may be chance
        left = left if is_regular else over_two
        found = Growth(completed, left, lambda steps: now + rate * (steps + 1), bool(appended), is_certain)
        return found, None

    def _put_by(self, recorded: _Recorded, tape: Tape, following: Tape) -> int:
        """What the recorded step left, and the next neither used nor freed."""
        # A queue of fixed length has let go of what it had at the first look.
        is_bounded = self._has_looked and any(owner() is None for owner in self._kept.values())
        caches = appended_bytes(tape)
        self._kept = {
            storage: owner
            for storage, owner in recorded.made.items()
            if storage.last_use < following.first
            and not (storage.role or storage in caches)
            and self.placements.stays(owner())
        }
        return 0 if is_bounded else sum(storage.nbytes for storage in self._kept)

    def _readings(self) -> tuple[list[int], list[int]]:
        """Each step's level and peak."""
        stretches = self._stretches[2:-1] if self._gauge.is_on else []
        return [each.level_bytes for each in stretches], [each.peak_bytes for each in stretches]

    def _trend(self) -> int:
        levels, peaks = self._readings()
        latest = [] if self._finder.training else since_last_fall(levels)
        return max(steady_growth(levels), steady_growth(peaks)) or steady_growth(latest)

    def _cause(self, stretch: _Stretch, recorded: _Stretch) -> str:
        usual = recorded.calls
        others = {call for call, size in stretch.calls.items() if size > usual.get(call, -1)}
        if stretch is self._stretches[0]:
            return "setup"
        if self._finder.training and any(not call.trains for call in others - usual.keys()):
            return "evaluation"
        if (
            others - usual.keys()
            and any(call.detail[:1] == (1,) for call in usual)
            and not self._finder.training
        ):
            return "prefill"
        if others & usual.keys():
            return "larger_batch"
        has_more = stretch.level_bytes - recorded.level_bytes > (stretch.peak_bytes - recorded.peak_bytes) / 2
        return "accumulation" if has_more and not (others or stretch.does_other_work) else "other_step"


def _from_step(
    step: GrowingStep, completed: int, left: StepsLeft, rest: int, put_by: int, *, is_certain: bool
) -> Growth:
    def peak_after(steps: int) -> int:
        later = steps + 2  # The step that now begins is the second after the recorded one.
        return step.peak_bytes(later) + rest + put_by * later

    lasts = math.inf if put_by > NEGLIGIBLE_GROWTH else step.last_growth
    return Growth(completed, left, peak_after, True, is_certain, lasts, step.length + 2)
