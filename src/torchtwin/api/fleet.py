"""`fleet`: where the time of many jobs goes, and a few jobs that stand for them all."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from torchtwin.api.arguments import at_least
from torchtwin.api.inputs import protects_inputs
from torchtwin.errors import Notice, TorchtwinError
from torchtwin.files import PathLike, check_output
from torchtwin.formats.inputs import read_inputs
from torchtwin.results import FleetResult
from torchtwin.results.fleet import FleetShare, PickedJob, UnreadableFile, Weighting
from torchtwin.selection.discovery import find_inputs
from torchtwin.selection.jobs import Job, group_into_jobs, job_weights
from torchtwin.selection.picking import Pick, mix_error, operator_mixes, pick_jobs
from torchtwin.selection.suite import write_suite
from torchtwin.selection.survey import default_cache, survey
from torchtwin.twin import Floats, Twin, passes
from torchtwin.version import __version__

_ROWS = 50


@protects_inputs
def fleet(
    folder: PathLike,
    *,
    pick: int = 5,
    output: PathLike | None = None,
    anonymize: bool = False,
    weight_by: Weighting = "time",
    workers: int | None = None,
    cache: PathLike | None = None,
    salvage: bool = False,
    force: bool = False,
) -> FleetResult:
    """Sum up the traces under a folder, and pick weighted jobs that represent them. `output` gets a suite."""
    at_least(1, pick=pick, workers=workers)
    if weight_by not in get_args(Weighting):
        raise TorchtwinError(f"weight_by cannot be {weight_by!r}. Give time, devices or jobs.")
    if output is not None:
        check_output(output, force=force, folder=True, keep=folder)
    folder, cache = Path(folder), Path(cache or default_cache())
    inputs, problems = find_inputs(folder, salvage=salvage)
    surveyed = survey(inputs, cache / __version__, workers or _cores())
    problems |= surveyed.problems
    everything = group_into_jobs(surveyed.profiles, folder)
    working = [job for job in everything if job.time_us > 0]
    jobs = [job for job in working if job.first.timed] or working
    if not jobs:
        cause = f" The first of {len(problems):,} problems: {problems[min(problems)]}" if problems else ""
        raise TorchtwinError(f"{folder} holds no readable trace with an operator in it.{cause}")
    weights = job_weights(jobs, weight_by)
    picks = pick_jobs(jobs, weights, pick)
    picked = [
        PickedJob(
            job.name, own.weight, job.first.step_ms, job.replayable, [jobs[at].name for at in own.group]
        )
        for own in picks
        for job in [jobs[own.job]]
    ]
    if output is not None:
        write_suite(output, _suite_jobs(jobs, picks, salvage, anonymize), force=force)

    untimed = sorted({job.name for job in everything} - {job.name for job in jobs})
    warnings = {
        Notice(
            "file-left-out", f"Left out {len(problems):,} of the files, which could not be read."
        ): problems,
        Notice(
            "job-left-out",
            f"Left {len(untimed):,} of the jobs out of the shares and the pick, for lack of operator times. "
            "An execution trace needs its profiler trace beside it.",
        ): untimed,
        Notice(
            "no-timings",
            "No job has times, so the shares are estimated from each operator's FLOPs and bytes.",
        ): not jobs[0].first.timed,
        Notice(
            "too-few-jobs", f"{pick} jobs were asked for, and there are only {len(jobs)} to pick from."
        ): pick > len(jobs),
        Notice(
            "partly-replayable",
            "Too few traces have their operators' arguments, so some picked jobs will replay only in part.",
        ): not all(job.replayable for job in picked),
        Notice(
            "no-cache", f"Cannot write to {cache}, so the next run will read everything again. Use --cache."
        ): not surveyed.kept,
    }
    return FleetResult(
        jobs=len(everything),
        picked=picked,
        unreadable=[
            UnreadableFile(_plain(str(path)), _plain(reason)) for path, reason in sorted(problems.items())
        ],
        operators=_shares(jobs, weights, by_shape=False),
        shapes=_shares(jobs, weights, by_shape=True),
        mix_error_share=mix_error(operator_mixes(jobs, weights), weights, picks),
        weighted_by=weight_by,
        provenance="measured" if jobs[0].first.timed else "estimated",
        untimed=untimed,
        resumed=surveyed.resumed,
        output=None if output is None else str(output),
        warnings=[warning for warning, applies in warnings.items() if applies],
    )


def _suite_jobs(
    jobs: list[Job], picks: list[Pick], salvage: bool, anonymize: bool
) -> Iterator[tuple[str, float, Twin]]:
    """One rank of each, since that is what a suite replays."""
    for number, pick in enumerate(picks, 1):
        job = jobs[pick.job]
        twin = read_inputs([file.path for file in job.members[0][0].files], salvage=salvage)
        yield (
            (f"job {number}", pick.weight, passes.anonymize(twin))
            if anonymize
            else (job.name, pick.weight, twin)
        )


def _shares(jobs: list[Job], weights: Floats, *, by_shape: bool) -> list[FleetShare]:
    shares: defaultdict[tuple[str, str | None], float] = defaultdict(float)
    users = Counter[tuple[str, str | None]]()
    for job, weight in zip(jobs, weights.tolist(), strict=True):
        costs = [((cost.operator, cost.shapes if by_shape else None), cost.time_us) for cost in job.costs]
        users.update({key for key, _ in costs})
        for key, time_us in costs:
            shares[key] += weight * time_us / job.time_us
    ranked = sorted((key for key in shares if key[1] != ""), key=lambda key: -shares[key])
    return [FleetShare(key[0], shares[key], users[key], key[1]) for key in ranked[:_ROWS]]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _plain(text: str) -> str:
    """A file's name need not be valid text."""
    return text.encode(errors="replace").decode()
