"""Running the real ranks of one emulated world, and collecting their steps."""

import os
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from torchtwin import progress
from torchtwin.agent.job import Job
from torchtwin.agent.link import Message
from torchtwin.emulation.settings import Run, Split
from torchtwin.emulation.torchrun import without_torchrun
from torchtwin.errors import ScriptError

_HOOK = "torchtwin.emulation.inside:install"
_GRACE_S = 1.5
"""For the other ranks to have their say, once one has stopped or failed."""
_NOT_DISTRIBUTED = (
    "without calling torch.distributed.init_process_group, so there are no collectives to emulate. Give a "
    "distributed script: for data parallel, call init_process_group() and wrap the model in "
    "DistributedDataParallel. `torchtwin plan` prices a transformer on a cluster with no script at all."
)


@dataclass
class Report:
    """What one real rank told."""

    steps: dict[int, Split] = field(default_factory=dict)
    """By their number, from 1."""
    notes: list[str] = field(default_factory=list)
    joined: bool = False
    stopped: bool = False
    """By us, before the script's own end."""
    shortage: str = "no step was found."
    failure: str | None = None

    def take(self, message: Message) -> None:
        if message.kind == "step":
            number, self.steps[number] = message.read(tuple[int, Split])
        elif message.kind == "restart":
            self.steps.clear()
        elif message.kind == "note":
            self.notes.append(message.read(str))
        elif message.kind == "ended":
            self.shortage = message.read(str)
        elif message.kind == "failed":
            self.failure = message.read(str)
        elif message.kind == "alone" and not self.joined:
            self.failure = f"the script runs its steps {_NOT_DISTRIBUTED}"
        self.joined |= message.kind == "joined"
        self.stopped |= message.kind == "stopped"


def run_ranks(command: list[str], runs: list[Run]) -> list[Report]:
    """One `Run` for each real rank. When it returns or raises, none of their processes is left."""
    reports = [Report() for _ in runs]
    with ExitStack() as stack:
        meeting_file = str(
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="torchtwin-"))) / "meet"
        )
        jobs = []
        for run in runs:
            world = replace(run.world, meeting_file=meeting_file)
            variables = {**_threads(run), **world.variables()}
            job = Job(without_torchrun(command), _HOOK, replace(run, world=world), environment=variables)
            jobs.append(stack.enter_context(job))
        _follow(jobs, runs, reports)
    failures = [report.failure for report in reports if report.failure]
    if failures and not any(report.stopped for report in reports):
        raise ScriptError(failures[0])
    return reports


def _threads(run: Run) -> dict[str, str]:
    """As torchrun sets it, where ranks share a node."""
    cluster = run.world.cluster
    if "OMP_NUM_THREADS" in os.environ or not (
        cluster.cores or min(cluster.gpus_per_node, run.world.size) > 1
    ):
        return {}
    return {"OMP_NUM_THREADS": "1" if cluster.gpus_per_node > 1 else str(max(1, int(cluster.cores or 1)))}


def _follow(jobs: list[Job], runs: list[Run], reports: list[Report]) -> None:
    running = list(range(len(jobs)))
    deadline = float("inf")
    while running and time.monotonic() < deadline:
        for index in list(running):
            job, report, world = jobs[index], reports[index], runs[index].world
            if _has_ended(job, report):
                running.remove(index)
                _check(job, report, world.rank)
            elif report.stopped or report.failure:
                running.remove(index)
                deadline = min(deadline, time.monotonic() + _GRACE_S)
        steps = len(reports[0].steps)
        activity = "step" if steps else "waiting for the script's first step"
        progress.report(f"emulating {runs[0].world.size} ranks: {activity}", steps or None)


def _has_ended(job: Job, report: Report) -> bool:
    """Reads its messages for a moment."""
    until = time.monotonic() + 0.2
    try:
        while time.monotonic() < until and not (report.stopped or report.failure):
            message = job.receive(timeout_s=0)
            if message is None:
                return True
            report.take(message)
    except TimeoutError:
        pass
    return False


def _check(job: Job, report: Report, rank: int) -> None:
    try:
        job.check()
    except ScriptError as error:
        raise ScriptError(f"rank {rank}: {error}") from None
    if not report.joined:
        raise ScriptError(f"the script ended {_NOT_DISTRIBUTED}")
