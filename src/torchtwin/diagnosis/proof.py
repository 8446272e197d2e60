"""Proving rewrites: the changed script must compute the same as the original, and not be slower.

All of them are tried at once. Only if that fails are they tried in halves, so a launch is spent on a
single rewrite only when it is to blame.

A rewrite is rejected on any of these checks:

- Losses; for inference, outputs: they differ by more than 2 parts in a million for each step so far. Runs that are
  identical for 10 steps are compared to the end of the timing.
- Parameters, for 10 steps: they differ by more than 2% of how far training has moved them.
- Printed lines: one changes that is repeatable and not about time.
- The fake device, where there is no GPU: the script fails on it, or computes something else. The gain of such a
  rewrite is marked `estimated`.
- Time: the step is over 2% slower; or, on a CPU, the rewrite's own lines take half as long again and 2% of the step
  more.
- Gain: it gains nothing. One that would gain under 0.5% of the step, here and on a GPU, is not tried, unless it
  saves memory.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import get_args

from torchtwin import progress
from torchtwin.diagnosis.ab_test import AbResult, AbTest, NotRepeatableError
from torchtwin.diagnosis.candidates import Candidate
from torchtwin.diagnosis.patch import Patch, compatible
from torchtwin.diagnosis.protocol import CHECKED_STEPS, Determinism
from torchtwin.diagnosis.survey import Survey
from torchtwin.diagnosis.trial import Trial
from torchtwin.errors import Notice, ScriptError, TorchtwinError


@dataclass
class Proof:
    applied: list[Candidate] = field(default_factory=list)
    rejected: dict[Candidate, str] = field(default_factory=dict)
    unproved: list[Candidate] = field(default_factory=list)
    """Those of the rejected against which nothing is known."""
    tested: AbResult | None = None
    repeatable: bool = True
    warnings: list[Notice] = field(default_factory=list)


def prove(survey: Survey, fixes: Sequence[Candidate], seconds: float) -> Proof:
    try:
        return _Prover(AbTest(survey, survey.timed, seconds)).prove(fixes)
    except NotRepeatableError as error:
        difference = str(error)
    if (test := _test_on_recorded_batches(survey, seconds)) is not None:
        with suppress(NotRepeatableError):
            return _proved_on_recorded_batches(test, fixes)
    # Many of a GPU's kernels add in whatever order their threads finish.
    if survey.on_gpu and (test := _deterministic_test(survey, seconds)):
        with suppress(NotRepeatableError):
            proof = _Prover(test).prove(fixes)
            proof.warnings.append(
                Notice(
                    "deterministic-algorithms",
                    "The GPU rounds differently in each run of this script, so both versions were compared and "
                    "timed with PyTorch's deterministic algorithms.",
                )
            )
            return proof
    warning = (
        f"The script is not repeatable. Run a second time with the same seeds, {difference}. "
        "Something in it is left to chance: a generator with no seed, the clock, or threads that race."
    )
    reason = "it cannot be proved, since the script is not repeatable"
    return Proof(
        [], dict.fromkeys(fixes, reason), list(fixes), None, False, [Notice("not-repeatable", warning)]
    )


def _test_on_recorded_batches(survey: Survey, seconds: float) -> AbTest | None:
    progress.report("recording the script's batches")
    with suppress(ScriptError), Trial(survey.script, fake=survey.timed.fake, batches={}) as earlier:
        earlier.ask("run", CHECKED_STEPS)
        return AbTest(survey, earlier, seconds) if earlier.batches else None
    return None


def _proved_on_recorded_batches(test: AbTest, fixes: Sequence[Candidate]) -> Proof:
    """They would hide what a rewrite does to the making of a batch."""
    hidden = [fix for fix in fixes if fix.prepares or fix.rule.name == "slow-loader"]
    proof = _Prover(test).prove([fix for fix in fixes if fix not in hidden])
    proof.rejected |= dict.fromkeys(
        hidden, "it cannot be proved, since it makes batches that differ in every run"
    )
    proof.unproved = hidden
    text = "The script's batches come in another order in each run, so both versions were given the same recorded ones."
    proof.warnings.append(Notice("recorded-batches", text))
    return proof


def _deterministic_test(survey: Survey, seconds: float) -> AbTest | None:
    progress.report("trying deterministic algorithms")
    for determinism in get_args(Determinism):
        with suppress(ScriptError), Trial(survey.script, determinism=determinism) as earlier:
            earlier.ask("run", max(survey.timed.step, CHECKED_STEPS))
            return AbTest(survey, earlier, seconds)
    return None


def _gains_nothing(fix: Candidate, tested: AbResult) -> bool:
    """Of a rewrite that was meant to save time here. Workers show only in the whole step."""
    if fix.provenance != "measured" or fix.rule.saves_memory or fix.gpu_ms or fix not in tested.gains_ms:
        return False
    return tested.speedup <= 1 if fix.match.adds_workers else tested.gains_ms[fix] <= 0


class _Prover:
    def __init__(self, test: AbTest) -> None:
        self._test = test
        self._rejected: dict[Candidate, str] = {}
        self._results: dict[tuple[Candidate, ...], AbResult] = {}

    def prove(self, fixes: Sequence[Candidate]) -> Proof:
        for fix in fixes:
            try:
                Patch([fix]).contents()
            except TorchtwinError as error:
                self._rejected[fix] = f"the rewritten file is not valid: {error}"
        while chosen := compatible([fix for fix in fixes if fix not in self._rejected]):
            tested = self._tested(chosen)
            if tested.slowed and tested.comparison.difference is None:
                for fix in tested.slowed:
                    self._rejected[fix] = f"it slows the step by {-tested.gains_ms[fix]:.3g} ms"
            elif tested.fault:
                self._blame(chosen)
            elif idle := [fix for fix in chosen if _gains_nothing(fix, tested)]:
                self._rejected |= dict.fromkeys(idle, "it gains nothing")
            else:
                return Proof(chosen, self._rejected, tested=tested)
        return Proof(rejected=self._rejected)

    def _blame(self, candidates: list[Candidate]) -> None:
        """Rejects the first of them that spoils those before it, given that all together fail."""
        good: list[Candidate] = []
        while len(candidates) > 1:
            half = candidates[: len(candidates) // 2]
            if self._tested(good + half).fault:
                candidates = half
            else:
                good, candidates = good + half, candidates[len(half) :]
        self._rejected[candidates[0]] = self._tested(good + candidates).fault or ""

    def _tested(self, fixes: list[Candidate]) -> AbResult:
        if tuple(fixes) not in self._results:
            progress.report(f"proving {len(fixes)} of the rewrites")
            self._results[tuple(fixes)] = self._test.run(fixes)
        return self._results[tuple(fixes)]
