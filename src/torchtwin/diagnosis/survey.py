"""Looking at a running script: first what its expressions give, then where its time goes."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from torchtwin import progress
from torchtwin.diagnosis import device_view, host_costs, landlock
from torchtwin.diagnosis.protocol import CHECKED_STEPS, Outcome, Profile, Reply
from torchtwin.diagnosis.source.facts import Facts
from torchtwin.diagnosis.source.files import SourceFile
from torchtwin.diagnosis.source.project import Project
from torchtwin.diagnosis.suspects import Suspect, costliest_first, find_suspects
from torchtwin.diagnosis.trial import UNGUARDED, Script, Trial
from torchtwin.errors import ScriptError
from torchtwin.results.diagnose import Breakdown, DeviceView
from torchtwin.twin import file
from torchtwin.twin.model import Twin

_WATCHED_STEPS = 3
_TIMING_S = 1.5
_ROUND_MS = 100
_FEWEST_ROUNDS, _MOST_ROUNDS = 4, 12


@dataclass
class Survey:
    suspects: list[Suspect]
    """Costliest first."""
    step_ms: float
    breakdown: Breakdown | None
    device: DeviceView | None
    files: int
    needs_fake_device: bool
    """The script does not run without a GPU, so its times hold the fake device's own work."""
    on_gpu: bool
    outcomes: dict[int, Outcome]
    printed: list[str]
    warnings: list[str] = field(default_factory=list)


def survey(script: Script, target: str | None) -> Survey:
    warnings = [] if landlock.version() else [UNGUARDED]
    if target is not None:
        device_view.gpu_named(target)
    facts, twin = _watch(script, warnings)
    progress.report("timing the script's lines")
    fake = False
    try:
        timing = _time(script, fake=False)
    except ScriptError:
        if not facts.used_device or (twin and twin.origin != "fake"):
            raise
        fake, timing = True, _time(script, fake=True)
        warnings.append(
            "The script needs a GPU, so it was timed on the fake device, which slows every operator."
        )
    suspects, profile = find_suspects(facts), timing.profile
    if profile is None:
        warnings.append("The script ended too soon to be profiled, so the host's costs are unknown.")
    else:
        host_costs.charge(suspects, profile)
    device = device_view.charge(suspects, twin, target, timing.gpu) if twin else None
    if not facts.used_device and any(each.rule.device for each in suspects):
        warnings.append(
            "The script used no GPU. Findings that cost time only on one are listed with no cost."
        )
    kept = [each for each in suspects if (each.cost_ms or 0) >= each.match.least_share * timing.step_ms]
    transfers_ms = device.transfers_ms if device and not timing.gpu else 0.0
    return Survey(
        suspects=costliest_first(kept),
        step_ms=timing.step_ms,
        breakdown=host_costs.breakdown(profile, timing.step_ms, transfers_ms) if profile else None,
        device=device,
        files=len(facts.project.files),
        needs_fake_device=fake,
        on_gpu=timing.gpu is not None,
        outcomes=timing.outcomes,
        printed=timing.printed,
        warnings=warnings,
    )


def steps_in_round(step_ms: float) -> int:
    return min(math.ceil(_ROUND_MS / max(step_ms, 0.01)), 20)


def _watch(script: Script, warnings: list[str]) -> tuple[Facts, Twin | None]:
    progress.report("watching the script's values")
    try:
        return _watch_on(script, fake=True)
    except ScriptError as error:
        watched = _watch_on(script, fake=False)
        cause = str(error).splitlines()[-1]
        warnings.append(f"The script failed on the fake device, so transfers have no cost: {cause}")
        return watched


def _watch_on(script: Script, *, fake: bool) -> tuple[Facts, Twin | None]:
    with Trial(script, fake=fake, watch=True) as trial:
        reply = trial.ask("watch", _WATCHED_STEPS)
        if len(reply.step_ms) < 2:
            raise ScriptError(reply.shortage)
        project = Project(SourceFile(Path(name)) for name in reply.sightings)
        facts = Facts(
            project, {name: dict(seen) for name, seen in reply.sightings.items()}, len(reply.step_ms)
        )
        recorded = Reply()
        if facts.used_device:
            with suppress(ScriptError):  # Without the recording, transfers just have no price.
                recorded = trial.ask("record")
    return facts, file.decode(recorded.twin, "the recording") if recorded.twin else None


@dataclass
class _Timing:
    step_ms: float
    profile: Profile | None
    gpu: str | None
    outcomes: dict[int, Outcome]
    printed: list[str]


def _time(script: Script, *, fake: bool) -> _Timing:
    with Trial(script, fake=fake) as trial:
        times = trial.ask("run", 1).step_ms
        if not times:
            raise ScriptError(trial.last.shortage)
        gpu, deadline = trial.last.gpu, time.monotonic() + _TIMING_S
        for number in range(_MOST_ROUNDS):
            if number >= _FEWEST_ROUNDS and time.monotonic() > deadline:
                break
            # Step by step at first, in case the script is short.
            steps = 1 if trial.step < CHECKED_STEPS else steps_in_round(median(times))
            trial.ask("trace", steps)
            if number == 1:
                trial.ask("profile")
            times += trial.ask("run", steps).step_ms
        step_ms = median(times)
        profile = trial.profile and host_costs.scaled(trial.profile, step_ms)
        return _Timing(step_ms, profile, gpu, trial.outcomes, trial.printed(trial.step))
