"""Looking at a running script: first what its expressions give, then where its time goes."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from torchtwin import progress
from torchtwin.agent.script import Script
from torchtwin.diagnosis import gpu_costs, host_costs
from torchtwin.diagnosis.candidates import Candidate, costliest_first, find_candidates
from torchtwin.diagnosis.protocol import CHECKED_STEPS, Reply
from torchtwin.diagnosis.source.facts import Facts
from torchtwin.diagnosis.source.files import read_sources
from torchtwin.diagnosis.source.project import Project
from torchtwin.diagnosis.trial import NeverTrainedError, Trial, cause_of
from torchtwin.errors import Notice, ScriptError
from torchtwin.files import PathLike
from torchtwin.results.diagnose import Breakdown, GpuView
from torchtwin.twin import Twin, file

_WATCHED_STEPS = 3
_TIMING_S = 1.5
_ROUND_MS = 100
_FEWEST_ROUNDS, _MOST_ROUNDS = 4, 12


@dataclass
class Survey:
    script: Script
    candidates: list[Candidate]
    """Costliest first."""
    step_ms: float
    breakdown: Breakdown | None
    gpu_view: GpuView | None
    files_read: int
    on_gpu: bool
    runs_alone: bool
    timed: Trial
    on_fake_device: Trial | None
    """The watched run, if only that one had a device."""
    warnings: list[Notice]


class _Watched(NamedTuple):
    trial: Trial
    facts: Facts
    twin: Twin | None
    warnings: list[Notice]


class _Timed(NamedTuple):
    trial: Trial
    step_ms: float
    warmed_up: Reply


def survey(script: Script, target: PathLike | None) -> Survey:
    gpu = None if target is None else gpu_costs.gpu_named(target)
    try:
        watched, facts, twin, warnings = _watch(script)
    except NeverTrainedError as error:
        return survey(replace(script, step_on=error.module), target)
    used_fake_device = watched.fake and facts.used_device and not watched.last.gpu
    progress.report("timing the script's lines")
    try:
        timed, step_ms, warmed_up = _time(script, fake=False)
    except ScriptError:
        if not used_fake_device:
            raise
        timed, step_ms, warmed_up = _time(script, fake=True)
        warnings.append(
            Notice(
                "timed-on-fake-device",
                "The script needs a GPU, so it was timed on the fake device, which slows every operator.",
            )
        )
    candidates, profile = find_candidates(facts), timed.profile and host_costs.scaled(timed.profile, step_ms)
    if profile is None:
        warnings.append(
            Notice(
                "not-profiled", "The script ended too soon to be profiled, so the host's costs are unknown."
            )
        )
    else:
        host_costs.charge(candidates, profile, step_ms)
    view = None
    if twin is not None:
        loading_ms = profile.before_model_ms if profile and not timed.fake else 0.0
        view = gpu_costs.charge(candidates, twin, gpu or gpu_costs.gpu_like(warmed_up.gpu), loading_ms)
    if not facts.used_device and any(each.rule.device and each.cost_ms is None for each in candidates):
        warnings.append(
            Notice(
                "no-gpu-work",
                "The script used no GPU. Findings that cost time only on one are listed with no cost.",
            )
        )
    kept = [each for each in candidates if (each.cost_ms or 0) >= each.match.least_share * step_ms]
    transfers_ms = view.transfers_ms if view and not warmed_up.gpu else 0.0
    return Survey(
        script=script,
        candidates=costliest_first(kept),
        step_ms=step_ms,
        breakdown=host_costs.breakdown(profile, step_ms, transfers_ms) if profile else None,
        gpu_view=view,
        files_read=len(facts.project.files),
        on_gpu=warmed_up.gpu is not None,
        runs_alone=warmed_up.runs_alone,
        timed=timed,
        on_fake_device=watched if used_fake_device and not timed.fake else None,
        warnings=warnings,
    )


def steps_in_round(step_ms: float, *, on_gpu: bool) -> int:
    return max(min(math.ceil(_ROUND_MS / max(step_ms, 0.01)), 20), 2 * on_gpu)


def _watch(script: Script) -> _Watched:
    progress.report("watching the script's values")
    try:
        return _watch_on(script, fake=True)
    except NeverTrainedError:
        raise
    except ScriptError as error:
        watched = _watch_on(script, fake=False)
        watched.warnings.append(
            Notice(
                "fake-device-failed",
                f"The script failed on the fake device, so transfers have no cost: {cause_of(error)}",
            )
        )
        return watched


def _watch_on(script: Script, *, fake: bool) -> _Watched:
    with Trial(script, fake=fake, watch=True) as trial:
        reply = trial.ask("watch", _WATCHED_STEPS)
        if len(reply.step_ms) < 2:
            raise ScriptError(trial.shortage)
        files, problems = read_sources(map(Path, reply.sightings))
        sightings = {name: dict(seen) for name, seen in reply.sightings.items()}
        facts = Facts(Project(files), sightings, len(reply.step_ms), used_device=reply.trains_on_device)
        recorded = Reply()
        if facts.used_device:
            with suppress(ScriptError):  # Without the recording, transfers just have no price.
                recorded = trial.ask("record")
    twin = file.decode(recorded.twin, "the recording") if recorded.twin else None
    return _Watched(
        trial, facts, twin, [Notice("file-left-out", f"Left out: {problem}") for problem in problems]
    )


def _time(script: Script, *, fake: bool) -> _Timed:
    with Trial(script, fake=fake) as trial:
        trial.warm_up()
        warmed_up, on_gpu = trial.last, trial.last.gpu is not None

        def run(steps: int) -> list[float]:
            # After a pause the GPU has nothing queued, so its first step is unlike the others.
            taken = trial.ask("run", steps + on_gpu).step_ms
            return taken[on_gpu:] or taken

        times, deadline = run(1), time.monotonic() + _TIMING_S
        if not times:
            raise ScriptError(trial.shortage)
        for number in range(_MOST_ROUNDS):
            if number >= _FEWEST_ROUNDS and time.monotonic() > deadline:
                break
            # Step by step at first, in case the script is short.
            steps = (
                1
                if trial.step < CHECKED_STEPS and not on_gpu
                else steps_in_round(median(times), on_gpu=on_gpu)
            )
            trial.ask("trace", steps)
            if number == 1:
                trial.ask("profile")
            # Once the profiler has run on a GPU, every launch is slower.
            times += run(steps) if number < 1 or not on_gpu else []
    return _Timed(trial, median(times), warmed_up)
