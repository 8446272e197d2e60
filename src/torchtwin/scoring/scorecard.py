"""Putting a scorecard together: the cells, their code, the comparisons, and what to warn of."""

from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version

from torchtwin.errors import Notice, TorchtwinError
from torchtwin.results import CompareResult
from torchtwin.results.compare import Comparison, Score
from torchtwin.scoring import formulas
from torchtwin.scoring.cells import RunPlan
from torchtwin.scoring.code import Code, read_code, source_files
from torchtwin.scoring.ranking import compare_scores
from torchtwin.scoring.runner import Runner
from torchtwin.scoring.scores import Scorer
from torchtwin.scoring.suite import Suite

_MOST_CELLS_NAMED = 4


def scorecard(run_plan: RunPlan, runner: Runner) -> CompareResult:
    suite, scorer = run_plan.suite, Scorer(run_plan, runner.outcomes, runner.failures)
    scores, warnings = scorer.scores(), list[Notice]()
    codes = _codes(suite, warnings)
    for score in scores:
        _add_code(score, codes.get(score.name), codes.get(suite.baseline.name))
    comparisons = list(_comparisons(scores, suite.baseline.name, run_plan.baseline_ranks, suite.weights))
    if unknown := [name for name in suite.weights if any(name not in c.measures for c in comparisons)]:
        warnings.append(
            Notice(
                "weight-left-out",
                f"rankings leave out the weight of {', '.join(unknown)} where that is unknown.",
            )
        )
    notes = [note.about(_named(cells, scores)) for note, cells in scorer.notes.items()]
    return CompareResult(
        suite=str(suite.path),
        baseline=suite.baseline.name,
        tolerance=suite.tolerance,
        cluster=runner.cluster.source if runner.cluster else None,
        strategies=scores,
        comparisons=comparisons,
        code_divergence=formulas.code_divergence([code.lines for code in codes.values()]),
        complexipy_version=version("complexipy"),
        warnings=list(dict.fromkeys([*_faults(scores), *runner.warnings, *warnings, *notes])),
    )


def _codes(suite: Suite, warnings: list[Notice]) -> dict[str, Code]:
    codes = {}
    for strategy in suite.strategies:
        try:
            if not (files := strategy.sources or source_files(strategy.command, suite.path.parent)):
                raise TorchtwinError("its command names no Python file. List its files as sources = [...].")
            codes[strategy.name] = read_code(files)
        except TorchtwinError as error:
            warnings.append(
                Notice("code-unread", f"{strategy.name}: the measures of its code are unknown: {error}")
            )
    return codes


def _add_code(score: Score, code: Code | None, baseline: Code | None) -> None:
    if code is None:
        return
    score.cognitive_complexity = code.complexity
    if baseline is not None:
        score.lines_added = (code.lines - baseline.lines).total()
        score.lines_removed = (baseline.lines - code.lines).total()
        score.code_divergence = formulas.code_divergence([code.lines, baseline.lines])
        if code.models or baseline.models or code.lines == baseline.lines:
            score.model_code_changed = code.models != baseline.models


def _comparisons(
    scores: Sequence[Score], baseline: str, baseline_ranks: int, weights: Mapping[str, float]
) -> Iterator[Comparison]:
    sound = [s for s in scores if s.step_ms and s.equivalent is not False and s.fits is not False]
    groups: dict[tuple[str, str, int], list[Score]] = {}
    for score in sound:
        groups.setdefault((score.provenance, score.scaling, score.ranks), []).append(score)
    for (provenance, scaling, ranks), members in groups.items():
        # Not to parallelise is a choice too.
        if all(member.name != baseline for member in members):
            others = groups.get((provenance, scaling, baseline_ranks), [])
            members = [*(score for score in others if score.name == baseline), *members]
        if len(members) > 1:
            yield compare_scores(members, ranks, weights)


def _faults(scores: Sequence[Score]) -> Iterator[Notice]:
    for score in scores:
        if score.error:
            yield Notice("run-failed", f"{_cell(score)} failed: {score.error}")
        elif score.gate and score.equivalent is False:
            yield Notice(
                "gate-failed", f"{score.name} fails the gate, and is not compared: {score.gate.reason}."
            )
        elif score.gate and score.equivalent is None:
            yield Notice("gate-unchecked", f"{score.name} is unchecked: {score.gate.reason.rstrip('.')}.")
        if score.fits is False:
            yield Notice(
                "does-not-fit", f"{_cell(score)} does not fit on {score.device}, and is not compared."
            )


def _cell(score: Score) -> str:
    return f"{score.name} at {score.ranks} ({score.provenance})"


def _named(cells: Sequence[Score], scores: Sequence[Score]) -> str:
    kinds = list(dict.fromkeys(cell.provenance for cell in cells))
    if len(cells) > 1 and len(cells) == sum(s.provenance in kinds and not s.error for s in scores):
        return f"{' and '.join(kinds)} cells"
    names = list(dict.fromkeys(map(_cell, cells)))
    rest = f" and {len(names) - _MOST_CELLS_NAMED} more" if len(names) > _MOST_CELLS_NAMED else ""
    return ", ".join(names[:_MOST_CELLS_NAMED]) + rest
