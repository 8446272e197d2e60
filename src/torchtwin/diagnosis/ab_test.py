"""The original and a changed script, run in turns: whether they compute the same, and which is faster."""

import math
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from statistics import fmean, median, stdev
from typing import NamedTuple

from torchtwin import progress
from torchtwin.diagnosis import host_costs
from torchtwin.diagnosis.candidates import Candidate
from torchtwin.diagnosis.comparison import Comparison, changed_line, compare
from torchtwin.diagnosis.patch import Patch
from torchtwin.diagnosis.protocol import CHECKED_STEPS, FEWEST_STEPS, Action, Profile
from torchtwin.diagnosis.source.files import file_of
from torchtwin.diagnosis.source.syntax import lines_of
from torchtwin.diagnosis.survey import Survey, steps_in_round
from torchtwin.diagnosis.trial import Trial, cause_of
from torchtwin.errors import ScriptError, TorchtwinError

_FEWEST_ROUNDS = 6
_SLOWER, _SLOWER_APART = 0.02, 0.1
"""Of the step. A smaller loss cannot be told from noise, or from drift if the two cannot take turns."""
_PREFETCHED = 8
"""Batches that a loader's workers may have made while their script was paused."""

Times = list[tuple[float | None, float | None]]
"""The mean step of each side, in each round."""


class NotRepeatableError(Exception):
    """How two runs of the original differ."""


@dataclass
class AbResult:
    comparison: Comparison
    original_ms: float = 0.0
    speedup: float = 1.0
    is_slower: bool = False
    noise_percent: float | None = None
    gains_ms: dict[Candidate, float] = field(default_factory=dict)
    """From the time of each rewrite's own lines."""
    slowed: list[Candidate] = field(default_factory=list)

    @property
    def fault(self) -> str | None:
        if difference := self.comparison.difference:
            return f"it changes the results: {difference}" if self.comparison.steps else difference
        return f"it slows the step by {1 / self.speedup - 1:.0%}" if self.is_slower else None


class _Round(NamedTuple):
    action: Action
    steps: int
    untimed: int
    """The first steps after a pause find cold caches, prefetched batches or an idle GPU."""

    def mean_ms(self, trial: Trial) -> float | None:
        times = trial.ask(self.action, self.steps).step_ms[self.untimed :]
        return fmean(times) if times else None


@dataclass
class AbTest:
    survey: Survey
    earlier: Trial
    """Another run of the original, which shows whether it is repeatable."""
    seconds: float

    def run(self, fixes: Sequence[Candidate]) -> AbResult:
        """Raises NotRepeatableError; and ScriptError, if it is the original that fails."""
        patch = Patch(fixes)
        try:
            contents = patch.contents()
        except TorchtwinError as error:
            return _forfeit(f"the rewritten file is not valid: {error}")
        fake, has_workers = self.earlier.fake, any(fix.match.adds_workers for fix in fixes)
        original, changed = self._trial(None, fake=fake), self._trial(contents, fake=fake)
        run = self._one_after_the_other if self.survey.runs_alone else self._in_turns
        try:
            on_device = any(fix.rule.device for fix in fixes) and self._compare_on_fake_device(contents)
            times = run(original, changed, self._rounds(original, has_workers))
            comparison = self._compare(original, changed)
            comparison = on_device if on_device and not comparison.difference else comparison
        except ScriptError as error:
            if original.failed:
                raise
            self._check_repeatable(original)
            return _forfeit(f"the script fails with it: {cause_of(error)}")
        rounds = [(old, new) for old, new in times if old and new]
        if comparison.difference or not rounds:
            return (
                AbResult(comparison) if comparison.difference else _forfeit("the script is too short to time")
            )
        noise = _SLOWER_APART if self.survey.runs_alone else _SLOWER
        tested = timed(comparison, rounds, noise, by_total=has_workers)
        if original.profile and changed.profile:
            share_gain(tested, fixes, patch, original.profile, changed.profile)
        return tested

    def _trial(self, contents: dict[Path, bytes] | None, *, fake: bool) -> Trial:
        earlier = self.earlier
        return Trial(
            self.survey.script, contents, fake=fake, determinism=earlier.determinism, batches=earlier.batches
        )

    def _in_turns(self, original: Trial, changed: Trial, rounds: Iterator[_Round]) -> Times:
        times: Times = []
        with original, changed:
            original.warm_up()
            changed.warm_up()
            for number, each in enumerate(rounds):
                order = (changed, original) if number % 2 else (original, changed)
                taken = {trial: each.mean_ms(trial) for trial in order}
                times.append((taken[original], taken[changed]))
                if original.step >= CHECKED_STEPS and self._compare(original, changed).difference:
                    break
        return times

    def _one_after_the_other(self, original: Trial, changed: Trial, rounds: Iterator[_Round]) -> Times:
        with original:
            original.warm_up()
            taken = [(each, each.mean_ms(original)) for each in rounds]
        self._check_repeatable(original)
        with changed:
            return [(old, each.mean_ms(changed)) for each, old in taken]

    def _rounds(self, original: Trial, has_workers: bool) -> Iterator[_Round]:
        step_ms, on_gpu = self.survey.step_ms, self.survey.on_gpu
        deadline, fewest = time.monotonic() + self.seconds, _FEWEST_ROUNDS + has_workers * 4
        for number in count(1):
            is_young = original.step < CHECKED_STEPS
            if original.last.ended or (not is_young and number > fewest and time.monotonic() > deadline):
                return
            spent = round(self.seconds + time.monotonic() - deadline)
            progress.report("timing both versions, seconds", spent, round(self.seconds))
            # Step by step at first, in case the script is short.
            steps = 1 if is_young and not on_gpu else steps_in_round(step_ms, on_gpu=on_gpu)
            if number == 4 and not on_gpu:
                yield _Round("profile", 1, 0)
            elif number % 3 == 2:
                yield _Round("trace", steps, 0)
            elif has_workers:
                yield _Round("run", 1 if is_young else max(steps, 2 * _PREFETCHED) + _PREFETCHED, _PREFETCHED)
            else:
                untimed = int(on_gpu or (steps > 1 and step_ms < 100))
                yield _Round("run", steps + untimed, untimed)

    def _compare(self, original: Trial, changed: Trial) -> Comparison:
        self._check_repeatable(original)
        comparison = compare(original.outcomes, changed.outcomes)
        if original.step != changed.step:
            return comparison._replace(difference=f"it runs {changed.step} steps, not {original.step}")
        printed = changed_line(self.earlier.printed, original.printed, changed.printed)
        return comparison._replace(difference=comparison.difference or printed)

    def _compare_on_fake_device(self, contents: dict[Path, bytes]) -> Comparison | None:
        """On a CPU nothing moves, so only this shows a rewrite that leaves a tensor on the wrong side."""
        watched = self.survey.on_fake_device
        if watched is None:
            return None
        if self.earlier.batches:
            with self._trial(None, fake=True) as watched:
                watched.ask("run", FEWEST_STEPS)
        with self._trial(contents, fake=True) as changed:
            try:
                changed.warm_up()
                changed.ask("run", watched.step - changed.step)
            except ScriptError as error:
                raise ScriptError(f"on a GPU, {cause_of(error)}") from error
        comparison = compare(watched.outcomes, changed.outcomes)
        return comparison if comparison.difference else None

    def _check_repeatable(self, original: Trial) -> None:
        if original.step and (difference := compare(self.earlier.outcomes, original.outcomes).difference):
            raise NotRepeatableError(difference)


def timed(
    comparison: Comparison, rounds: list[tuple[float, float]], noise: float, *, by_total: bool
) -> AbResult:
    """The median of the rounds' ratios; but workers start anew in each epoch, which only a total shows."""
    ratios = sorted(old / new for old, new in rounds)
    originals, changed = zip(*rounds, strict=True)
    speedup = sum(originals) / sum(changed) if by_total else median(ratios)
    nearly_always = ratios[len(ratios) * 3 // 4] < 1
    is_slower = speedup < 1 - noise and (by_total or nearly_always)
    # Twice the standard error of their mean.
    spread = 200 * stdev(map(math.log, ratios)) / math.sqrt(len(ratios)) if len(ratios) > 1 else None
    return AbResult(comparison, median(originals), speedup, is_slower, spread)


def share_gain(
    tested: AbResult, fixes: Sequence[Candidate], patch: Patch, before: Profile, after: Profile
) -> None:
    """A rewrite that slows its own lines shows here, even where the others' gain hides it in the step.

    On a GPU, a wait that one line loses turns up on another, so only the lines' work on the host is shared out.
    """
    before = host_costs.scaled(before, tested.original_ms)
    after = host_costs.scaled(after, tested.original_ms / tested.speedup)
    for fix in (fix for fix in fixes if fix.match.cost or fix.host_ms or not before.on_gpu):
        old, new = _lines(fix, patch)
        old_ms, new_ms = host_costs.time_at(before, old), host_costs.time_at(after, new)
        sharing = [other for other in fixes if (other.file, other.line) == (fix.file, fix.line)]
        weights = {other: (other.host_ms or 0) + 1e-9 for other in sharing}
        tested.gains_ms[fix] = (old_ms - new_ms) * weights[fix] / sum(weights.values())
        if fix.match.cost is None and fix.host_ms:  # Its time lay on other lines.
            won_ms = tested.original_ms * (1 - 1 / tested.speedup)
            tested.gains_ms[fix] = won_ms * fix.host_ms / sum(other.host_ms or 0 for other in fixes)
        elif not before.on_gpu and new_ms - old_ms > max(_SLOWER * tested.original_ms, old_ms / 2, 0.1):
            tested.slowed.append(fix)
    # What the host saves while the GPU is at work does not shorten the step.
    won_ms, claimed_ms = max(tested.original_ms * (1 - 1 / tested.speedup), 0), sum(tested.gains_ms.values())
    if before.on_gpu and claimed_ms > won_ms:
        tested.gains_ms = {fix: ms * won_ms / claimed_ms for fix, ms in tested.gains_ms.items()}


def _forfeit(reason: str) -> AbResult:
    return AbResult(Comparison(reason, 0, False))


def _lines(fix: Candidate, patch: Patch) -> tuple[set[tuple[str, int]], set[tuple[str, int]]]:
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
