"""Running trials side by side, so that none can crash or hang the rest."""

import json
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from torchtwin import progress
from torchtwin.agent.job import Job
from torchtwin.agent.script import Script
from torchtwin.calibration.doctor.trials import CheckFailedError, Seen, Trial
from torchtwin.results.doctor import Check

_POLL_S = 0.05
_MOST_AT_ONCE = 4  # each holds PyTorch in memory up to three times
_LONGEST_REASON = 400
_EXCEPTION = re.compile(r"^(?:\[rank\d+\]: )?(?:\w+\.)*(\w*(?:Error|Exception)): +(\S.*)", re.MULTILINE)


class TrialRunner:
    def __init__(self, folder: Path, cores: int, timeout_s: float) -> None:
        self.checks: dict[str, Check] = {}
        self.seen: dict[str, Seen] = {}
        """What each trial that ran to its end printed."""
        self._folder, self._room, self._timeout_s = folder, min(cores, _MOST_AT_ONCE), timeout_s
        self._running: list[_Run] = []

    def run(self, trials: list[Trial]) -> None:
        waiting = list(trials)
        try:
            while waiting or self._running:
                waiting = [trial for trial in waiting if not self._take_up(trial)]
                progress.report("trying the checks", len(self.checks), len(trials))
                time.sleep(_POLL_S)
                for run in [run for run in self._running if run.is_over(self._timeout_s)]:
                    self._running.remove(run)
                    self._judge(run)
        finally:
            for run in self._running:
                run.stop()

    def _take_up(self, trial: Trial) -> bool:
        """False if it has to wait."""
        if trial.needs is not None:
            if (needed := self.checks.get(trial.needs)) is None:
                return False
            if not needed.works:
                reason = f"needs {needed.name}" if needed.tried else needed.detail
                self._note(trial, False, reason, tried=False)
                return True
        # A GPU in exclusive mode admits one process.
        is_gpu_taken = trial.on_gpu and any(run.trial.on_gpu for run in self._running)
        if is_gpu_taken or len(self._running) >= self._room:
            return False
        self._running.append(_Run(trial, self._folder))
        return True

    def _judge(self, run: "_Run") -> None:
        try:
            self.seen[run.trial.name] = seen = run.finish()
            self._note(run.trial, True, run.trial.judge(seen))
        except CheckFailedError as error:
            self._note(run.trial, False, str(error)[:_LONGEST_REASON])

    def _note(self, trial: Trial, works: bool, detail: str, *, tried: bool = True) -> None:
        remedy = trial.remedy if tried and not works else None
        self.checks[trial.name] = Check(
            name=trial.name, ability=trial.ability, works=works, tried=tried, detail=detail, remedy=remedy
        )


class _Run:
    def __init__(self, trial: Trial, folder: Path) -> None:
        self.trial, self._began = trial, time.monotonic()
        self._output, self._errors = folder / f"{trial.name}.out", folder / f"{trial.name}.err"
        script = Script([sys.executable, *trial.words], private=False, variables={"OMP_NUM_THREADS": "1"})
        with self._output.open("wb") as output, self._errors.open("wb") as errors:
            self._job = Job(script, streams=(subprocess.DEVNULL, output, errors)).__enter__()

    def is_over(self, timeout_s: float) -> bool:
        with suppress(TimeoutError):
            self._job.receive(timeout_s=0)
        return self._job.has_ended or time.monotonic() - self._began > timeout_s

    def stop(self) -> None:
        self._job.__exit__()

    def finish(self) -> Seen:
        self.stop()
        if (status := self._job.statuses.get(0)) is None:
            raise CheckFailedError(f"it had not ended after {time.monotonic() - self._began:.0f} s")
        if status < 0:
            raise CheckFailedError(f"it crashed: {signal.strsignal(-status)}")
        if status == 0:
            for line in reversed(self._output.read_text(errors="replace").splitlines()):
                with suppress(ValueError):
                    if isinstance(seen := json.loads(line), dict):
                        return seen
        raise CheckFailedError(_reason(self._errors.read_text(errors="replace"), status))


def _reason(errors: str, status: int) -> str:
    """A script's own exception says more than the launcher's report of it, which follows."""
    if found := _EXCEPTION.findall(errors):
        kind, message = found[-1]
        return str(message if kind in ("RuntimeError", "AssertionError") else f"{kind}: {message}")
    return errors.strip().rpartition("\n")[2].removeprefix("error: ") or f"it ended with status {status}"
