"""Capturing a user's command on the fake device: it is run once for each rank that differs."""

import dataclasses

from msgspec.structs import replace

from torchtwin import progress
from torchtwin.agent.job import Command, Job, command_words
from torchtwin.emulation.fake_device.seat import Seat
from torchtwin.emulation.torchrun import without_torchrun
from torchtwin.errors import ScriptError, TorchtwinError
from torchtwin.recorder.command import Captured
from torchtwin.recorder.fake.protocol import FakeSettings, Launch, Traffic
from torchtwin.recorder.fake.world import Recording, record_ranks
from torchtwin.recorder.protocol import CaptureSettings, Outcome, Status
from torchtwin.twin import file

MOST_RANKS = 2**17


class _Relaunch(Exception):
    """The script's launcher has told what its ranks are."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch


def capture_on_fake_device(command: Command, settings: CaptureSettings, world_size: int | None) -> Captured:
    """With no `world_size`, it is what the command's launcher would start, or else one plain process."""
    if world_size is not None and not 1 <= world_size <= MOST_RANKS:
        raise TorchtwinError(f"the world size must be from 1 to {MOST_RANKS:,}, not {world_size:,}.")
    words, seat = command_words(command), Seat(world_size=world_size or 1)
    runs = _Runs(words, settings, is_settled=False, has_ranks=world_size is not None)
    try:
        twin = record_ranks(seat, runs.record)
    except _Relaunch as found:
        size = found.launch.nodes * found.launch.per_node
        if world_size in (None, size):
            seat = Seat(world_size=size, gpus_per_node=found.launch.per_node)
        runs = _Runs(without_torchrun(words), settings, is_settled=True, has_ranks=True)
        twin = record_ranks(seat, runs.record)
    environment = replace(twin.environment, command=tuple(words))
    return Captured(dataclasses.replace(twin, environment=environment), runs.rule, runs.late_failure)


class _Runs:
    def __init__(
        self, words: list[str], settings: CaptureSettings, *, is_settled: bool, has_ranks: bool
    ) -> None:
        self.rule = ""
        self.late_failure: ScriptError | None = None
        self._words, self._settings = words, settings
        self._is_settled, self._has_ranks = is_settled, has_ranks

    def record(self, seat: Seat) -> Recording:
        who = f"rank {seat.rank}: " if self._has_ranks else ""
        progress.report(f"{who}starting the script")
        settings = FakeSettings(self._settings, seat, self._is_settled)
        variables = seat.variables() if self._has_ranks else {}
        with Job(
            self._words, "torchtwin.recorder.fake.inside:install", settings, environment=variables
        ) as job:
            return self._follow(job, who)

    def _follow(self, job: Job, who: str) -> Recording:
        traffic, recording = Traffic((), {}), None
        shortages: list[str] = []
        notes: list[str] = []
        for message in job.messages():
            if message.kind == "status":
                progress.report(f"{who}step {message.read(Status).step}")
            elif message.kind == "launch":
                raise _Relaunch(message.read(Launch))
            elif message.kind == "lack":
                raise ScriptError(message.read(str))
            elif message.kind == "notes":
                notes += message.read(list[str])
            elif message.kind == "traffic":
                traffic = message.read(Traffic)
            elif (outcome := message.read(Outcome)).twin is None:
                shortages.insert(len(shortages) if message.kind == "idle" else 0, outcome.explanation)
            else:
                self.rule = outcome.explanation
                recording = Recording(
                    file.decode(outcome.twin, "the recording"), traffic.groups, traffic.sent
                )
                if message.kind == "stopping":
                    return recording
        try:
            job.check()
        except ScriptError as error:
            if recording is None:
                clues = "\nIf it works on a real GPU, one of these may be why:" * bool(notes)
                raise ScriptError("\n  ".join([f"{who}{error}{clues}", *notes])) from None
            self.late_failure = error
        if recording is None:
            raise ScriptError(
                who + next(iter(shortages), "the script left before its recording was finished.")
            )
        return recording
