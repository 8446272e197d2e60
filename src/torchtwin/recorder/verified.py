"""The original's side of `verify`: a script that can be timed in turns, and the twin to compare it with."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, repeat
from statistics import median

import msgspec
from msgspec.structs import replace

from torchtwin.agent.job import Command, Job
from torchtwin.agent.pacing import PacedJob, Request
from torchtwin.recorder.command import capture_command
from torchtwin.recorder.protocol import PaceSettings, capture_settings
from torchtwin.twin import file
from torchtwin.twin.lifetimes import main_device
from torchtwin.twin.model import Twin, join_ranks
from torchtwin.twin.program import Phase

_COUNTING_MS = 2500
_MOST_COUNTED_STEPS = 41


@contextmanager
def paced_script(
    command: Command, settings: PaceSettings, twin: Twin | None
) -> Iterator[tuple[PacedJob, Twin]]:
    """Without a twin, the run that is captured is also the one that is timed, where it is long enough.

    Two runs of one script can differ by several percent in page faults alone, which is no fault of a replay.
    """
    if twin is None and settings.eager:
        with _paced(command, replace(settings, capture=True), 1) as script:
            if twin := _captured_on_the_way(script):
                yield script, _with_present_page_faults(script, twin)
                return
    twin = twin or capture_command(command, capture_settings(settings.skip, 1, settings.step_on)).twin
    trains = (twin.ranks[0].typical_step.program.stored.column("phase") == Phase.OPTIMIZER).any()
    step_on = settings.step_on or ("optimizer" if trains else None)
    with _paced(command, replace(settings, step_on=step_on), len(twin.ranks)) as script:
        yield script, twin


def _paced(command: Command, first: PaceSettings, ranks: int) -> PacedJob:
    settings = chain([first], repeat(replace(first, capture=False)))
    hook, quiet = "torchtwin.recorder.paced:install", {"TORCH_CPP_LOG_LEVEL": "ERROR"}
    return PacedJob(lambda: Job(command, hook, next(settings), environment=quiet), ranks)


def _captured_on_the_way(script: PacedJob) -> Twin | None:
    twins: list[Twin] = []
    while len(twins) < script.ranks:
        greeting = script.next_greeting()
        data = greeting and msgspec.msgpack.decode(greeting, type=bytes | None)
        if not data:
            return None
        twins.append(file.decode(data, "the recording"))
        script.ranks = twins[0].world_size
    return join_ranks(twins)


def _with_present_page_faults(script: PacedJob, twin: Twin) -> Twin:
    """Making the twin has rearranged the run's heap, so its faults are counted again, before any timing."""
    if main_device(twin.ranks[0].typical_step.program) != "cpu":
        return twin
    step_ms = twin.ranks[0].typical_step.step_ms or _COUNTING_MS
    rounds = min(math.ceil(_COUNTING_MS / step_ms), _MOST_COUNTED_STEPS)
    script.ask(Request("time", math.ceil(rounds / 4)))
    counts = [answer.page_faults for _ in range(rounds) for answer in script.ask(Request("time", 1))]
    ranks = (
        dataclasses.replace(
            rank, steps=(dataclasses.replace(rank.typical_step, page_faults=round(median(counts))),)
        )
        for rank in twin.ranks
    )
    return dataclasses.replace(twin, ranks=tuple(ranks))
