"""Capturing a user's command from outside: starting it, and gathering a twin from each of its ranks."""

import dataclasses
import os
import time
from typing import NamedTuple

from msgspec.structs import replace

from torchtwin import progress
from torchtwin.agent.job import Command, Job
from torchtwin.errors import ScriptError
from torchtwin.recorder.protocol import CaptureSettings, Outcome, Status
from torchtwin.twin import file
from torchtwin.twin.model import Twin, join_ranks

_GRACE_FOR_OTHER_MACHINES_S = 3


class Captured(NamedTuple):
    twin: Twin
    step_rule: str
    late_failure: ScriptError | None
    """Under `keep_running`, the script failed after the twin had been made."""


class _Reports:
    def __init__(self) -> None:
        self.twins: dict[int, Twin] = {}
        self.rule = ""
        self.shortages: list[str] = []
        self._awaited: set[int] = set()
        self._local_ranks = 1

    @property
    def are_complete(self) -> bool:
        return not self._awaited and len(self.twins) >= self._local_ranks

    def note_status(self, process: int, status: Status) -> None:
        progress.report(f"step {status.step}: {status.activity}")
        self._awaited.add(process)
        # If torchtwin is itself one rank of someone's launcher, its siblings are not ours to wait for.
        if "LOCAL_WORLD_SIZE" not in os.environ:
            self._local_ranks = max(self._local_ranks, status.local_ranks)

    def note_outcome(self, process: int, outcome: Outcome, *, idle: bool) -> None:
        self._awaited.discard(process)
        if outcome.twin is None:
            self.shortages.insert(len(self.shortages) if idle else 0, outcome.explanation)
            return
        twin = file.decode(outcome.twin, "the recording")
        self.twins.setdefault(twin.ranks[0].rank, twin)
        self.rule = outcome.explanation


def capture_command(command: Command, settings: CaptureSettings) -> Captured:
    reports, late_failure = _Reports(), None
    progress.report("starting the script")
    with Job(command, "torchtwin.recorder.inside:install", settings) as job:
        stopped = False
        for message in job.messages():
            if message.kind == "status":
                reports.note_status(message.sender, message.read(Status))
            else:
                reports.note_outcome(message.sender, message.read(Outcome), idle=message.kind == "idle")
                stopped = stopped or message.kind == "stopping"
            if stopped and reports.are_complete:
                if len(reports.twins) < max(twin.world_size for twin in reports.twins.values()):
                    time.sleep(_GRACE_FOR_OTHER_MACHINES_S)
                break
        else:
            try:
                job.check()
            except ScriptError as error:
                if not (settings.keep_running and reports.are_complete):
                    raise
                late_failure = error
    if not reports.are_complete:
        raise ScriptError(next(iter(reports.shortages), "the script left before its recording was finished."))
    twin = join_ranks(list(reports.twins.values()))
    environment = replace(twin.environment, command=tuple(job.command))
    return Captured(dataclasses.replace(twin, environment=environment), reports.rule, late_failure)
