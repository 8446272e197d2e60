"""The plug-in of a trial. It pauses the script between steps, and runs them as it is asked to."""

import os
import sys
import timeit
from collections.abc import Generator
from typing import Any

import psutil
import torch

from torchtwin.agent.eager import force_eager
from torchtwin.agent.link import Link, printable
from torchtwin.agent.plan import Plan
from torchtwin.agent.plugin import Plugin, has_ranks
from torchtwin.agent.steps import Boundary
from torchtwin.agent.torch_hooks import gpu_in_use
from torchtwin.diagnosis.inside import loaders, start, values
from torchtwin.diagnosis.inside.anomaly import AnomalyMode
from torchtwin.diagnosis.inside.batches import Batches
from torchtwin.diagnosis.inside.libraries import Libraries
from torchtwin.diagnosis.inside.line_clock import LineClock
from torchtwin.diagnosis.inside.operator_times import OperatorTimes, operator_times
from torchtwin.diagnosis.inside.outcomes import Outcomes
from torchtwin.diagnosis.inside.repeatability import make_repeatable
from torchtwin.diagnosis.inside.tables import Tables
from torchtwin.diagnosis.protocol import Profile, Reply, Request, Run, Settings
from torchtwin.patches import replace
from torchtwin.replayer.runtime.clock import StepClock
from torchtwin.torch_private import profiler
from torchtwin.twin import file

Steps = Generator[None, None, None]
"""Yields to let one step run."""

_ROOM_FOR_TWO = 0.4
"""The most of a machine's or a GPU's memory that a script may take, if a second copy is to fit beside it."""


class Diagnosis(Plugin):
    def __init__(self, link: Link, plan: Plan) -> None:
        settings = link.read("settings", Settings)
        # Unlike `is_available`, counting leaves the script free to set CUDA_VISIBLE_DEVICES, and to fork.
        self._fake = _fake_device() if settings.fake_device and not torch.cuda.device_count() else None
        make_repeatable(settings.determinism)
        force_eager()
        loaders.watch_loaders()
        self._anomaly, self._tables = AnomalyMode(), Tables() if settings.watch else None
        self._batches = None if settings.batches is None else Batches(settings.batches)
        self._libraries = settings.libraries
        self._outcomes, self._reply = Outcomes(), Reply()
        self._script: Steps | None = None
        self._gpu: int | None = None
        self._clock, self._marks = StepClock(cuda=False), list[tuple[Any, Any]]()
        self._lines: LineClock | None = None
        self._operators, self._leads = OperatorTimes(), True
        self._take_rank(int(os.environ.get("LOCAL_RANK") or 0))
        super().__init__(link, plan)

    def boundary(self, step: Boundary) -> None:
        if self._script is None and has_ranks() and "LOCAL_RANK" not in os.environ:
            self._take_rank(torch.distributed.get_rank())
        if not self._leads or (self.steps.counts_module_calls and self.steps.expects_training):
            return
        if self._script is None:
            if self.steps.counts_module_calls:
                self._outcomes.watch_outputs()
            self._outcomes.note(step.completed)
            self._script = self._serve() if step.completed >= self.steps.skip else None
        if self._script is not None:
            next(self._script)

    def finish(self, *, failed: bool) -> None:
        sys.settrace(None)
        if (census := self.steps.census()).saw_anything and self._leads:
            self._reply.ended, self._reply.census, self._reply.sightings = True, census, values.sightings()
            self._send()

    def _take_rank(self, rank: int) -> None:
        """This machine's first rank is looked at. The others wait for it in their collectives, and print nothing."""
        if rank and self._leads:
            self._leads = False
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

    def _serve(self) -> Steps:
        self._gpu = None if self._fake else gpu_in_use()
        self._clock = StepClock(self._gpu is not None, self._gpu)
        while True:
            self._send()
            request = self.link.receive().read(Request)
            # Anomaly detection would add to every line, and hide the rest.
            self._anomaly.mute(request.action in ("trace", "profile"))
            yield from getattr(self, f"_{request.action}")(request.steps)

    def _run(self, steps: int) -> Steps:
        for _ in range(steps):
            began = self._clock.mark()
            yield
            self._marks.append((began, self._clock.mark()))
            self._outcomes.note(self.steps.last.completed)

    def _run_undebugged(self, steps: int) -> Steps:
        self._anomaly.mute(True)
        yield from self._run(steps)

    def _trace(self, steps: int) -> Steps:
        lines = self._lines = self._lines or LineClock(self._libraries)
        for _ in range(steps):
            self._wait()
            lines.start()
            yield
            lines.stop()
            self._outcomes.note(self.steps.last.completed)
        self._note_profile(lines)

    def _profile(self, _: int) -> Steps:
        lines = self._lines = self._lines or LineClock(self._libraries)
        running = [] if profiler.is_running() else [profiler.Profiler(cuda=self._gpu is not None)]

        def give_way() -> None:
            while running:
                running.pop().stop()

        undo = profiler.watch_other_profilers(give_way)
        lines.start(note_autograd=True)
        yield
        step_ms = lines.stop()
        undo()
        self._wait()
        if running:
            events = running[0].stop().events()
            self._operators = operator_times(events, lines.model_started_us, step_ms)
            lines.note_operators(events)
        self._outcomes.note(self.steps.last.completed)
        self._note_profile(lines)

    def _watch(self, steps: int) -> Steps:
        assert self._tables is not None
        libraries, self._tables.is_looking = Libraries(), True
        self._anomaly.begin_step()
        for number in range(steps):
            values.begin_step()
            yield from self._run(1)
            values.end_step()
            self._libraries = self._libraries if number else libraries.watch()
            self._reply.run = Run(
                self._tables.seen, self._anomaly.turned_on_at, self._libraries, self.steps.training
            )
        self._reply.sightings, self._tables.is_looking = values.sightings(), False

    def _record(self, _: int) -> Steps:
        from torchtwin.recorder.fake.session import FakeSession
        from torchtwin.recorder.observations import StepMode
        from torchtwin.recorder.places import Places
        from torchtwin.recorder.session import Session

        Places.prefers_libraries = True
        options: tuple[int, int, Any] = (0, 1, lambda: self.steps.optimizers)
        session = FakeSession(self._fake, None, *options) if self._fake else Session(*options)
        session.boundary(Boundary(0))
        while not session.findings.of(StepMode.FOLLOW):
            yield
            session.boundary(self.steps.last)
        self._reply.twin = file.encode(session.twin())

    def _note_profile(self, lines: LineClock) -> None:
        frames, before_model_ms = lines.frames(self._operators.backward_shares)
        self._wait()
        sample = torch.zeros(2, device="cpu" if self._gpu is None else self._gpu)
        read_us = min(timeit.repeat(lambda: sample[1].item(), number=100, repeat=5)) * 1e4
        self._reply.profile = Profile(
            frames,
            before_model_ms,
            *self._operators[:3],
            read_us,
            self._gpu is not None,
            *self._operators[4:],
            loaders.workers,
        )

    def _send(self) -> None:
        reply, self._reply = self._reply, Reply()
        reply.step_ms, self._marks = [self._clock.elapsed_ms(*marks) for marks in self._marks], []
        reply.outcomes, reply.printed = self._outcomes.collect(), printable("".join(start.printed))
        start.printed.clear()
        if self._batches is not None:
            reply.batches, self._batches.recorded = self._batches.recorded, []
        shares = [psutil.Process().memory_info().rss / psutil.virtual_memory().total]
        if self._gpu is not None:
            board = torch.cuda.get_device_properties(self._gpu)
            reply.gpu = board.name
            shares.append(torch.cuda.max_memory_reserved(self._gpu) / board.total_memory)
        groups = [group for optimizer in self.steps.optimizers for group in optimizer.param_groups]
        reply.trains_on_device = any(each.is_cuda for group in groups for each in group["params"][:1])
        reply.runs_alone = has_ranks() or max(shares) > _ROOM_FOR_TWO
        self.link.send("reply", reply)

    def _wait(self) -> None:
        if self._gpu is not None:
            torch.cuda.synchronize(self._gpu)


def _fake_device() -> Any:
    from torchtwin.fake_cuda.device import FakeDevice

    def over_gloo(join: Any) -> Any:
        def joining(backend: object = None, *args: Any, device_id: object = None, **kwargs: Any) -> Any:
            return join("gloo", *args, **kwargs)

        return joining

    device = FakeDevice(real_values=True, count=int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
    device.install()
    if torch.distributed.is_available():  # Its tensors lie in the host's memory, which NCCL cannot send.
        replace(torch.distributed, "init_process_group", over_gloo)
    return device
