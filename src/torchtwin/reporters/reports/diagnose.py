"""`diagnose` and `fix`: where a step goes, the lines to blame, and the rewrites that were proved."""

from msgspec.structs import replace

from torchtwin.reporters.document import (
    Block,
    Card,
    Cell,
    Code,
    Document,
    Facts,
    Headline,
    KeyFigure,
    PageOnly,
    Paragraph,
    Section,
    Table,
    bar,
    difference,
    difference_bar,
    figure,
)
from torchtwin.reporters.wording import counted, duration, place, share
from torchtwin.results import DiagnoseResult, FixResult
from torchtwin.results.diagnose import Applied, Breakdown, Finding, GpuView, LineChange, Rejected

_PRINTED_FINDINGS, _DRAWN_FINDINGS = 20, 100


def diagnose(result: DiagnoseResult) -> Document:
    step_ms, view = result.step_ms, result.gpu_view
    is_source_alone = bool(result.files_read) and step_ms is None
    yield Headline(_answer(result))
    yield KeyFigure("Step", duration(step_ms), "measured")
    if view:
        yield KeyFigure(f"Step on {view.target or 'the GPU'}", duration(view.step_ms), view.provenance)
        yield KeyFigure("Inside transfers and syncs", duration(view.transfers_ms), view.provenance)
        moves = (
            f"{counted(view.uploads, 'upload')}, {counted(view.downloads, 'download')} "
            f"and {counted(view.syncs, 'sync')}"
        )
        yield Paragraph(
            f"A step has {moves}." + f" They are priced on {view.target}." * (view.provenance == "estimated")
        )
    if result.breakdown and step_ms:
        yield _breakdown(result.breakdown, step_ms, view)
    yield _findings(
        "Findings", result.findings, step_ms, len(result.findings) if is_source_alone else _PRINTED_FINDINGS
    )
    if result.line_changes:
        yield _lines(result.line_changes)
    if is_source_alone and result.findings:
        yield Paragraph(
            "The source alone shows no costs. To rank these, run `torchtwin diagnose -- python SCRIPT`."
        )
    elif fixable := sum(each.fixable for each in result.findings):
        yield Paragraph(f"`torchtwin fix` can rewrite {fixable} of the findings.")
    if result.threshold_missed:
        yield Paragraph(f"That is over the limit of {result.fail_over_ms:g} ms.")


def _answer(result: DiagnoseResult) -> str:
    found = counted(len(result.findings), "slow pattern") if result.findings else "no slow pattern"
    if result.step_ms is None:
        return f"Found {found}" + (f" in {counted(result.files_read, 'file')}." if result.files_read else ".")
    won_ms, gpu_ms = (
        sum(each.cost_ms or 0 for each in result.findings if each.provenance == kind)
        for kind in ("measured", "estimated")
    )
    gains = [f"{duration(won_ms)} can be won back"] * bool(won_ms)
    gains += [
        f"waits and copies cost an estimated {duration(gpu_ms)} on a GPU, with the idle time after them"
    ] * bool(gpu_ms)
    return f"A step takes {duration(result.step_ms)}, with {found}{': ' * bool(gains)}{', and '.join(gains)}."


def _findings(title: str, findings: list[Finding], step_ms: float | None, printed: int) -> Section:
    found, drawn = _joined(findings), max(printed, _DRAWN_FINDINGS)
    cards = [_card(each, step_ms) for each in found[:drawn]]
    blocks: list[Block] = [*cards[:printed], PageOnly(cards[printed:])]
    if len(found) > printed:
        blocks.append(Paragraph(f"There are {len(found):,} in all, which --json lists."))
    caption = "Costliest first. A cost is what each step could win back." * any(
        each.cost_ms for each in found
    )
    caption += " The rewrites are unproved: `torchtwin fix` proves them." * any(each.diff for each in found)
    return Section(title, [], blocks * bool(found), caption.strip())


def _joined(findings: list[Finding]) -> list[Finding]:
    """One entry for a pattern that a line has several times."""
    joined: dict[object, Finding] = {}
    for each in findings:
        key = each.file, each.cell, each.line, each.rule, each.provenance, each.left_alone
        if first := joined.get(key):
            cost_ms = None if first.cost_ms is None else first.cost_ms + (each.cost_ms or 0)
            each = replace(first, cost_ms=cost_ms, evidence=f"{first.evidence}; {each.evidence}")
        joined[key] = each
    return sorted(joined.values(), key=lambda each: -(each.cost_ms or 0))


def _place(found: Finding | Applied | Rejected) -> str:
    return (
        f"{found.file}, cell {found.cell}, line {found.line}" if found.cell else place(found.file, found.line)
    )


def _card(found: Finding, step_ms: float | None) -> Card:
    cost = "" if found.cost_ms is None else duration(found.cost_ms)
    if cost and found.provenance == "estimated":
        cost += " on a GPU"
    elif found.cost_ms is not None and step_ms:
        cost += f", {share(found.cost_ms / step_ms)} of the step"
    blocks: list[Block] = [
        Facts(
            {"Code": found.code, "Evidence": found.evidence, "Fix": found.fix, "Left alone": found.left_alone}
        )
    ]
    if found.diff:  # The card's title names the file.
        blocks.append(PageOnly([Code(found.diff[found.diff.find("\n@@") + 1 :], is_diff=True)]))
    return Card(found.rule, _place(found), blocks, cost, found.provenance if cost else None)


def _breakdown(parts: Breakdown, step_ms: float, device: GpuView | None) -> Section:
    is_priced = (
        device is not None and device.provenance == "estimated" and parts.transfers_ms == device.transfers_ms
    )
    named = [
        ("Loading", "green", parts.loading_ms),
        ("Host Python", "purple", parts.host_python_ms),
        ("Transfers", "yellow", parts.transfers_ms),
        ("Compute", "blue", parts.compute_ms),
    ]
    table = Table(
        named,
        lambda each: {
            "Part": each[0],
            "": bar(each[2], each[1]),
            "Time": figure(each[2], duration),
            "Share": Cell("estimated")
            if is_priced and each[0] == "Transfers"
            else figure(each[2] / step_ms, share),
        },
    )
    return Section("Where the time goes", ["measured"], [table])


def _lines(changes: list[LineChange]) -> Section:
    largest, slower = (
        max(abs(each.time_ms - each.against_time_ms) for each in changes),
        sum(each.slower for each in changes),
    )
    table = Table(
        changes,
        lambda each: {
            "Line": each.file and place(each.file, each.line),
            "Code": each.code,
            "": difference_bar(each.time_ms - each.against_time_ms, largest),
            "Time": figure(each.time_ms, duration),
            "Against": figure(each.against_time_ms, duration),
            "Change": difference(each.time_ms - each.against_time_ms, duration, "bad" if each.slower else ""),
        },
        shown=15,
    )
    verdict = Paragraph(
        f"{counted(slower, 'line' if changes[0].file else 'operator')} of {len(changes):,} got slower."
    )
    return Section("What got slower", ["measured"], [verdict, table])


def fix(result: FixResult) -> Document:
    yield Headline(_outcome(result))
    yield KeyFigure("Before", duration(result.original_ms), "measured")
    yield KeyFigure("After", duration(result.fixed_ms), "measured")
    if result.applied:
        same = "identical" if result.identical else "the same within rounding"
        yield Facts(
            {
                "Results": f"{same} over {counted(result.steps_compared, 'step')}",
                "Predicted": f"{result.predicted_speedup:.2f}×",
            }
        )
    yield Section("Proved rewrites", [], list(map(_applied, result.applied)))
    rejected = [
        Card(each.rule, _place(each), [Facts({"Code": each.code, "Why": each.reason})])
        for each in result.rejected
    ]
    yield Section("Rejected rewrites", [], rejected)
    unproved = [Code(each.unproved_diff, is_diff=True) for each in result.rejected if each.unproved_diff]
    yield Section("Unproved diffs", [], list(unproved), "Check these yourself: --write never applies them.")
    yield _findings("Left to you", result.remaining, result.original_ms, _PRINTED_FINDINGS)
    if result.diff:
        written = (
            f"Wrote {', '.join(result.written)}."
            if result.written
            else "No file was changed. --write applies the diff."
        )
        yield Section("Diff", [], [Code(result.diff, is_diff=True), Paragraph(written)])


def _applied(each: Applied) -> Card:
    predicted = None if each.predicted_ms is None else duration(each.predicted_ms)
    facts = Facts(
        {"Code": each.code, "Evidence": each.evidence, "Fix": each.fix, "Predicted gain": predicted}
    )
    gain = "" if each.gain_ms is None else f"gains {duration(each.gain_ms)}"
    return Card(each.rule, _place(each), [facts], gain, each.provenance if gain else None)


def _outcome(result: FixResult) -> str:
    if result.speedup is not None:
        times = f"{duration(result.original_ms)} to {duration(result.fixed_ms)}"
        noise = result.noise_percent
        is_noise = noise is not None and abs(result.speedup - 1) * 100 <= noise
        speedup = f"{result.speedup:.2f}×" + (
            f", which is within the noise of {noise:.0f}%" if is_noise else ""
        )
        return f"With {counted(len(result.applied), 'rewrite')}, a step goes from {times}: {speedup}."
    if result.repeatable is False:
        return "The script is not repeatable, so no rewrite can be proved."
    return "No rewrite passed its proof." if result.rejected else "There is nothing to rewrite."
