"""`verify`: how close is a replay to the script that it was captured from?"""

import dataclasses
import math
from collections.abc import Sequence
from statistics import fmean, median

from torchtwin import progress
from torchtwin.agent import link
from torchtwin.agent.job import Job
from torchtwin.agent.pacing import PacedJob, Request, Round
from torchtwin.agent.script import AllowWrites, Command, Script
from torchtwin.api.arguments import at_least, listed
from torchtwin.api.busy import says_if_busy
from torchtwin.api.history import with_history
from torchtwin.api.inputs import protects_inputs
from torchtwin.errors import Notice, TorchtwinError
from torchtwin.files import PathLike
from torchtwin.formats.inputs import read_inputs
from torchtwin.recorder.command import capture_command
from torchtwin.recorder.protocol import CaptureSettings, PaceSettings
from torchtwin.replayer.cohort import check_together
from torchtwin.replayer.isolation import Workers
from torchtwin.replayer.options import ReplayOptions, Task
from torchtwin.replayer.turns import Rounds, Turns, mean_of_known, percent, step_time, usual_answer
from torchtwin.results import VerifyResult
from torchtwin.results.replay import Covered, Usage
from torchtwin.results.step_view import StepView
from torchtwin.twin import Twin

_RUNS_AGAINST_LUCK = 4
_FAULTS_THAT_MATTER_PER_MS = 10
_PROFILES_IN_A_SECOND, _MOST_PROFILED_OPS = 0.5, 100_000


@says_if_busy
@protects_inputs
def verify(
    command: Command,
    *,
    max_error: float | None = None,
    twin: PathLike | Sequence[PathLike] | None = None,
    seconds: float = 10.0,
    runs: int | None = None,
    threads: int | None = None,
    skip: int | None = None,
    step_on: str | None = None,
    compile: bool = False,
    imports: PathLike | Sequence[PathLike] = (),
    without: str | None = None,
    allow_writes: AllowWrites = (),
) -> VerifyResult:
    """Capture `command`, or take `twin`; then time fresh runs of the script and the replay in turns for `seconds`.

    Each has processes of its own, and is paused while the other runs. `runs` is 1, or 4 where page faults make
    runs differ.
    """
    at_least(1, threads=threads, runs=runs)
    if not (0 <= seconds < math.inf and (max_error or 0) >= 0):
        raise TorchtwinError(f"seconds and max_error must be 0 or more, not {seconds} and {max_error}.")
    given = Script.of(command, skip, step_on, allow_writes)
    given = dataclasses.replace(given, variables={"TORCH_CPP_LOG_LEVEL": "ERROR"})
    options = ReplayOptions(
        threads=threads, compile=compile, imports=tuple(map(str, listed(imports))), without=without
    )
    stored = None if twin is None else read_inputs(twin)
    captured, outcome, _ = capture_command(given, CaptureSettings(follows_memory=False))
    recorded, pace = stored or captured, PaceSettings(outcome.start, threads, eager=not compile)
    if recorded.world_size > 1:
        check_together(recorded, None)
    ranks, shares_without_host = len(recorded.ranks), list[float]()
    with (
        PacedJob(
            lambda: Job(given, "torchtwin.recorder.plugins:Verify", pace), len(captured.ranks)
        ) as script,
        PacedJob(lambda: Workers(recorded, Task("paced", options), ranks), ranks) as replica,
    ):
        turns = Turns(script, replica, recorded)

        def without_host(number: int) -> None:
            """Against the round just before it, as these few would not average out the machine's changes of speed."""
            if number % 8 == 1:
                # A round that followed one of its own side would have the warmer start.
                script.ask(Request("time", turns.steps))
                bare = replica.ask(Request("time_without_host", turns.steps, turns.discard))
                shares_without_host.append(step_time([bare]) / step_time(turns.sides[1][-1:]))

        turns.run(seconds / (runs or _RUNS_AGAINST_LUCK), without_host)
        if runs is None and not (seconds and _is_open_to_luck(turns)):
            turns.go_on(seconds - seconds / _RUNS_AGAINST_LUCK, without_host)
        else:
            for _ in range((runs or _RUNS_AGAINST_LUCK) - 1):
                turns.run(seconds / (runs or _RUNS_AGAINST_LUCK), without_host)
        progress.report("profiling both sides")
        operators = turns.operators(_profiles(recorded, seconds))
        original, replay = turns.sides
        original_use = _usage(original, usual_answer(script, Request("memory")))
        replay_use = _usage(replay, replica.ask(Request("memory")))
    covered = min((link.decode(each, Covered) for each in replica.greetings), key=lambda c: c.rank)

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
    if script.ran_out:
        text = f"The script ran out of steps, and was started {len(turns.runs) + script.ran_out} times."
        warnings.append(Notice("script-restarted", text))
    result = VerifyResult(
        original_ms=original_use.step_ms,
        replay_ms=replay_use.step_ms,
        error_percent=percent(replay_use.step_ms, original_use.step_ms),
        noise_percent=turns.noise_percent,
        run_errors_percent=turns.run_errors_percent,
        operators=operators,
        original=original_use,
        replay=replay_use,
        memory_error_percent=percent(memory[0], memory[1]) if memory[0] and memory[1] else None,
        no_host_error_percent=percent(replay_use.step_ms * median(shares_without_host), original_use.step_ms),
        host_ms=covered.host_ms,
        rounds=turns.rounds,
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


def _is_open_to_luck(turns: Turns) -> bool:
    """Whether page faults, which differ from run to run, take a share of the step that matters."""
    faults = max(fmean(answer.page_faults for ranks in side for answer in ranks) for side in turns.sides)
    return faults > _FAULTS_THAT_MATTER_PER_MS * step_time(turns.sides[0])


def _profiles(twin: Twin, seconds: float) -> int:
    affordable = _MOST_PROFILED_OPS // max(len(twin.ranks[0].typical_step.program), 1)
    return max(min(round(seconds * _PROFILES_IN_A_SECOND), affordable, 15), 1)


def _usage(rounds: Rounds, profiled: list[Round]) -> Usage:
    answers = [answer for ranks in rounds for answer in ranks]
    return Usage(
        step_ms=step_time(rounds),
        cpu_percent=median(answer.cpu_percent for answer in answers),
        page_faults=round(fmean(answer.page_faults for answer in answers)),
        peak_memory_bytes=max(answer.peak_memory_bytes or 0 for answer in profiled),
        kernel_ms=mean_of_known([answer.kernel_ms for answer in profiled]),
        gpu_percent=mean_of_known([answer.gpu_percent for answer in answers]),
        power_w=mean_of_known([answer.power_w for answer in answers]),
    )
