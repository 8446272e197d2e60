"""Running the real ranks of one emulated world, and collecting their steps."""

import math
import os
import time
from dataclasses import dataclass, field, replace

from msgspec import Raw

from torchtwin import progress
from torchtwin.agent.census import Census
from torchtwin.agent.job import Job
from torchtwin.agent.link import Message
from torchtwin.agent.script import Script
from torchtwin.emulation.settings import RANK_VARIABLE, Run, Split, World
from torchtwin.emulation.torchrun import without_torchrun
from torchtwin.errors import Notice, ScriptError

_GRACE_S = 1.5
"""For the other ranks to have their say, once one has stopped."""
_NOT_DISTRIBUTED = (
    "without calling torch.distributed.init_process_group, so there are no collectives to emulate. Give a "
    "distributed script: for data parallel, call init_process_group() and wrap the model in "
    "DistributedDataParallel. `torchtwin plan` prices a transformer on a cluster with no script at all."
)


@dataclass
class Report:
    """What one real rank told."""

    warm_up: list[Split] = field(default_factory=list)
    phases: list[list[Split]] = field(default_factory=list)
    """The steps after the warm-up, in runs of one kind."""
    notes: list[Notice] = field(default_factory=list)
    joined: bool = False
    stopped: bool = False
    """By us, before the script's own end."""
    shortage: str = "no step was found."

    @property
    def steps(self) -> list[Split]:
        return max(reversed(self.phases), key=len, default=[])

    def take(self, message: Message) -> None:
        if message.kind == "step":
            (self.phases[-1] if self.phases else self.warm_up).append(message.read(Split))
        elif message.kind == "restart" and message.read(str) != "phase":
            self.warm_up, self.phases = self.steps if message.read(str) == "cycle" else [], []
        elif message.kind == "warm" or (message.kind == "restart" and self.phases):
            self.phases.append([])
        elif message.kind == "note":
            self.notes.append(message.read(Notice))
        elif message.kind == "ended":
            census = message.read(Census)
            self.shortage = census.shortage(census.skip + 1)
        elif message.kind == "alone" and not self.joined:
            raise ScriptError(f"the script runs its steps {_NOT_DISTRIBUTED}")
        self.joined |= message.kind == "joined"
        self.stopped |= message.kind == "stopped"


def run_ranks(script: Script, run: Run) -> list[Report]:
    """One for each real rank. When it returns or raises, none of their processes is left."""
    reports = [Report() for _ in run.worlds]
    ranks = [
        {**_threads(world, script), **world.variables(), RANK_VARIABLE: str(index)}
        for index, world in enumerate(run.worlds)
    ]
    one_rank = replace(script, words=without_torchrun(script.words))
    with Job(one_rank, "torchtwin.emulation.plugin:RealRank", run, ranks=ranks) as job:
        try:
            _follow(job, reports, run)
        except (ScriptError, TimeoutError):
            if not any(report.stopped for report in reports):  # the others then lose touch with it
                raise
        stopped = any(report.stopped for report in reports)
        try:
            if not stopped:
                job.check()
        except ScriptError as error:
            index = next((index for index, status in job.statuses.items() if status), 0)
            raise ScriptError(f"rank {run.worlds[index].rank}: {error}") from None
    if not stopped and not all(report.joined for report in reports):
        raise ScriptError(f"the script ended {_NOT_DISTRIBUTED}")
    return run_ranks(script, run) if job.was_slowed else reports


def _follow(job: Job, reports: list[Report], run: Run) -> None:
    deadline, size, began = math.inf, run.worlds[0].size, math.inf
    progress.report(f"starting the script among {size} ranks")
    while not all(report.stopped for report in reports) and (
        message := job.receive(deadline - time.monotonic())
    ):
        index, message.body = message.read(tuple[int, Raw])
        reports[index].take(message)
        if reports[index].stopped:
            deadline = min(deadline, time.monotonic() + _GRACE_S)
        if steps := len(reports[0].steps):
            began = min(began, time.monotonic())
            at_this_pace = (
                round(steps * run.seconds / spent) if (spent := time.monotonic() - began) > 1 else None
            )
            progress.report(f"timing steps among {size} ranks", steps, run.steps or at_this_pace)


def _threads(world: World, script: Script) -> dict[str, str]:
    """As torchrun sets it, where ranks share a node."""
    cluster = world.cluster
    if "OMP_NUM_THREADS" in {**os.environ, **script.variables} or not (
        cluster.cores or min(cluster.gpus_per_node, world.size) > 1
    ):
        return {}
    return {"OMP_NUM_THREADS": "1" if cluster.gpus_per_node > 1 else str(max(1, int(cluster.cores or 1)))}
