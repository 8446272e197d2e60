"""Looking at a running script: first what its expressions give, then where its time goes."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import median
from typing import NamedTuple

from torchtwin import progress
from torchtwin.agent.script import Script
from torchtwin.diagnosis import gpu_costs, host_costs, hot_lines
from torchtwin.diagnosis.candidates import Candidate, costliest_first, find_candidates, is_ignored
from torchtwin.diagnosis.protocol import CHECKED_STEPS, Action, Reply, Run
from torchtwin.diagnosis.rules.debug_switch import ANOMALY
from torchtwin.diagnosis.source.facts import Facts
from torchtwin.diagnosis.source.files import SourceFile, read_sources
from torchtwin.diagnosis.source.project import Project
from torchtwin.diagnosis.traces.quotes import closest
from torchtwin.diagnosis.trial import NeverTrainedError, Trial, cause_of
from torchtwin.errors import Notice, ScriptError
from torchtwin.files import PathLike
from torchtwin.results.diagnose import Breakdown, GpuView
from torchtwin.twin import Twin, file

_WATCHED_STEPS = 3
_TIMING_S = 1.5
_LEAST_GAIN, _LEAST_SHARE_IN_A_LIBRARY = 0.005, 0.02
"""Of the step. Nobody would merge a diff for less, or take it to a library's makers."""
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
    installed: Facts
    """Of the packages that the step runs."""
    twin: Twin | None
    warnings: list[Notice]


class _Timed(NamedTuple):
    trial: Trial
    step_ms: float
    undebugged_ms: float
    """Without anomaly detection."""
    warmed_up: Reply


def survey(script: Script, target: PathLike | None) -> Survey:
    gpu = None if target is None else gpu_costs.gpu_named(target)
    try:
        watched, facts, installed, twin, warnings = _watch(script)
    except NeverTrainedError as error:
        return survey(replace(script, step_on=error.module), target)
    used_fake_device = watched.fake and facts.used_device and not watched.last.gpu
    progress.report("timing the script's lines")
    try:
        timed, step_ms, undebugged_ms, warmed_up = _time(script, facts.run, fake=False)
    except ScriptError:
        if not used_fake_device:
            raise
        timed, step_ms, undebugged_ms, warmed_up = _time(script, facts.run, fake=True)
        warnings.append(
            Notice(
                "timed-on-fake-device",
                "The script needs a GPU, so it was timed on the fake device, which slows every operator.",
            )
        )
    candidates = find_candidates(facts)
    if not facts.used_device and not facts.project.says("cuda", "device", "accelerator"):
        candidates = [each for each in candidates if each.match.cost or not each.rule.device]
    is_theirs = any(each.match.evidence == ANOMALY for each in candidates)
    in_libraries = find_candidates(installed, is_installed=True)
    candidates += [each for each in in_libraries if not (is_theirs and each.match.evidence == ANOMALY)]
    # Of a loader that a package makes, the time says more: it leads to the user's own dataset.
    candidates = [each for each in candidates if not (each.is_installed and each.rule.name == "slow-loader")]
    profile, files = (
        timed.profile and host_costs.scaled(timed.profile, undebugged_ms),
        _reader(facts, installed),
    )
    if profile is None:
        warnings.append(
            Notice(
                "not-profiled", "The script ended too soon to be profiled, so the host's costs are unknown."
            )
        )
    else:
        left_ms = host_costs.charge(candidates, profile, undebugged_ms)
        candidates += hot_lines.unexplained(profile, left_ms, undebugged_ms, files)
    for each in (each for each in candidates if each.match.evidence == ANOMALY):
        each.host_ms = step_ms - undebugged_ms
        each.match = replace(
            each.match, evidence=f"{ANOMALY}: the step takes {step_ms / undebugged_ms:.1f} times as long"
        )
    view = None
    if twin is not None:
        loading_ms = profile.before_model_ms if profile and not timed.fake else 0.0
        view = gpu_costs.charge(candidates, twin, gpu or gpu_costs.gpu_like(warmed_up.gpu), loading_ms, files)
    kept = [each for each in candidates if _matters(each, step_ms, view) and not is_ignored(each)]
    for each in kept if profile else ():
        if each.edits and not each.rule.saves_memory and _share(each, step_ms, view) < _LEAST_GAIN:
            each.edits, each.obstacle = [], "a rewrite would gain nothing"
    if not facts.used_device and any(each.rule.device and each.cost_ms is None for each in kept):
        warnings.append(
            Notice(
                "no-gpu-work",
                "The script used no GPU. Findings that cost time only on one are listed with no cost.",
            )
        )
    transfers_ms = view.transfers_ms if view and not warmed_up.gpu else 0.0
    breakdown = host_costs.breakdown(profile, undebugged_ms, transfers_ms) if profile else None
    if breakdown:
        breakdown.host_python_ms += step_ms - undebugged_ms
    return Survey(
        script=script,
        candidates=costliest_first(kept),
        step_ms=step_ms,
        breakdown=breakdown,
        gpu_view=view,
        files_read=len(facts.project.files),
        on_gpu=warmed_up.gpu is not None,
        runs_alone=warmed_up.runs_alone,
        timed=timed,
        on_fake_device=watched if used_fake_device and not timed.fake else None,
        warnings=warnings,
    )


def _share(candidate: Candidate, step_ms: float, view: GpuView | None) -> float:
    """Of the step, here or on the GPU."""
    on_gpu = (candidate.gpu_ms or 0) / view.step_ms if view and view.step_ms else 0.0
    return max((candidate.host_ms or 0) / step_ms, on_gpu)


def _matters(candidate: Candidate, step_ms: float, view: GpuView | None) -> bool:
    is_small = _share(candidate, step_ms, view) < _LEAST_SHARE_IN_A_LIBRARY
    if candidate.is_installed and is_small and candidate.waits < gpu_costs.RUN_OF_WAITS:
        return False
    return (candidate.cost_ms or 0) >= candidate.match.least_share * step_ms


def _reader(*known: Facts) -> hot_lines.Files:
    """It finds a file by its path, or by the end of one, which is all that a twin keeps."""
    files = {file.path: file for facts in known for file in facts.project.files}

    def read(path: Path) -> SourceFile | None:
        if not path.is_absolute():
            found = closest(str(path), (each for each in files if each.name == path.name))
            return files[found] if found else None
        return files.get(path) or next(iter(read_sources([path])[0]), None)

    return cache(read)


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
        libraries, steps = reply.run.libraries, len(reply.step_ms)
        files, problems = read_sources(Path(name) for name in reply.sightings if name not in libraries)
        sightings = {name: dict(seen) for name, seen in reply.sightings.items()}
        facts = Facts(Project(files), sightings, steps, used_device=reply.trains_on_device, run=reply.run)
        made_there = {table.made_at[0] for table in reply.run.tables if table.made_at[0] not in sightings}
        theirs = Project(read_sources(map(Path, sorted({*libraries, *made_there})))[0])
        # They were watched from the second step on.
        installed = Facts(theirs, sightings, steps - 1, used_device=facts.used_device, run=reply.run)
        recorded = Reply()
        if facts.used_device:
            with suppress(ScriptError):  # Without the recording, transfers just have no price.
                recorded = trial.ask("record")
    twin = file.decode(recorded.twin, "the recording") if recorded.twin else None
    return _Watched(
        trial,
        facts,
        installed,
        twin,
        [Notice("file-left-out", f"Left out: {problem}") for problem in problems],
    )


def _time(script: Script, seen: Run, *, fake: bool) -> _Timed:
    with Trial(script, fake=fake, libraries=seen.libraries) as trial:
        trial.warm_up()
        warmed_up, on_gpu = trial.last, trial.last.gpu is not None

        def run(steps: int, action: Action = "run") -> list[float]:
            # After a pause the GPU has nothing queued, so its first step is unlike the others.
            taken = trial.ask(action, steps + on_gpu).step_ms
            return taken[on_gpu:] or taken

        times, deadline = run(1), time.monotonic() + _TIMING_S
        undebugged: list[float] = []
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
            if seen.anomaly_mode_at and (number < 1 or not on_gpu):
                undebugged += run(steps, "run_undebugged")
            trial.ask("trace", steps)
            if number == 1:
                trial.ask("profile")
            # Once the profiler has run on a GPU, every launch is slower.
            times += run(steps) if number < 1 or not on_gpu else []
    return _Timed(trial, median(times), min(median(undebugged or times), median(times)), warmed_up)
