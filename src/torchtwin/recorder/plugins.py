"""The plug-ins of `capture` and `verify`."""

import os
import time

import torch

from torchtwin.agent.link import Link, flush_open_files
from torchtwin.agent.plan import Plan
from torchtwin.agent.plugin import Plugin, rank_and_world
from torchtwin.agent.steps import Boundary, Change
from torchtwin.agent.torch_hooks import gpu_in_use
from torchtwin.recorder.autocast import IdleAutocast
from torchtwin.recorder.choice import Choice, StepChooser
from torchtwin.recorder.loading import watch_loading
from torchtwin.recorder.memory_watch import MemoryWatch
from torchtwin.recorder.protocol import CaptureSettings, Outcome, PaceSettings, Start, Status
from torchtwin.recorder.session import Session
from torchtwin.replayer.probes.pacer import Pacer
from torchtwin.torch_private.compiler.marks import mark_compiled_code
from torchtwin.twin import file

_STATUS_EVERY_S = 2
_TIME_TO_BE_STOPPED_S = 0.5


class Capture(Plugin):
    def __init__(self, link: Link, plan: Plan) -> None:
        super().__init__(link, plan)
        self.settings = settings = link.read("settings", CaptureSettings)
        self._unmark = mark_compiled_code()
        self._unwatch_loading, self._autocast = watch_loading(), IdleAutocast()
        self._pinned = bool(
            settings.start or plan.skip is not None or plan.step_on not in (None, "optimizer")
        )
        skip = settings.start.completed if settings.start else self.steps.skip
        self._chooser = StepChooser(
            self.steps, self._new_session, settings.steps, skip=skip, pinned=self._pinned
        )
        self._status_at, self._is_training = 0.0, False
        self._choice: Choice | None = None
        """Once it has been made, more steps may be watched for their memory."""
        self._memory = self._watch_memory()

    def boundary(self, step: Boundary) -> None:
        step = self._memory.before(step, self._chooser.session) if self._memory else step
        self._take(step)
        if self._memory:
            self._memory.after()

    def _take(self, step: Boundary) -> None:
        if self.settings.start and self.settings.start.training != self.steps.training:
            return
        # Seldom, since it wakes another process.
        if time.monotonic() > self._status_at + _STATUS_EVERY_S:
            activity = (
                "watching calls until training begins" if self.steps.expects_training else "watching steps"
            )
            local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if rank_and_world()[1] > 1 else 1
            self.link.send(
                "status", Status(activity, step.completed + 1, local_ranks, self._chooser.steps_to_watch)
            )
            self._status_at = time.monotonic()
        if self._choice is None:
            self._chooser.boundary(step)
            self._choice = self._chooser.choice() if self._chooser.is_complete else None
            self._is_training = self.steps.training
        until = self.settings.watch_until or 0 if self._pinned else None
        if self._choice and not (self._memory and self._memory.goes_on(step, until=until)):
            self._deliver(self._outcome(self._choice))

    def restart(self, change: Change) -> None:
        if self._memory:
            self._memory.end_probe()
        if self._choice is None:
            self._chooser.restart(change)

    def resume(self) -> None:
        if self._choice is None:
            self._chooser.resume()

    def give_up(self, reason: str) -> None:
        if not self.settings.keep_running:
            self.link.send_last("gave_up", reason)

    def finish(self, *, failed: bool) -> None:
        if failed and not self._chooser.has_measured:
            return
        if self._memory:
            self._memory.end_probe()
        if self._choice is None:
            self._choice, self._is_training = self._chooser.choice(), self.steps.training
        if self._choice:
            self.link.send("outcome", self._outcome(self._choice, has_ended=not failed))
        else:
            self.link.send("shortage", self.steps.census())

    def _new_session(self, skip: int) -> Session:
        usual_shapes = self.settings.steps == 1 and not self._pinned
        return Session(skip, self.settings.steps, lambda: self.steps.optimizers, usual_shapes=usual_shapes)

    def _watch_memory(self) -> MemoryWatch | None:
        if not self.settings.follows_memory:
            return None
        watch = MemoryWatch(self.steps, self._new_session)
        watch.placements.start()
        return watch

    def _outcome(self, choice: Choice, *, has_ended: bool = False) -> Outcome:
        twin, start = choice.twin, Start(self._is_training, choice.start)
        if (memory := self._memory) is not None:
            self._memory = None
            memory.close()
            twin = memory.added_to(twin, choice.session, has_ended=has_ended)
        return Outcome(file.encode(twin), *choice[1:4], start, choice.timed_under_cupti)

    def _deliver(self, outcome: Outcome) -> None:
        if not self.settings.keep_running and not self._has_peers():
            self.link.send_last("stopping", outcome)
        self.steps.close()
        self._unmark()
        self._unwatch_loading()
        self._autocast.close()
        flush_open_files()
        self.link.send("outcome" if self.settings.keep_running else "stopping", outcome)
        # Another rank may need more steps, and this one in its collectives.
        time.sleep(0 if self.settings.keep_running else _TIME_TO_BE_STOPPED_S)

    def _has_peers(self) -> bool:
        return rank_and_world()[1] > 1


class Verify(Plugin):
    """It takes a few steps at a time, from where a capture found the usual ones to begin."""

    def __init__(self, link: Link, plan: Plan) -> None:
        super().__init__(link, plan)
        self._pace, self._pacer = link.read("settings", PaceSettings), list[Pacer]()
        if self._pace.eager:
            IdleAutocast()  # As in the capture, where it kept the script from compiling.

    def boundary(self, step: Boundary) -> None:
        start = self._pace.start
        if self._pacer:
            self._pacer[0].after_step(typical=step.typical, late_s=step.late_s)
        elif start.training == self.steps.training and step.completed > start.completed:
            if self._pace.threads:
                torch.set_num_threads(self._pace.threads)
            self._pacer.append(Pacer(self.link, "cpu" if (gpu := gpu_in_use()) is None else f"cuda:{gpu}"))
        if self._pacer:
            self._pacer[0].before_step()

    def resume(self) -> None:
        if self._pacer:
            self._pacer[0].resume()

    def finish(self, *, failed: bool) -> None:
        if self._pacer:
            self._pacer[0].close()
