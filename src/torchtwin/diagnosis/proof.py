"""Proving rewrites: the changed script must compute the same as the original, and not be slower.

All of them are tried at once. Only if that fails are they tried in halves, so a launch is spent on a
single rewrite only when it is to blame.
"""

import time
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, median

from torchtwin import progress
from torchtwin.diagnosis import host_costs
from torchtwin.diagnosis.comparison import Comparison, changed_line, compare
from torchtwin.diagnosis.patch import Patch, compatible
from torchtwin.diagnosis.protocol import CHECKED_STEPS, Profile
from torchtwin.diagnosis.source.files import file_of
from torchtwin.diagnosis.source.syntax import lines_of
from torchtwin.diagnosis.survey import Survey, steps_in_round
from torchtwin.diagnosis.suspects import Suspect
from torchtwin.diagnosis.trial import Script, Trial
from torchtwin.errors import ScriptError, TorchtwinError

_FEWEST_ROUNDS = 6
_SLOWER = 0.02
"""Of the step. A smaller loss cannot be told from noise."""
_PREFETCHED = 8
"""Batches that a loader's workers may have made while their script was paused."""


@dataclass
class Race:
    """The original and a changed script, run in turns."""

    comparison: Comparison
    original_ms: float = 0.0
    speedup: float = 1.0
    is_slower: bool = False
    gains_ms: dict[Suspect, float] = field(default_factory=dict)
    """From the time of each rewrite's own lines."""
    slowed: list[Suspect] = field(default_factory=list)


@dataclass
class Proof:
    applied: list[Suspect] = field(default_factory=list)
    rejected: dict[Suspect, str] = field(default_factory=dict)
    race: Race | None = None
    not_repeatable: str | None = None


class _NotRepeatableError(Exception):
    pass


def prove(script: Script, survey: Survey, fixes: Sequence[Suspect], seconds: float) -> Proof:
    prover = _Prover(script, survey, seconds)
    try:
        return prover.prove(fixes)
    except _NotRepeatableError as error:
        reason = "it cannot be proved, since the script is not repeatable"
        return Proof(rejected=dict.fromkeys(fixes, reason), not_repeatable=str(error))


class _Prover:
    def __init__(self, script: Script, survey: Survey, seconds: float) -> None:
        self._script, self._survey, self._seconds = script, survey, seconds
        self._rejected: dict[Suspect, str] = {}
        self._races: dict[tuple[Suspect, ...], Race] = {}

    def prove(self, fixes: Sequence[Suspect]) -> Proof:
        for fix in fixes:
            try:
                Patch([fix])
            except TorchtwinError as error:
                self._rejected[fix] = f"the rewritten file is not valid: {error}"
        while chosen := compatible([fix for fix in fixes if fix not in self._rejected]):
            race = self._race(chosen)
            if race.slowed and race.comparison.difference is None:
                for fix in race.slowed:
                    self._rejected[fix] = f"it slows the step by {-race.gains_ms[fix]:.3g} ms"
            elif _fault(race):
                self._blame([], chosen)
            else:
                return Proof(chosen, self._rejected, race)
        return Proof(rejected=self._rejected)

    def _blame(self, good: list[Suspect], suspects: list[Suspect]) -> None:
        """Rejects the first of `suspects` that spoils `good`, given that all together do."""
        while len(suspects) > 1:
            half = suspects[: len(suspects) // 2]
            if _fault(self._race(good + half)):
                suspects = half
            else:
                good, suspects = good + half, suspects[len(half) :]
        self._rejected[suspects[0]] = _fault(self._race(good + suspects)) or ""

    def _race(self, fixes: list[Suspect]) -> Race:
        if tuple(fixes) not in self._races:
            progress.report(f"proving {len(fixes)} of the rewrites")
            self._races[tuple(fixes)] = self._run_race(fixes)
        return self._races[tuple(fixes)]

    def _run_race(self, fixes: list[Suspect]) -> Race:
        try:
            patch = Patch(fixes)
        except TorchtwinError as error:
            return Race(Comparison(f"the rewritten file is not valid: {error}", 0, False))
        fake = self._survey.needs_fake_device
        with (
            Trial(self._script, fake=fake) as original,
            Trial(self._script, patch.contents, fake=fake) as changed,
        ):
            original.warm_up()
            try:
                rounds = self._take_turns(original, changed, any(fix.match.adds_workers for fix in fixes))
                comparison = self._compare(original, changed)
            except ScriptError as error:
                self._check_repeatable(original)
                return Race(Comparison(f"the script fails with it: {str(error).splitlines()[-1]}", 0, False))
            if comparison.difference or not rounds:
                return Race(
                    comparison
                    if comparison.difference
                    else Comparison("the script is too short to time", 0, False)
                )
            race = _timed(comparison, rounds, by_total=any(fix.match.adds_workers for fix in fixes))
            if original.profile and changed.profile:
                _share_gain(race, fixes, patch, original.profile, changed.profile)
            return race

    def _take_turns(self, original: Trial, changed: Trial, has_workers: bool) -> list[tuple[float, float]]:
        """The mean step of each side, in each round."""
        changed.warm_up()
        rounds: list[tuple[float, float]] = []
        deadline, number = time.monotonic() + self._seconds, 0
        while not (original.last.ended or changed.last.ended):
            is_young = original.step < CHECKED_STEPS
            if not is_young and (
                self._compare(original, changed).difference
                or (number >= _FEWEST_ROUNDS + has_workers * 4 and time.monotonic() > deadline)
            ):
                break
            number += 1
            discard = 0 if is_young else _PREFETCHED if has_workers else int(self._survey.step_ms < 100)
            steps = 1 if is_young else max(steps_in_round(self._survey.step_ms), 2 * discard)
            action = "profile" if number == 4 else "trace" if number % 3 == 2 else "run"
            order = (original, changed) if number % 2 else (changed, original)
            times = {
                trial: trial.ask(action, steps + discard * (action == "run")).step_ms[discard:]
                for trial in order
            }
            if times[original] and times[changed] and not (is_young and has_workers):
                rounds.append((fmean(times[original]), fmean(times[changed])))
        return rounds

    def _compare(self, original: Trial, changed: Trial) -> Comparison:
        self._check_repeatable(original)
        comparison = compare(original.outcomes, changed.outcomes)
        if original.step != changed.step:
            return comparison._replace(difference=f"it runs {changed.step} steps, not {original.step}")
        printed = (self._survey.printed, original.printed(original.step), changed.printed(changed.step))
        return comparison._replace(difference=comparison.difference or changed_line(*printed))

    def _check_repeatable(self, original: Trial) -> None:
        if original.step and (difference := compare(self._survey.outcomes, original.outcomes).difference):
            raise _NotRepeatableError(difference)


def _fault(race: Race) -> str | None:
    if difference := race.comparison.difference:
        return f"it changes the results: {difference}" if race.comparison.steps else difference
    return f"it slows the step by {1 / race.speedup - 1:.0%}" if race.is_slower else None


def _timed(comparison: Comparison, rounds: list[tuple[float, float]], *, by_total: bool) -> Race:
    """The median of the rounds' ratios; but workers start anew in each epoch, which only a total shows."""
    ratios = sorted(old / new for old, new in rounds)
    originals, changed = zip(*rounds, strict=True)
    speedup = sum(originals) / sum(changed) if by_total else median(ratios)
    nearly_always = ratios[len(ratios) * 3 // 4] < 1
    return Race(comparison, median(originals), speedup, speedup < 1 - _SLOWER and (by_total or nearly_always))


def _share_gain(race: Race, fixes: list[Suspect], patch: Patch, before: Profile, after: Profile) -> None:
    """A rewrite that slows its own lines shows here, even where the others' gain hides it in the step."""
    before = host_costs.scaled(before, race.original_ms)
    after = host_costs.scaled(after, race.original_ms / race.speedup)
    for fix in fixes:
        old, new = _lines(fix, patch)
        old_ms, new_ms = host_costs.time_at(before, old), host_costs.time_at(after, new)
        sharing = [other for other in fixes if (other.file, other.line) == (fix.file, fix.line)]
        weights = {other: (other.host_ms or 0) + 1e-9 for other in sharing}
        race.gains_ms[fix] = (old_ms - new_ms) * weights[fix] / sum(weights.values())
        if new_ms - old_ms > max(_SLOWER * race.original_ms, old_ms / 2, 0.1):
            race.slowed.append(fix)


def _lines(fix: Suspect, patch: Patch) -> tuple[set[tuple[str, int]], set[tuple[str, int]]]:
    """The lines that hold a rewrite's time, before it and after."""
    nodes = [fix.match.node, *(fix.match.cost.nodes if fix.match.cost else ())]
    spans = [(file_of(node), lines_of(node)) for node in nodes]
    old = {(str(file.path), line) for file, lines in spans for line in lines}
    new = {(str(file.path), line) for file, lines in spans for line in patch.new_lines(file, lines)}
    for edit in fix.edits:
        first, last = (
            bisect_right(edit.file.line_starts, at) for at in (edit.start, max(edit.end - 1, edit.start))
        )
        inserts_lines = edit.start == edit.end and edit.text.endswith(("\n", "\r"))
        lines = range(first, first if inserts_lines else last + 1)
        old |= {(str(edit.file.path), line) for line in lines}
        new |= {(str(edit.file.path), line) for line in patch.new_lines(edit.file, lines)}
    return old, new
