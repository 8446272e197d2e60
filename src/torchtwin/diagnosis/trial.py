"""One run of the user's command, a few steps at a time."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from torchtwin.agent.job import Job
from torchtwin.agent.script import Script
from torchtwin.diagnosis.protocol import (
    FEWEST_STEPS,
    Action,
    Determinism,
    Outcome,
    Profile,
    Reply,
    Request,
    Settings,
)
from torchtwin.diagnosis.source.notebooks import runnable
from torchtwin.errors import ScriptError

_NO_STEPS = "the script ended without calling a module or an optimizer, so it has no step to look at."
_STANDARD_ERROR = 2


class NeverTrainedError(ScriptError):
    """Its module calls were passed over as an evaluation, but no training followed."""

    def __init__(self, module: str) -> None:
        super().__init__(f"the script never trained. Give --step-on {module}.")
        self.module = module


class Trial:
    """A context manager, whose results outlast it. `changed` gives new contents for some of the script's files."""

    def __init__(
        self,
        script: Script,
        changed: Mapping[Path, bytes] | None = None,
        *,
        fake: bool = False,
        watch: bool = False,
        determinism: Determinism | None = None,
        libraries: Sequence[str] = (),
        batches: dict[str, list[bytes]] | None = None,
    ) -> None:
        self.batches = None if batches is None else {kind: list(each) for kind, each in batches.items()}
        """Those that it was given, or has recorded."""
        self.libraries = list(libraries)
        self.outcomes: dict[int, Outcome] = {}
        self.profile: Profile | None = None
        self.last = Reply()
        self.failed = False
        self.fake, self.determinism = fake, determinism
        self._process: int | None = None
        self._printed = ""
        defaults = {"PYTHONHASHSEED": "0"} | ({"CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if determinism else {})
        sources = {os.fsencode(path): content for path, content in (changed or {}).items()}
        self._job = Job(
            replace(
                script,
                words=runnable(script.words),
                variables={name: os.environ.get(name, value) for name, value in defaults.items()},
            ),
            "torchtwin.diagnosis.inside.plugin:Diagnosis",
            Settings(fake, determinism, watch, sources, self.libraries, batches),
            streams=(None, _STANDARD_ERROR, None),  # standard output is for the findings and the diff
            early="torchtwin.diagnosis.inside.start:start",
            quiet=True,  # a trial that fails may be a rewrite's fault, or the fake device's
        )

    def __enter__(self) -> Self:
        self._job.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._job.__exit__()

    @property
    def step(self) -> int:
        return max(self.outcomes, default=0)

    @property
    def printed(self) -> list[str]:
        """The lines of its standard output, up to the last pause."""
        return self._printed.splitlines()

    @property
    def shortage(self) -> str:
        """Why there were too few steps."""
        census = self.last.census
        return census.shortage(census.skip + FEWEST_STEPS) if census else _NO_STEPS

    def warm_up(self) -> None:
        """Wait for the end of the warm-up steps."""
        if self._process is None and not self.last.ended and self._receive().ended:
            self.failed, census = True, self.last.census
            if census and census.anchor and not census.step_on and census.completed > census.skip:
                raise NeverTrainedError(census.anchor)
            raise ScriptError(self.shortage)

    def ask(self, action: Action, steps: int = 1) -> Reply:
        """Once the script has ended, the reply is empty."""
        self.warm_up()
        if self.last.ended or self._process is None:
            return Reply(ended=True)
        self._job.send(self._process, "request", Request(action, steps))
        return self._receive()

    def _receive(self) -> Reply:
        message = self._job.receive()
        reply = message.read(Reply) if message else Reply(ended=True)
        if reply.ended:
            self.failed = True
            self._job.check()
            self.failed = False
        self._process, self.last = message.sender if message else None, reply
        self.outcomes |= {outcome.step: outcome for outcome in reply.outcomes}
        self.profile = reply.profile or self.profile
        self._printed += reply.printed
        for kind, batch in reply.batches:
            assert self.batches is not None
            self.batches.setdefault(kind, []).append(batch)
        return reply


def cause_of(error: ScriptError) -> str:
    """In one line."""
    return str(error).splitlines()[-1]
