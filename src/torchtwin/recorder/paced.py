"""The hook that `verify` puts inside the user's script, to run it a few steps at a time."""

import torch

from torchtwin.launch.link import Link
from torchtwin.launch.steps import StepFinder
from torchtwin.probes.pacer import Pacer
from torchtwin.recorder.eager import force_eager
from torchtwin.recorder.protocol import PaceSettings


def install(link: Link) -> None:
    _PacedScript(link, link.settings(PaceSettings))


class _PacedScript:
    def __init__(self, link: Link, settings: PaceSettings) -> None:
        self._link, self._settings = link, settings
        self._pacer: Pacer | None = None
        StepFinder(self, settings.skip, settings.step_on)
        if settings.eager:
            force_eager()

    def boundary(self, completed: int) -> None:
        if self._pacer is not None:
            self._pacer.after_step()
        elif completed >= self._settings.skip:
            if self._settings.threads:
                torch.set_num_threads(self._settings.threads)
            self._pacer = Pacer(self._link, "cuda" if torch.cuda.is_initialized() else "cpu")
        if self._pacer is not None:
            self._pacer.before_step()

    def restart(self) -> None:
        """Does not happen: `verify` knows from the twin whether the script trains, and says so."""
