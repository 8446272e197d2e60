"""The hook inside a trial. It pauses the script between steps, and runs them as it is asked to."""

import importlib
import os
import sys
import time
import timeit
from collections.abc import Generator
from contextlib import suppress
from functools import partial
from multiprocessing.util import Finalize
from typing import Any

import torch

from torchtwin.diagnosis.inside import operator_times, shadow, values
from torchtwin.diagnosis.inside.line_clock import LineClock
from torchtwin.diagnosis.inside.outcomes import Outcomes, seed_everything
from torchtwin.diagnosis.protocol import Profile, Reply, Request, Settings
from torchtwin.launch.link import Link
from torchtwin.launch.steps import StepFinder
from torchtwin.probes import profiler
from torchtwin.recorder.eager import force_eager
from torchtwin.twin import file

Steps = Generator[None, None, None]
"""Yields to let one step run."""

_NATIVE_WRITERS = (
    ("torch._C", "PyTorchFileWriter", 0),
    ("safetensors", "serialize_file", 1),
    ("sqlite3", "connect", 0),
)


def install(link: Link) -> None:
    _redirect_native_writers()
    _Script(link, link.settings(Settings))


def _redirect_native_writers() -> None:
    """These open their files in C++ or Rust, where the shadow does not see it."""
    assert shadow.current is not None
    for module_name, name, position in _NATIVE_WRITERS:
        with suppress(ImportError):
            module, place = (
                importlib.import_module(module_name),
                partial(shadow.current.for_writing, keep=name == "connect"),
            )
            setattr(module, name, shadow.redirected(getattr(module, name), place, position))


class _Script:
    def __init__(self, link: Link, settings: Settings) -> None:
        self._link, self._settings = link, settings
        self._fake: Any = None
        if settings.fake_device and not torch.cuda.is_available():
            from torchtwin.emulation.fake_device.device import FakeDevice

            self._fake = FakeDevice(real_values=True)
            self._fake.install()
        seed_everything()
        force_eager()
        self._outcomes, self._reply = Outcomes(), Reply()
        self._finder = StepFinder(self, settings.skip, settings.step_on)
        self._steps: Steps | None = None
        self._clock: LineClock | None = None
        self._operators = operator_times.OperatorTimes()
        self._completed, self._process = 0, 0
        self._report_the_end()

    def boundary(self, completed: int) -> None:
        if not _leads() or (self._finder.counts_module_calls and self._finder.may_train_later):
            return
        self._completed = completed
        if self._steps is not None:
            next(self._steps)
            return
        self._report_the_end()
        if self._finder.counts_module_calls:
            self._outcomes.watch_outputs()
        self._note_outcome()
        if completed >= self._settings.skip:
            self._steps = self._serve()
            next(self._steps)

    def restart(self) -> None:
        """Boundaries that training may still undo were not counted."""

    def _serve(self) -> Steps:
        while True:
            self._send()
            request = self._link.receive().read(Request)
            yield from getattr(self, f"_{request.action}")(request.steps)

    def _run(self, steps: int) -> Steps:
        for _ in range(steps):
            began = self._now()
            yield
            self._reply.step_ms.append((self._now() - began) * 1000)
            self._note_outcome()

    def _trace(self, steps: int) -> Steps:
        clock = self._clock = self._clock or LineClock()
        for _ in range(steps):
            clock.start()
            yield
            clock.stop()
            self._note_outcome()
        self._note_profile(clock)

    def _profile(self, _: int) -> Steps:
        clock = self._clock = self._clock or LineClock()
        running = None if profiler.is_running() else operator_times.start_profiler(cuda=self._on_gpu)
        clock.start(note_autograd=True)
        yield
        clock.stop()
        if running is not None:
            self._operators = operator_times.finish(running, clock.model_started_ns or 0)
        self._note_outcome()
        self._note_profile(clock)

    def _watch(self, steps: int) -> Steps:
        for _ in range(steps):
            values.begin_step()
            yield
            values.end_step()
            self._reply.step_ms.append(0)
            self._note_outcome()
        self._reply.sightings = values.sightings()

    def _record(self, _: int) -> Steps:
        from torchtwin.recorder.fake.session import FakeSession
        from torchtwin.recorder.session import Session

        options: tuple[int, int, Any] = (0, 1, lambda: self._finder.optimizers)
        session = FakeSession(self._fake, None, *options) if self._fake else Session(*options)
        session.boundary(0)
        for position in (1, 2):
            yield
            session.boundary(position)
            self._note_outcome()
        self._reply.twin = file.encode(session.twin())

    def _note_outcome(self) -> None:
        self._reply.outcomes.append(self._outcomes.take(self._completed))

    def _note_profile(self, clock: LineClock) -> None:
        frames, before_model_ms = clock.frames(self._operators.backward_shares)
        sample = torch.zeros(2, device="cpu")
        read_us = min(timeit.repeat(lambda: sample[1].item(), number=100, repeat=5)) * 1e4
        self._reply.profile = Profile(frames, before_model_ms, *self._operators[:2], read_us)

    @property
    def _on_gpu(self) -> bool:
        return self._fake is None and torch.cuda.is_initialized()

    def _now(self) -> float:
        if self._on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def _send(self) -> None:
        reply, self._reply = self._reply, Reply()
        reply.gpu = torch.cuda.get_device_name() if self._on_gpu else None
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            reply.printed = os.fstat(1).st_size
        self._link.send("reply", reply)

    def _report_the_end(self) -> None:
        if self._process != os.getpid():
            self._process = os.getpid()
            Finalize(None, self._end, exitpriority=100)

    def _end(self) -> None:
        sys.settrace(None)
        if self._finder.saw_anything and _leads():
            self._reply.ended, self._reply.sightings = True, values.sightings()
            self._reply.shortage = self._finder.explain_shortage(self._settings.skip + 4)
            self._send()


def _leads() -> bool:
    """Of several ranks, the first is looked at. The others wait for it in their collectives."""
    distributed = torch.distributed
    return not (distributed.is_available() and distributed.is_initialized()) or distributed.get_rank() == 0
