"""Replaying every job of a suite, to one score."""

import math
from collections.abc import Callable
from pathlib import Path

from torchtwin import progress
from torchtwin.errors import Notice, TorchtwinError
from torchtwin.files import PathLike
from torchtwin.results import ReplayResult, SuiteResult
from torchtwin.results.fleet import JobScore
from torchtwin.selection.suite import LEAST_REPLAYABLE_SHARE, read_suite


def score_suite(folder: PathLike, replay_job: Callable[[Path], ReplayResult]) -> SuiteResult:
    jobs, warnings = [], []
    for done, job in enumerate(suite := read_suite(folder)):
        try:
            with progress.stage("replaying the jobs", done, len(suite)):
                result = replay_job(job.path)
        except TorchtwinError as error:
            jobs.append(JobScore(job.name, job.weight, None, None, None, str(error)))
            warnings.append(
                Notice("job-left-out", f"{job.name} did not replay, and is not in the score: {error}")
            )
            continue
        problem = None
        share = result.compute_time_coverage
        if (
            result.ops_replayed / (result.ops_total or 1) if share is None else share
        ) < LEAST_REPLAYABLE_SHARE:
            problem = "less than half of its work can be replayed."
            warnings.append(Notice("job-left-out", f"{job.name} is not in the score: {problem}"))
        step_ms = None if problem else result.step_ms
        jobs.append(
            JobScore(job.name, job.weight, step_ms, result.recorded_step_ms, result.time_coverage, problem)
        )
        warnings += [warning.about(job.name) for warning in result.warnings]
    ran = [(job.weight, job.step_ms, job.recorded_step_ms) for job in jobs if job.step_ms and job.weight]
    if not ran:
        raise TorchtwinError(f"no job of {folder} could be replayed. {' '.join(warnings[:1])}")
    covered = sum(weight for weight, _, _ in ran)
    # A weight is a share of the fleet's time, so slowdowns add up by weight.
    timed = [(weight, step_ms / recorded) for weight, step_ms, recorded in ran if recorded]
    if len(timed) < len(ran):
        warnings.append(
            Notice("no-timings", "Jobs with no recorded time are in step_ms, but not in the score.")
        )
    return SuiteResult(
        score=sum(weight for weight, _ in timed) / sum(w * slowdown for w, slowdown in timed)
        if timed
        else None,
        step_ms=math.exp(sum(weight * math.log(step_ms) for weight, step_ms, _ in ran) / covered),
        covered_share=covered,
        by_job=jobs,
        warnings=warnings,
    )
