"""The original's side of `verify`: a script that can be timed in turns, and the twin to compare it with."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import median

from msgspec.structs import replace

from torchtwin.agent.job import Job
from torchtwin.agent.pacing import PacedJob, Request
from torchtwin.agent.script import Script
from torchtwin.recorder.command import Captured, Gathering, capture_command, timed_afresh
from torchtwin.recorder.protocol import CaptureSettings, PaceSettings
from torchtwin.twin import Twin

_COUNTING_MS = 2500
_MOST_COUNTED_STEPS = 41


@contextmanager
def paced_script(
    script: Script, settings: PaceSettings, twin: Twin | None
) -> Iterator[tuple[PacedJob, Captured]]:
    """A capture shows which steps to time. Without a `twin`, the same run is then timed, where it can be.

    Two runs of one script can differ by several percent in page faults alone, which is no fault of a replay.
    """
    script = dataclasses.replace(script, variables={"TORCH_CPP_LOG_LEVEL": "ERROR"})

    def job(settings: PaceSettings) -> Job:
        return Job(script, "torchtwin.recorder.plugins:Verify", settings)

    with ExitStack() as first_run:
        if twin is None and settings.eager:
            running = first_run.enter_context(job(settings))
            captured = Gathering().follow(running, 1)
        else:
            captured = capture_command(script, CaptureSettings())
        again = replace(settings, start=captured.outcome.start)
        with PacedJob(lambda: job(again), len(captured.twin.ranks)) as paced:
            is_own = twin is None and settings.eager
            if is_own and (captured.outcome.timed_under_cupti or running.was_slowed):
                first_run.close()
                captured = timed_afresh(script, settings, captured)
            elif captured.outcome.goes_on:
                paced.adopt(running, first_run)
                twin = _with_present_page_faults(paced, captured.twin)
            else:
                first_run.close()
            yield paced, captured._replace(twin=twin or captured.twin)


def _with_present_page_faults(script: PacedJob, twin: Twin) -> Twin:
    """Making the twin has rearranged the run's heap, so its faults are counted again, before any timing."""
    (rank,) = twin.ranks
    rounds = min(math.ceil(_COUNTING_MS / (rank.typical_step.step_ms or _COUNTING_MS)), _MOST_COUNTED_STEPS)
    script.ask(Request("time", math.ceil(rounds / 4)))
    answers = [answer for _ in range(rounds) for answer in script.ask(Request("time", 1))]
    if not (counts := [answer.page_faults for answer in answers if all(answer.typical)]):
        return twin
    step = dataclasses.replace(rank.typical_step, page_faults=round(median(counts)))
    return dataclasses.replace(twin, ranks=(dataclasses.replace(rank, steps=(step,)),))
