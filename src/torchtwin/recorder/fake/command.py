"""Capturing a user's command on the fake device: it is run once for each rank that differs."""

import dataclasses

from msgspec.structs import replace

from torchtwin import progress
from torchtwin.agent.job import Job
from torchtwin.agent.link import Message
from torchtwin.agent.script import Script
from torchtwin.emulation.torchrun import without_torchrun
from torchtwin.errors import ScriptError, TorchtwinError
from torchtwin.fake_cuda.rank_setup import RankSetup
from torchtwin.hardware.gpus.identity import Identity
from torchtwin.recorder.command import Captured, Gathering
from torchtwin.recorder.fake.protocol import FakeSettings, Launch, Traffic
from torchtwin.recorder.fake.world import Recording, record_ranks
from torchtwin.recorder.protocol import CaptureSettings

MOST_RANKS = 2**17


class _Relaunch(Exception):
    """The script's launcher has told what its ranks are."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch


def capture_on_fake_device(
    script: Script, settings: CaptureSettings, world_size: int | None, gpu: Identity | None = None
) -> Captured:
    """With no `world_size`, it is what the command's launcher would start, or else one plain process."""
    if world_size is not None and not 1 <= world_size <= MOST_RANKS:
        raise TorchtwinError(f"the world size must be from 1 to {MOST_RANKS:,}, not {world_size:,}.")
    setup, gpu = RankSetup(world_size=world_size or 1), gpu or Identity()
    runs = _Runs(script, settings, gpu, is_settled=False, has_ranks=world_size is not None)
    try:
        twin = record_ranks(setup, runs.record)
    except _Relaunch as found:
        size = found.launch.nodes * found.launch.per_node
        if world_size in (None, size):
            setup = RankSetup(world_size=size, gpus_per_node=found.launch.per_node)
        one_rank = dataclasses.replace(script, words=without_torchrun(script.words))
        runs = _Runs(one_rank, settings, gpu, is_settled=True, has_ranks=True)
        twin = record_ranks(setup, runs.record)
    environment = replace(twin.environment, command=tuple(script.words))
    return runs.captures[0]._replace(twin=dataclasses.replace(twin, environment=environment))


class _Runs:
    def __init__(
        self, script: Script, settings: CaptureSettings, gpu: Identity, *, is_settled: bool, has_ranks: bool
    ) -> None:
        self.captures: list[Captured] = []
        self._script, self._settings, self._gpu = script, settings, gpu
        self._is_settled, self._has_ranks = is_settled, has_ranks

    def record(self, setup: RankSetup) -> Recording:
        who = f"rank {setup.rank}: " if self._has_ranks else ""
        progress.report(f"{who}starting the script")
        # The first rank has found where to record, for all.
        start = self.captures[0].outcome.start if self.captures else None
        memory = self.captures[0].twin.ranks[0].steps[0].job_memory if self.captures else None
        steps, keep_running = self._settings.steps, self._settings.keep_running
        watched = memory.steps_watched if memory else None
        settings = FakeSettings(
            steps, keep_running, start, watched, setup=setup, is_settled=self._is_settled, gpu=self._gpu
        )
        ranks, gathering = [setup.variables() if self._has_ranks else {}], _FakeGathering(who)
        with Job(self._script, "torchtwin.recorder.fake.plugin:FakeCapture", settings, ranks=ranks) as job:
            try:
                self.captures.append(captured := gathering.follow(job, settings.steps))
            except ScriptError as error:
                notes = gathering.notes if job.has_ended else []
                ending = ", and one of these may be why:" if notes else ". Please report it."
                is_failure = any(job.statuses.values())
                clues = f"\nIf it works on a real GPU, the fault is the fake device's{ending}" * (
                    is_failure or bool(notes)
                )
                raise ScriptError("\n  ".join([f"{who}{error}{clues}", *notes])) from None
        return Recording(captured.twin, gathering.traffic.groups, gathering.traffic.sent)


class _FakeGathering(Gathering):
    def __init__(self, who: str) -> None:
        super().__init__(who)
        self.traffic, self.notes = Traffic((), {}), list[str]()

    def take(self, message: Message) -> None:
        if message.kind == "launch":
            raise _Relaunch(message.read(Launch))
        if message.kind == "notes":
            self.notes += message.read(list[str])
        elif message.kind == "traffic":
            self.traffic = message.read(Traffic)
        else:
            super().take(message)

    def _note_ranks(self, local_ranks: int) -> None:
        """Only one runs."""
