"""`fleet`: where a fleet's time goes and the jobs that stand for it; and a machine's score on that suite."""

import shlex

from torchtwin.reporters.document import (
    Document,
    Headline,
    KeyFigure,
    Paragraph,
    Row,
    Section,
    Table,
    Tabs,
    bar,
    figure,
    paired_bars,
    prose,
)
from torchtwin.reporters.reports.replay import SIDES
from torchtwin.reporters.wording import counted, duration, joined, share
from torchtwin.results import FleetResult, SuiteResult
from torchtwin.results.fleet import FleetShare, JobScore, PickedJob


def fleet(result: FleetResult) -> Document:
    match = share(1 - result.mix_error_share)
    yield Headline(
        f"{counted(len(result.picked), 'job')} of {result.jobs:,} match {match} "
        f"of the fleet's operator-time mix ({result.provenance}, weighted by {result.weighted_by})."
    )
    yield KeyFigure("Jobs picked", f"{len(result.picked):,} of {result.jobs:,}", result.provenance)
    yield KeyFigure("Match", match, result.provenance)
    yield Section(
        "Picked jobs", [result.provenance], [Table(result.picked, _job_row, shown=len(result.picked))]
    )
    kinds = {"By operator": result.operators, "By operator and shape": result.shapes}
    tabs = Tabs({name: [Table(shares, _share_row, shown=10)] for name, shares in kinds.items() if shares})
    yield Section(
        "Where the fleet's time goes", [result.provenance], [tabs], f"Weighted by {result.weighted_by}."
    )
    reasons = [file.reason for file in result.unreadable] + [
        f"{name} has no operator times." for name in result.untimed
    ]
    yield Section("Left out", [], [Table(reasons, lambda reason: {"Why": prose(reason)}, shown=10)])
    if result.output is not None:
        yield Paragraph(
            f"Wrote the suite. Score a machine with `torchtwin replay {shlex.quote(result.output)}`."
        )


def _job_row(job: PickedJob) -> Row:
    others = [each for each in job.group if each != job.name]
    return {
        "Job": job.name + " (cannot be replayed)" * (not job.replayable),
        "": bar(job.weight),
        "Weight": figure(job.weight, share),
        "Step": figure(job.step_ms, duration),
        "Jobs": figure(len(job.group)),
        "Also stands for": joined(*others[:3], "…" * (len(others) > 3)) or None,
    }


def _share_row(each: FleetShare) -> Row:
    return {
        "Operator": each.op,
        "Shapes": each.shapes,
        "": bar(each.share),
        "Share": figure(each.share, share),
        "Jobs": figure(each.jobs),
    }


def suite(result: SuiteResult) -> Document:
    def row(job: JobScore) -> Row:
        pair = (job.recorded_step_ms or 0, job.step_ms or 0)
        return {
            "Job": job.name,
            "": paired_bars([ms / (max(pair) or 1) for ms in pair], SIDES),
            "Weight": figure(job.weight, share),
            "Original": figure(job.recorded_step_ms, duration),
            "Replay": figure(job.step_ms, duration),
            "Coverage": figure(job.time_coverage, share),
            "Not replayed": prose(job.error),
        }

    mean = (
        f"a mean step of {duration(result.step_ms)} over {share(result.covered_share)} of the suite's weight"
    )
    score = "has" if result.score is None else f"scores {result.score:.3g}× the recordings' speed, with"
    yield Headline(f"This machine {score} {mean}.")
    yield KeyFigure("Score", figure(result.score, "{:.3g}×".format).text, "replayed")
    yield KeyFigure("Mean step", duration(result.step_ms), "replayed")
    if any(job.error for job in result.by_job):
        yield KeyFigure("Weight that ran", share(result.covered_share), "replayed", "bad")
    table = Table(result.by_job, row, shown=len(result.by_job), legend=SIDES)
    yield Section("Original against replay", ["measured", "replayed"], [table], "Each job has its own scale.")
