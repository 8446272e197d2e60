"""`doctor`: what this machine can capture, replay and measure."""

import os
import platform
from collections.abc import Sequence

import psutil

from torchtwin.agent.job import Job
from torchtwin.agent.script import Script
from torchtwin.api.arguments import listed
from torchtwin.calibration.doctor.running import TrialRunner
from torchtwin.calibration.doctor.trials import Trial, trials
from torchtwin.errors import TorchtwinError
from torchtwin.results import DoctorResult
from torchtwin.version import __version__


def doctor(checks: str | Sequence[str] = (), *, timeout: float = 120.0) -> DoctorResult:
    """Try each of `checks` (by default all) and those that they need, for at most `timeout` seconds each.

    Each runs in a process of its own, so this works where PyTorch is missing, broken or crashes.
    """
    if not timeout > 0:
        raise TorchtwinError(f"--timeout cannot be {timeout}. Give a number of seconds above 0.")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A job of no commands, for a folder that goes even if we are killed.
    with Job(Script([], private=False), ranks=()) as scratch:
        chosen = _chosen(trials(scratch.folder), listed(checks))
        runner = TrialRunner(scratch.folder, cores, timeout)
        runner.run(chosen)
    return DoctorResult(
        torchtwin_version=__version__,
        python_version=platform.python_version(),
        torch_version=runner.seen.get("torch", {}).get("version"),
        platform=f"{platform.system()} {platform.machine()}",
        cores=cores,
        memory_bytes=psutil.virtual_memory().total,
        gpu_names=runner.seen.get("gpu", {}).get("names", []),
        checks=[runner.checks[trial.name] for trial in chosen],
    )


def _chosen(known: list[Trial], asked: list[str]) -> list[Trial]:
    names = [trial.name for trial in known]
    wanted: set[str | None] = set()
    for name in asked or names:
        if name.lower() not in names:
            raise TorchtwinError(f"there is no check {name!r}. The checks are {', '.join(names)}.")
        wanted.add(name.lower())
    for trial in reversed(known):
        if trial.name in wanted:
            wanted.add(trial.needs)
    return [trial for trial in known if trial.name in wanted]
