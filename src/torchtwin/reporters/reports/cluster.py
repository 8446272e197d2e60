"""`estimate --cluster`: all the ranks of a job."""

from torchtwin.reporters.document import (
    Document,
    Facts,
    Headline,
    KeyFigure,
    PageOnly,
    Paragraph,
    Row,
    Section,
    Table,
    bar,
    figure,
    stacked_bar,
)
from torchtwin.reporters.reports.bill import bill_facts
from torchtwin.reporters.reports.estimate import (
    band,
    loading,
    self_check,
    step_time,
    verdict,
)
from torchtwin.reporters.reports.figures import power, step_sections
from torchtwin.reporters.reports.memory import capacity, memory_facts
from torchtwin.reporters.wording import (
    cost,
    counted,
    duration,
    flops,
    joined,
    joules,
    ranks_text,
    share,
    size,
    watts,
)
from torchtwin.results import ClusterEstimateResult
from torchtwin.results.estimate_cluster import RankEstimate
from torchtwin.results.step_view import spread

STEP_PARTS = [
    ("compute", "blue"),
    ("exposed communication", "orange"),
    ("waiting for other ranks", "pink"),
    ("idle", "grey"),
]


def estimate_cluster(result: ClusterEstimateResult) -> Document:
    where = f"{result.devices:,} × {result.target} in {counted(result.nodes, 'node')}"
    yield Headline(f"Estimated on {where}: {step_time(result)} a step{verdict(result.fits, result.memory)}.")
    yield KeyFigure("Step", step_time(result), "estimated")
    yield KeyFigure("Of the peak rate", share(result.flop_utilization), "estimated")
    yield KeyFigure("Energy", joules(result.energy_j), "estimated")
    yield _facts(result)
    yield Section(
        "Time by rank", ["estimated"], [Table(_notable_first(result.by_rank), _rank_row, legend=STEP_PARTS)]
    )
    yield PageOnly(step_sections(result))
    yield from power(result.cluster_power_over_time_w, result.step_ms or 0, "all devices together")
    yield from capacity(result.peak_memory_bytes, result.memory)
    transfers = Table(
        result.by_collective,
        lambda each: {
            "Operation": each.op,
            "": bar(each.time_ms, "orange"),
            "Ranks": figure(each.ranks),
            "Nodes": figure(each.nodes),
            "Count": figure(each.count),
            "Size": figure(each.bytes, size),
            "Time alone": figure(each.time_ms, duration),
        },
    )
    yield Section(
        "Transfers of a rank", ["estimated"], [transfers], "A mean, on idle links and with no waiting."
    )
    if result.timeline:
        yield Paragraph(f"Wrote {result.timeline}. Open it at https://ui.perfetto.dev.")


def _split(each: RankEstimate | ClusterEstimateResult) -> tuple[float, ...]:
    return each.compute_ms, each.exposed_communication_ms, each.waiting_ms, each.idle_ms


def _facts(result: ClusterEstimateResult) -> Facts:
    drawn = result.cluster_power_over_time_w
    samples = f", {result.samples_per_s:,.1f} samples a second" if result.samples_per_s else ""
    how = "as timed" if result.scaled_from == result.target else "scaled from their times"
    return Facts(
        {
            **bill_facts(result.tokens, result),
            "1,000 steps cost": None
            if result.cost_per_1000_steps is None
            else cost(result.cost_per_1000_steps),
            "Time": joined(
                *(
                    f"{share(ms / (sum(_split(result)) or 1))} {name}"
                    for ms, (name, _) in zip(_split(result), STEP_PARTS, strict=True)
                )
            ),
            "Loading": loading(result.loading, result.step_ms),
            "Throughput": f"{result.steps_per_s * 3600:,.0f} steps an hour{samples}"
            if result.steps_per_s
            else None,
            "Arithmetic": f"{flops(result.flops)} a step, {share(result.flop_utilization)} of the peak rate"
            * bool(result.flop_utilization),
            "Energy": f"{joules(result.energy_j)} a step, at {watts(result.power_w)} a device"
            * (result.energy_j is not None),
            "Power": f"{min(drawn) / 1000:,.2f} to {max(drawn) / 1000:,.2f} kW over the step"
            if drawn and max(drawn) - min(drawn) >= 10
            else None,
            **memory_facts(result),
            "80% band": band(result.bands),
            "Kernels": result.scaled_from and f"{how} on {result.scaled_from}",
            "Self-check": self_check(result),
        }
    )


def _notable_first(rows: list[RankEstimate]) -> list[RankEstimate]:
    """Of many, a terminal shows only the first: an even spread, the busiest and the fullest."""
    if len(rows) <= 12:
        return rows
    extremes = (
        max(rows, key=lambda row: row.compute_ms),
        max(rows, key=lambda row: row.peak_memory_bytes or 0),
    )
    notable = {id(each) for each in (*(rows[at] for at in spread(len(rows), 10)), *extremes)}
    return sorted(rows, key=lambda row: id(row) not in notable)


def _rank_row(each: RankEstimate) -> Row:
    times = zip(("Compute", "Exposed", "Waiting", "Idle"), _split(each), strict=True)
    return {
        "Ranks": ranks_text(each.ranks),
        "": stacked_bar(_split(each), STEP_PARTS, duration),
        **{name: figure(ms, duration) for name, ms in times},
        "Memory": figure(each.peak_memory_bytes, size),
        "Power": figure(each.power_w, watts),
    }
