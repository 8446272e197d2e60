"""The hook that `verify` puts inside the user's script, to run it a few steps at a time."""

from functools import partial

import torch

from torchtwin.agent.eager import force_eager
from torchtwin.agent.link import Link
from torchtwin.agent.steps import StepFinder
from torchtwin.probes.pacer import Pacer
from torchtwin.recorder.protocol import PaceSettings
from torchtwin.recorder.session import Session
from torchtwin.twin import file


def install(link: Link) -> None:
    _PacedScript(link, link.settings(PaceSettings))


class _PacedScript:
    """When asked to capture first, it greets with the twin, or with None if it cannot tell what a step is."""

    def __init__(self, link: Link, settings: PaceSettings) -> None:
        self._link, self._settings = link, settings
        self._pacer: Pacer | None = None
        self._finder = StepFinder(self, settings.skip, settings.step_on, partial(link.send_last, "gave_up"))
        self._session = (
            Session(settings.skip, 1, lambda: self._finder.optimizers) if settings.capture else None
        )
        if settings.eager:
            force_eager()

    def boundary(self, completed: int) -> None:
        if self._pacer is not None:
            self._pacer.after_step()
        elif self._session is not None:
            if self._finder.counts_module_calls and self._finder.may_train_later:
                self._link.send_last("ready")
            self._session.boundary(completed, self._finder.input_shapes)
            if self._session.is_complete:
                self._begin(file.encode(self._session.twin()))
        elif completed > self._settings.skip:
            self._begin(None)
        if self._pacer is not None:
            self._pacer.before_step()

    def restart(self) -> None:
        """Only a script that trains although nothing in it said so. It is captured apart."""
        self._link.send_last("ready")

    def _begin(self, twin: bytes | None) -> None:
        if self._settings.threads:
            torch.set_num_threads(self._settings.threads)
        self._session = None
        self._pacer = Pacer(self._link, "cuda" if torch.cuda.is_initialized() else "cpu", twin)
