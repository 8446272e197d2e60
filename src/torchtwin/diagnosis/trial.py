"""One run of the user's command, a few steps at a time, that leaves the user's files as they were."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torchtwin.agent.job import Job
from torchtwin.diagnosis import landlock
from torchtwin.diagnosis.inside.shadow import SHADOW_NAME
from torchtwin.diagnosis.inside.start import FOLDER_VARIABLE, WATCH_VARIABLE
from torchtwin.diagnosis.protocol import Action, Determinism, Outcome, Profile, Reply, Request, Settings
from torchtwin.errors import ScriptError

UNGUARDED = (
    "This system has no Landlock, so only files that Python itself writes were kept from changing. "
    "Native code and shell commands in the script wrote to their real files."
)
_NO_STEPS = "the script ended without calling a module or an optimizer, so it has no step to look at."
_DENIED = (
    "A trial may not change your files. Python's own writes are sent to a scratch folder, but those of native "
    "code and of shell commands are refused. Switch that output off for the trial."
)
_LINES_OF_ERROR = 15
_LAUNCHERS_REPORT = re.compile(r"[WE]\d{4} .*torch/distributed/elastic/")
_EXCEPTION = re.compile(r"(\[rank\d+\]: )?[\w.]+(Error|Exception)\b")


@dataclass(frozen=True)
class Script:
    command: list[str]
    skip: int
    step_on: str | None
    determinism: Determinism | None = None


class Trial:
    """A context manager, whose results outlast it. `changed` gives new contents for some of the script's files."""

    def __init__(
        self,
        script: Script,
        changed: Mapping[Path, bytes] | None = None,
        *,
        fake: bool = False,
        watch: bool = False,
    ) -> None:
        self.outcomes: dict[int, Outcome] = {}
        self.profile: Profile | None = None
        self.last = Reply()
        self.failed = False
        self.fake = fake
        self._script, self._changed, self._watch = script, changed or {}, watch
        self._process: int | None = None
        self._printed = bytearray()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._folder = folder = Path(tempfile.mkdtemp(prefix="torchtwin-")).resolve()
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            (folder / "tmp").mkdir()
            (folder / SHADOW_NAME).mkdir()
            for path, content in self._changed.items():
                copy = folder / SHADOW_NAME / path.relative_to(path.anchor)
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(content)
            output, errors = (
                stack.enter_context((folder / name).open("ab")) for name in ("stdout", "stderr")
            )
            self._output = stack.enter_context((folder / "stdout").open("rb"))
            script = self._script
            job = _ConfinedJob(
                script.command, "torchtwin.diagnosis.inside.hook:install",
                Settings(script.skip, script.step_on, self.fake, script.determinism),
                environment=self._environment(), stdout=output.fileno(), stderr=errors.fileno(),
                early_hook="torchtwin.diagnosis.inside.start:start",
            )  # fmt: skip
            job.writable = [folder, Path("/dev"), Path("/proc")]
            self._job = stack.enter_context(job)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def step(self) -> int:
        return max(self.outcomes, default=0)

    @property
    def printed(self) -> list[str]:
        """The lines of its standard output, up to the last pause."""
        return self._printed.decode(errors="replace").splitlines()

    def warm_up(self) -> None:
        """Wait for the end of the warm-up steps."""
        if self._process is None and not self.last.ended and self._receive().ended:
            self.failed = True
            raise ScriptError(self.last.shortage)

    def ask(self, action: Action, steps: int = 1) -> Reply:
        """Once the script has ended, the reply is empty."""
        self.warm_up()
        if self.last.ended or self._process is None:
            return Reply(ended=True)
        self._job.send(self._process, "request", Request(action, steps))
        return self._receive()

    def _receive(self) -> Reply:
        message = self._job.receive()
        reply = message.read(Reply) if message else Reply(ended=True, shortage=_NO_STEPS)
        if reply.ended:
            self._check()
        self._process, self.last = message.sender if message else None, reply
        self.outcomes |= {outcome.step: outcome for outcome in reply.outcomes}
        self.profile = reply.profile or self.profile
        self._printed += self._output.read(max(reply.printed_bytes - len(self._printed), 0))
        return reply

    def _check(self) -> None:
        try:
            self._job.check()
        except ScriptError as error:
            self.failed, errors = True, self._folder / "stderr"
            lines = _scripts_own(errors.read_text(errors="replace").splitlines())
            if not lines:
                raise
            message = str(error).replace("Its own output is above.", "The end of its output:")
            denied = "Permission denied" in "".join(lines) and landlock.version()
            raise ScriptError("\n".join([message, *lines, *([_DENIED] if denied else [])])) from error

    def _environment(self) -> dict[str, str]:
        scratch = {
            "TMPDIR": "tmp",
            "TRITON_CACHE_DIR": "tmp/triton",
            "TORCHINDUCTOR_CACHE_DIR": "tmp/inductor",
        }
        defaults = {"PYTHONHASHSEED": "0"}
        if self._script.determinism:
            defaults["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        return {
            **{name: str(self._folder / place) for name, place in scratch.items()},
            **{name: os.environ.get(name, value) for name, value in defaults.items()},
            "PYTHONDONTWRITEBYTECODE": "1",
            "WANDB_MODE": "disabled",  # or each trial would be a run in the user's dashboard
            FOLDER_VARIABLE: str(self._folder),
            WATCH_VARIABLE: "1" * self._watch,
        }


def cause_of(error: ScriptError) -> str:
    """In one line."""
    return str(error).splitlines()[-1]


def _scripts_own(lines: list[str]) -> list[str]:
    """The end of what it wrote up to its last exception, without our frames or torchrun's report."""
    kept: list[str] = []
    ours, end = False, None
    for line in (re.sub(r"^\[rank\d+\]: ", "", line) for line in lines):
        if end and _LAUNCHERS_REPORT.match(line):
            return kept[:end][-_LINES_OF_ERROR:]
        if not line.startswith("    "):
            ours = line.startswith(f'  File "{Path(__file__).parents[1]}')
        if not ours:
            kept.append(line)
            end = len(kept) if _EXCEPTION.match(line) else end
    return kept[-_LINES_OF_ERROR:]


class _ConfinedJob(Job):
    writable: list[Path]

    def _start(self) -> "subprocess.Popen[bytes]":
        def start() -> "subprocess.Popen[bytes]":
            if landlock.version() and not landlock.confine_this_thread(self.writable):
                raise ScriptError(
                    f"cannot keep `{shlex.join(self.command)}` from changing your files, so it was not run."
                )
            return Job._start(self)

        # Landlock binds a thread and what it starts, so a thread is spent on it.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(start).result()
