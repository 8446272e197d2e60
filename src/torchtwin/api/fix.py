"""`fix`: rewrite a script's slow patterns, and prove each rewrite."""

import math

from torchtwin.agent.script import AllowWrites, Command, Script
from torchtwin.api.busy import says_if_busy
from torchtwin.api.history import with_history
from torchtwin.api.inputs import protects_inputs
from torchtwin.diagnosis.ab_test import AbResult
from torchtwin.diagnosis.candidates import Candidate
from torchtwin.diagnosis.patch import Patch, check_writable
from torchtwin.diagnosis.proof import prove
from torchtwin.diagnosis.survey import Survey, survey
from torchtwin.errors import TorchtwinError
from torchtwin.files import PathLike
from torchtwin.results import FixResult
from torchtwin.results.diagnose import Applied, Rejected


@says_if_busy
@protects_inputs
def fix(
    command: Command,
    *,
    write: bool = False,
    seconds: float = 4.0,
    target: PathLike | None = None,
    skip: int | None = None,
    step_on: str | None = None,
    allow_writes: AllowWrites = (),
) -> FixResult:
    """Rewrite what `diagnose` finds, and keep the rewrites that leave the results alone and cost no time.

    The original and the changed script run in turns for `seconds`. Only `write` changes the user's files.
    """
    if not 0 <= seconds < math.inf:
        raise TorchtwinError(f"seconds cannot be {seconds}. Give 0 or more.")
    script = Script.of(command, skip, step_on, allow_writes)
    found = survey(script, target)
    fixes = [candidate for candidate in found.candidates if candidate.edits]
    for file in {edit.file for each in fixes for edit in each.edits} if write else ():
        check_writable(file)
    proof = prove(found, fixes, seconds)
    patch = Patch(proof.applied)
    # A rewrite that gave way to another of the same code has nothing left to change.
    remaining = [each.finding() for each in found.candidates if not each.edits]
    result = FixResult(
        rejected=[_rejected(each, reason, each in proof.unproved) for each, reason in proof.rejected.items()],
        remaining=remaining,
        original_ms=found.step_ms,
        repeatable=proof.repeatable if fixes else None,
        diff=patch.diff(),
        warnings=found.warnings + proof.warnings,
    )
    if tested := proof.tested:
        result.applied = [_applied(each, tested, found) for each in proof.applied]
        won_ms = sum((each.cost_ms if found.on_gpu else each.host_ms) or 0 for each in proof.applied)
        result.predicted_speedup = found.step_ms / max(found.step_ms - won_ms, found.step_ms / 100)
        result.speedup, result.original_ms, result.fixed_ms = (
            tested.speedup,
            tested.original_ms,
            tested.original_ms / tested.speedup,
        )
        result.noise_percent = tested.noise_percent
        result.steps_compared, result.identical = tested.comparison.steps, tested.comparison.identical
    if write:
        result.written = patch.write()
    return with_history(result, script.history)


def _applied(candidate: Candidate, tested: AbResult, found: Survey) -> Applied:
    finding = candidate.finding()
    needs_gpu = not found.on_gpu and finding.provenance != "measured"
    return Applied(
        rule=finding.rule,
        file=finding.file or "",
        line=finding.line or 0,
        cell=finding.cell,
        code=finding.code or "",
        evidence=finding.evidence,
        fix=finding.fix,
        predicted_ms=finding.cost_ms,
        gain_ms=finding.cost_ms if needs_gpu else tested.gains_ms.get(candidate),
        provenance="estimated" if needs_gpu else "measured",
    )


def _rejected(candidate: Candidate, reason: str, is_unproved: bool) -> Rejected:
    finding = candidate.finding()
    return Rejected(
        rule=finding.rule,
        file=finding.file or "",
        line=finding.line or 0,
        cell=finding.cell,
        code=finding.code or "",
        reason=reason,
        unproved_diff=Patch([candidate]).diff() if is_unproved else None,
    )
