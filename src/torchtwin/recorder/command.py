"""Capturing a user's command from outside: starting it, and gathering a twin from each of its ranks."""

import dataclasses
import os
import time
from typing import NamedTuple

from msgspec.structs import replace

from torchtwin import progress
from torchtwin.agent.census import Census
from torchtwin.agent.job import Job
from torchtwin.agent.link import Message
from torchtwin.agent.script import Script
from torchtwin.errors import ScriptError
from torchtwin.recorder.protocol import CaptureSettings, Outcome, Start, Status
from torchtwin.twin import Twin, file, join_ranks

_GRACE_S, _GRACE_STEPS = 3, 8
"""For ranks on other machines, which may need a few steps more."""


class Captured(NamedTuple):
    twin: Twin
    outcome: Outcome
    """Of the first rank, with the latest `start` of any."""
    late_failure: ScriptError | None
    """The script failed after the twin had been made."""


class Gathering:
    """What the processes of one run report."""

    def __init__(self, who: str = "") -> None:
        self._who = who
        self._outcomes: dict[int, tuple[Twin, Outcome]] = {}
        self._censuses: list[Census] = []
        self._awaited: set[int] = set()
        self._local_ranks, self._stopping = 1, False

    def follow(self, job: Job, steps: int) -> Captured:
        """Until the job has given all that it will."""
        failure = None
        for message in job.messages():
            self.take(message)
            if self._stopping and self._is_complete:
                break
        else:
            try:
                job.check()
            except ScriptError as error:
                if not self._is_complete:
                    raise
                failure = error
        if not self._is_complete:
            census = max(self._censuses, key=lambda each: each.saw_anything, default=None)
            left = "the script left before its recording was finished."
            raise ScriptError(census.shortage(census.skip + steps) if census else left)
        twins, outcomes = zip(*(self._outcomes[rank] for rank in sorted(self._outcomes)), strict=True)
        start = Start(outcomes[0].start.training, max(outcome.start.completed for outcome in outcomes))
        twin = join_ranks(twins)
        twin = dataclasses.replace(
            twin, environment=replace(twin.environment, command=tuple(job.script.words))
        )
        return Captured(twin, replace(outcomes[0], start=start), failure)

    def take(self, message: Message) -> None:
        if message.kind == "status":
            status = message.read(Status)
            progress.report(f"{self._who}{status.activity}", status.step, status.last_step)
            self._awaited.add(message.sender)
            self._note_ranks(status.local_ranks)
            return
        self._awaited.discard(message.sender)
        if message.kind == "shortage":
            self._censuses.append(message.read(Census))
        else:
            outcome = message.read(Outcome)
            twin = file.decode(outcome.twin, "the recording")
            self._outcomes.setdefault(twin.ranks[0].rank, (twin, outcome))
            self._stopping |= message.kind == "stopping"

    def _note_ranks(self, local_ranks: int) -> None:
        # If torchtwin is itself one rank of someone's launcher, its siblings are not ours to wait for.
        if "LOCAL_WORLD_SIZE" not in os.environ:
            self._local_ranks = max(self._local_ranks, local_ranks)

    @property
    def _is_complete(self) -> bool:
        return not self._awaited and len(self._outcomes) >= self._local_ranks


def capture_command(script: Script, settings: CaptureSettings) -> Captured:
    progress.report("starting the script")
    with Job(script, "torchtwin.recorder.plugins:Capture", settings) as job:
        captured = Gathering().follow(job, settings.steps)
        if (is_part := len(captured.twin.ranks) < captured.twin.world_size) and not job.has_ended:
            time.sleep(_GRACE_S + _GRACE_STEPS * (captured.twin.ranks[0].typical_step.step_ms or 0) / 1000)
    is_distorted = captured.outcome.timed_under_cupti or job.was_slowed
    if is_distorted and not (settings.keep_running or settings.start or is_part):
        return timed_afresh(script, settings, captured)
    return captured


def timed_afresh(script: Script, settings: CaptureSettings, first: Captured) -> Captured:
    """By a run in which no earlier kind of step is profiled, and the private view knows what to leave alone."""
    again = capture_command(script, replace(settings, start=first.outcome.start, watch_until=None))
    # That run watches few steps, so the job's memory is as the first found it.
    memories = {rank.rank: rank.steps[0].job_memory for rank in first.twin.ranks}
    ranks = tuple(
        dataclasses.replace(
            rank, steps=tuple(dataclasses.replace(s, job_memory=memories.get(rank.rank)) for s in rank.steps)
        )
        for rank in again.twin.ranks
    )
    return again._replace(twin=dataclasses.replace(again.twin, ranks=ranks), outcome=first.outcome)
