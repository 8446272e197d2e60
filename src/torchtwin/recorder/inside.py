"""The hook that `capture` puts inside the user's processes."""

import os
import sys
import time
from dataclasses import replace
from multiprocessing.util import Finalize

from torchtwin.agent.eager import force_eager
from torchtwin.agent.link import Link
from torchtwin.agent.steps import StepFinder
from torchtwin.recorder.protocol import CaptureSettings, Outcome, Status
from torchtwin.recorder.session import Session
from torchtwin.recorder.twin_maker import rank_and_world
from torchtwin.twin import file

_WAIT_FOR_TRAINING_S = 30


def install(link: Link) -> None:
    ScriptCapture(link, link.settings(CaptureSettings))


class ScriptCapture:
    def __init__(self, link: Link, settings: CaptureSettings) -> None:
        self._link, self._settings = link, settings
        self._finder = StepFinder(self, settings.skip, settings.step_on, self._give_up)
        self._restore_compile = force_eager()
        self._session: Session | None = None
        self._complete_since: float | None = None
        self._reported = False
        self._report_at_exit()

    def boundary(self, completed: int) -> None:
        settings = self._settings
        if self._session is None:
            self._report_at_exit()  # multiprocessing clears the finalizers of a process that it starts
            self._session = self._new_session()
        # Nothing is sent during timed steps: it would wake another process.
        if completed <= settings.skip + settings.steps:
            activity = "warming up" if completed < settings.skip else "recording and timing"
            self._link.send("status", Status(activity, completed + 1, _local_ranks()))
        self._session.boundary(completed, self._finder.input_shapes)
        if self._session.is_complete and not self._is_awaiting_training():
            if settings.keep_running:
                self._link.send("outcome", self._conclude())
            else:
                self._link.send_last("stopping", self._conclude())

    def restart(self) -> None:
        if self._session is not None:
            self._session.close()
        self._session = self._complete_since = None

    def _give_up(self, reason: str) -> None:
        if not self._settings.keep_running:
            self._link.send_last("gave_up", reason)

    def _new_session(self) -> Session:
        return Session(self._settings.skip, self._settings.steps, lambda: self._finder.optimizers)

    def _is_awaiting_training(self) -> bool:
        if self._complete_since is None:
            self._complete_since = time.monotonic() if self._finder.may_train_later else -_WAIT_FOR_TRAINING_S
        return time.monotonic() - self._complete_since < _WAIT_FOR_TRAINING_S

    def _conclude(self) -> Outcome:
        self._reported = True
        self._finder.close()
        session, settings = self._session, self._settings
        if session is not None:
            session.close()
        self._restore_compile()
        if session is None or session.recorded_steps < settings.steps:
            return Outcome(None, self._finder.explain_shortage(settings.skip + settings.steps))
        twin = session.twin()
        classes = {scope.type for step in twin.ranks[0].steps for scope in step.program.scopes}
        twin = replace(twin, notes=(*twin.notes, *self._finder.notes_on_rarer_work(classes)))
        return Outcome(file.encode(twin), self._finder.rule or "")

    def _report_at_exit(self) -> None:
        # Unlike atexit, this also runs in processes that multiprocessing started.
        Finalize(None, self._at_exit, exitpriority=100)

    def _at_exit(self) -> None:
        # After an uncaught exception the capture fails, whatever has been recorded.
        if not self._reported and not hasattr(sys, "last_value"):
            kind = "outcome" if self._finder.saw_anything else "idle"
            self._link.send(kind, self._conclude())


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if rank_and_world()[1] > 1 else 1
