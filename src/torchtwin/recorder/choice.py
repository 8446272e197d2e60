"""Choosing the step to keep. Each kind that becomes the usual one is captured, until enough have been watched.

The choice goes by counts of steps and by their FLOPs, so it is the same on a fast machine and a slow one.

- 100 steps, or as few as 8: fewer where 100 would take over 30 s at 50 GFLOP/s on a CPU, or 200 TFLOP/s on a GPU.
- At least 24: the script began with other calls, such as an evaluation.
- Three times as many: an optimizer has not stepped, or over a tenth of the parameters are frozen.
- Ten times as many: there is no training so far, but a module of yours that it imported speaks of some.
- Up to 1,024 updates: a second rollout is awaited.
- Up to 20,000 calls, or 2,000: training is awaited, because an optimizer exists, or the script's source speaks of
  training. `--step-on MODULE` does not wait.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from torchtwin.agent.census import Census
from torchtwin.agent.steps import Boundary, Change, StepFinder
from torchtwin.errors import Notice
from torchtwin.recorder.session import Session
from torchtwin.twin import Twin

_WATCH_S, _FEWEST_WATCHED, _MOST_WATCHED = 30, 8, 100
"""In the seconds of `Session.nominal_s`, and in iterations."""
_LONGER = 3
"""Where a script shows that it may change."""
_BEFORE_TRAINING = 10
"""Where it has only called a model so far, but has imported code that trains."""


class Choice(NamedTuple):
    twin: Twin
    rule: str
    explanation: str
    is_notable: bool
    """Whether a later user of the twin should be given the explanation too."""
    start: int
    """As in `Session`."""
    timed_under_cupti: bool
    session: Session


class StepChooser:
    """With `pinned`, the user has said where to record, so nothing more is watched."""

    def __init__(
        self,
        finder: StepFinder,
        new_session: Callable[[int], Session],
        steps: int,
        *,
        skip: int,
        pinned: bool,
    ) -> None:
        self.is_complete = self.has_measured = self._is_settled = False
        self._finder, self._new_session, self._steps = finder, new_session, steps
        self._skip, self._pinned = skip, pinned
        self._session: Session | None = None
        self._census: Census | None = None
        self._longest: tuple[float, Session, Census] | None = None
        """Of the earlier sessions, the one whose kind lasted longest."""
        self._watch: float | None = None
        self._seen, self._seen_recorded = 0, False
        """Of this session: its steps, and whether `_census` is from after the recorded one."""

    @property
    def session(self) -> Session | None:
        return self._session

    @property
    def steps_to_watch(self) -> int | None:
        return None if self._watch is None else round(self._watch)

    def boundary(self, step: Boundary) -> None:
        if (
            self._session
            and not (self._pinned or self._is_settled)
            and self._has_odd_shapes(self._session, step)
        ):
            self.restart("phase")
        if self.is_complete:
            return
        self._session = self._session or self._new_session(self._skip)
        self._session.boundary(step)
        self._seen += 1
        if step.typical or not self._census or not self._seen_recorded:
            self._census, self._seen_recorded = self._finder.census(), bool(self._session.recorded)
        # A step of another kind may be the first of many.
        self._is_settled = self._is_settled or (step.typical and self._has_watched)
        self.has_measured |= self._session.is_complete
        self.is_complete = self._is_settled and self._session.is_complete

    def restart(self, change: Change) -> None:
        has_recorded = self._session is not None and len(self._session.recorded) >= self._steps
        is_final = change == "phase" if self._pinned else change != "training" and self._is_settled
        if has_recorded and is_final:
            self.is_complete = True
            return
        self.close()
        if change == "training":
            self._longest, self.has_measured = None, False
        elif self._session and self._census and has_recorded:
            # Part of a cycle is a last resort.
            lasted = self._lasted(self._session) if change == "phase" else 0
            if not self._longest or lasted >= self._longest[0] or change != "phase":
                self._longest = lasted, self._session, self._census
        self._session = self._census = self._watch = None
        self._is_settled, self._seen = False, 0

    def resume(self) -> None:
        if self._session is not None:
            self._session.resume()

    def close(self) -> None:
        if self._session is not None:
            self._session.close()

    def choice(self, rule: str | None = None) -> Choice | None:
        """`rule` says what a step is, if not what the finder takes it for."""
        self.close()
        session, census, now = self._session, self._census, self._finder.census()
        has_recorded = session is not None and len(session.recorded) >= self._steps
        # If the script has ended, it is known which kind it ran most.
        if (
            self._longest
            and not self.is_complete
            and not (has_recorded and self._lasted(session) >= self._longest[0])
        ):
            _, session, census = self._longest
        elif session is None or census is None or not has_recorded:
            return None
        census = structs.replace(census, completed=now.completed, kinds=now.kinds, calls=now.calls)
        twin, number = session.twin(), session.recorded[0].step.completed
        notes = [_under_cupti(session.start)] if session.findings.timed_under_cupti else []
        if not rule and now.rule != census.rule:
            notes.append(
                Notice(
                    "step-choice",
                    f"Later, a step was {now.rule}, but too late or too briefly for one to be recorded.",
                )
            )
        return Choice(
            replace(twin, notes=(*twin.notes, *notes)),
            rule or census.rule or "",
            f"Recorded step {number}, {rule}."
            if rule
            else census.choice(number, slow_start=session.started_slowly),
            not rule and (any(census.others()) or census.period > 1),
            session.start,
            session.findings.timed_under_cupti,
            session,
        )

    @property
    def _has_watched(self) -> bool:
        finder, session = self._finder, self._session
        if finder.expects_training or session is None or not session.recorded:
            return False
        if self._pinned:
            return True
        iterations = finder.cycle.iterations
        if self._watch is None and iterations >= _FEWEST_WATCHED:
            longer = _LONGER if finder.has_idle_parts else _BEFORE_TRAINING if finder.could_train else 1
            fewest = _FEWEST_WATCHED * (_LONGER if finder.has_other_calls or longer > 1 else 1)
            affordable = _WATCH_S * longer * finder.cycle.period / max(session.nominal_s, 1e-6)
            self._watch = min(max(affordable, fewest), _MOST_WATCHED * longer)
        # A new kind must last a little, unless the script never stops changing.
        is_steady = self._seen > _FEWEST_WATCHED or iterations > 2 * _LONGER * _MOST_WATCHED
        return (
            self._watch is not None and iterations >= self._watch and is_steady and not finder.expects_rollout
        )

    def _has_odd_shapes(self, session: Session, step: Boundary) -> bool:
        recorded = session.recorded if self._steps == 1 else []
        return bool(recorded) and step.usual_shapes not in (None, recorded[0].step.shapes)

    def _lasted(self, session: Session | None) -> float:
        """In nominal seconds."""
        steps = self._finder.last.completed - session.recorded[0].step.completed + 1 if session else 0
        return steps * session.nominal_s if session else 0


def _under_cupti(start: int) -> Notice:
    return Notice(
        "profiler-overhead",
        "The steps were timed after the profiler had run on earlier ones, which slows every launch on a GPU. "
        f"--skip {start} avoids that.",
    )
