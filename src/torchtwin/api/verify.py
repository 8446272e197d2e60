"""`verify`: how close is a replay to the script that it was captured from?"""

import math
import time
from collections.abc import Sequence
from itertools import compress
from statistics import fmean, median

from torchtwin import progress
from torchtwin.agent import link
from torchtwin.agent.pacing import PacedJob, Request, Round
from torchtwin.agent.script import AllowWrites, Command, Script
from torchtwin.api.arguments import at_least, listed
from torchtwin.api.history import with_history
from torchtwin.api.inputs import protects_inputs
from torchtwin.errors import Notice, TorchtwinError
from torchtwin.files import PathLike
from torchtwin.formats.inputs import read_inputs
from torchtwin.recorder.protocol import PaceSettings
from torchtwin.recorder.verified import paced_script
from torchtwin.replayer.cohort import check_together
from torchtwin.replayer.isolation import Workers
from torchtwin.replayer.options import ReplayOptions, Task
from torchtwin.results import VerifyResult
from torchtwin.results.replay import Covered, Usage
from torchtwin.results.step_view import StepView
from torchtwin.twin import Twin, main_device

_FEWEST_ROUNDS = 4
_ROUND_MS = {"cpu": 100, "cuda": 1000}
"""Short, so that a change in the machine's speed touches both sides; but NVML needs time to read power."""
_FAULTS_THAT_MATTER_PER_MS = 10
_WARMS_ITS_OWN_CACHES_MS = 250


@protects_inputs
def verify(
    command: Command,
    *,
    max_error: float | None = None,
    twin: PathLike | Sequence[PathLike] | None = None,
    seconds: float = 10.0,
    threads: int | None = None,
    skip: int | None = None,
    step_on: str | None = None,
    compile: bool = False,
    imports: PathLike | Sequence[PathLike] = (),
    without: str | None = None,
    allow_writes: AllowWrites = (),
) -> VerifyResult:
    """Capture `command`, or take `twin`; then run the script and the replay in turns for `seconds`.

    Each runs in processes of its own, and is paused while the other runs.
    """
    at_least(1, threads=threads)
    if not (0 <= seconds < math.inf and (max_error or 0) >= 0):
        raise TorchtwinError(f"seconds and max_error must be 0 or more, not {seconds} and {max_error}.")
    given, pace = (
        Script.of(command, skip, step_on, allow_writes),
        PaceSettings(threads=threads, eager=not compile),
    )
    options = ReplayOptions(
        threads=threads, compile=compile, imports=tuple(map(str, listed(imports))), without=without
    )
    progress.report("starting the script")
    with (
        paced_script(given, pace, None if twin is None else read_inputs(twin)) as (
            script,
            (recorded, outcome, _),
        ),
        PacedJob(
            lambda: Workers(recorded, Task("paced", options), len(recorded.ranks)), len(recorded.ranks)
        ) as replica,
    ):
        if recorded.world_size > 1:
            check_together(recorded, None)
        original, replay, bare = _take_turns(script, replica, recorded, seconds)
        progress.report("measuring memory")
        original_use = _usage(original, _profile(script))
        replay_use = _usage(replay, replica.ask(Request("profile")))
    covered = min((link.decode(each, Covered) for each in replica.greetings), key=lambda c: c.rank)

    error = _percent(replay_use.step_ms, original_use.step_ms)
    noise = abs(_percent(_step_ms(original[::2]), _step_ms(original[1::2])))
    memory = replay_use.peak_memory_bytes, original_use.peak_memory_bytes
    warnings = [
        *recorded.notes,
        *covered.warnings,
        *[Notice("step-choice", outcome.explanation)] * (outcome.is_notable and twin is None),
    ]
    if covered.device == "cpu" and (
        abs(replay_use.page_faults - original_use.page_faults)
        > _FAULTS_THAT_MATTER_PER_MS * original_use.step_ms
    ):
        warnings.append(
            Notice(
                "page-faults",
                f"The original took {original_use.page_faults:,} page faults a step and the replay "
                f"{replay_use.page_faults:,}. The original's number changes from run to run, and is part of the error.",
            )
        )
    if script.starts > 1:
        warnings.append(
            Notice("script-restarted", f"The script ran out of steps, and was started {script.starts} times.")
        )
    result = VerifyResult(
        original_ms=original_use.step_ms,
        replay_ms=replay_use.step_ms,
        error_percent=error,
        noise_percent=noise,
        original=original_use,
        replay=replay_use,
        memory_error_percent=_percent(memory[0], memory[1]) if memory[0] and memory[1] else None,
        no_host_error_percent=_percent(_step_ms(bare), original_use.step_ms),
        host_ms=covered.host_ms,
        rounds=len(original),
        ops_total=covered.ops_total,
        ops_replayed=covered.ops_replayed,
        time_coverage=covered.time_coverage,
        device=covered.device,
        skipped=covered.skipped,
        substituted=covered.substituted,
        max_error_percent=max_error,
        step_choice=outcome.explanation,
        warnings=warnings,
    )
    return with_history(result.showing(StepView(recorded)), given.history)


Rounds = list[list[Round]]


def _take_turns(
    script: PacedJob, replica: PacedJob, twin: Twin, seconds: float
) -> tuple[Rounds, Rounds, Rounds]:
    """The rounds of the original, of the replay, and of the replay without host work."""
    progress.report("starting the script and its replay")
    step_ms = _step_ms([script.ask(Request("time", 1)) for _ in range(2)])
    replica.ask(Request("time", 1))
    on_cpu = main_device(twin.ranks[0].typical_step.program) == "cpu"
    steps = min(math.ceil(_ROUND_MS["cpu" if on_cpu else "cuda"] / step_ms), 5 if on_cpu else 2000)
    # Ranks wake at different moments, and the first step brings them together.
    discard = int(step_ms < _WARMS_ITS_OWN_CACHES_MS or len(twin.ranks) > 1 or not on_cpu)
    original, replay, bare = Rounds(), Rounds(), Rounds()
    deadline = time.monotonic() + seconds
    while len(original) < _FEWEST_ROUNDS or time.monotonic() < deadline:
        progress.report("timing the script and its replay in turns, round", len(original) + 1)
        original.append(script.ask(Request("time", steps, discard)))
        if not any(original[-1][0].typical):  # or a round might fall on the evaluation every time
            original[-1] = script.ask(Request("time", steps))
        replay.append(replica.ask(Request("time", steps, discard)))
        if len(original) % 3 == 1:
            bare.append(replica.ask(Request("time_without_host", steps if on_cpu else steps // 4 + 3)))
    return original, replay, bare


def _profile(script: PacedJob) -> list[Round]:
    """Of a step of the usual kind, if one comes soon."""
    for attempt in range(4):
        rounds = script.ask(Request("profile"))
        if all(all(each.typical) for each in rounds):
            break
        script.ask(Request("time", attempt + 1))
    return rounds


def _step_ms(rounds: Rounds) -> float:
    """The median over steps of the slowest rank, leaving out those in which any rank did something else."""
    times = [max(step) for ranks in rounds for step in zip(*(rank.step_ms for rank in ranks), strict=True)]
    typical = [all(step) for ranks in rounds for step in zip(*(rank.typical for rank in ranks), strict=True)]
    return float(median(list(compress(times, typical)) or times))


def _usage(rounds: Rounds, profiled: list[Round]) -> Usage:
    answers = [answer for ranks in rounds for answer in ranks]
    return Usage(
        step_ms=_step_ms(rounds),
        cpu_percent=median(answer.cpu_percent for answer in answers),
        page_faults=round(median(answer.page_faults for answer in answers)),
        peak_memory_bytes=max(answer.peak_memory_bytes or 0 for answer in profiled),
        kernel_ms=_mean([answer.kernel_ms for answer in profiled]),
        gpu_percent=_mean([answer.gpu_percent for answer in answers]),
        power_w=_mean([answer.power_w for answer in answers]),
    )


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _percent(value: float, reference: float) -> float:
    return (value / reference - 1) * 100
