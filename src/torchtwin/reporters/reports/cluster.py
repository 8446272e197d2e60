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
from torchtwin.reporters.reports.estimates import bands_text, loading, self_check, step_time, step_with_band
from torchtwin.reporters.reports.figures import power, step_sections
from torchtwin.reporters.reports.memory import capacity, memory_facts, memory_figure, shortfall, verdict
from torchtwin.reporters.reports.ranks import absent_ranks, ranks_section
from torchtwin.reporters.wording import (
    cost,
    counted,
    duration,
    flops,
    joined,
    joules,
    share,
    size,
    watts,
)
from torchtwin.results import ClusterEstimateResult
from torchtwin.results.estimate_cluster import RankEstimate

STEP_PARTS = [
    ("compute", "blue"),
    ("exposed communication", "orange"),
    ("waiting for other ranks", "pink"),
    ("idle", "grey"),
]


def estimate_cluster(result: ClusterEstimateResult) -> Document:
    where = f"{result.devices:,} × {result.target} in {counted(result.nodes, 'node')}"
    memory = list(capacity(result.peak_memory_bytes, result.memory))
    if result.fits is False and result.memory:
        yield Headline(shortfall(where, result.memory, result.bands, result.batch))
    else:
        fits = verdict(result.fits, result.memory, result.bands)
        yield Headline(f"Estimated on {where}: {step_with_band(result)}{fits}.")
    yield KeyFigure("Step", step_time(result), "estimated")
    yield KeyFigure("Of the peak rate", share(result.flop_utilization), "estimated")
    yield memory_figure(result.fits, result.memory)
    yield _facts(result)
    sections = [_ranks(result), *memory]
    yield from reversed(sections) if result.fits is False else sections
    yield PageOnly(step_sections(result))
    yield from power(result.cluster_power_over_time_w, result.step_ms or 0, "all GPUs together")
    transfers = Table(
        result.by_collective,
        lambda each: {
            "Operation": each.op,
            "": bar(each.time_ms, "orange"),
            "Ranks": figure(each.ranks),
            "Nodes": figure(each.nodes),
            "Count": figure(each.count),
            "Messages": figure(each.bytes, size),
            "Time alone": figure(each.time_ms, duration),
        },
    )
    yield Section(
        "Transfers of a rank",
        ["estimated"],
        [transfers],
        "A mean over the ranks. Times are on idle links, and count whether or not compute hides them.",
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
            "Step": f"{step_time(result)}, if it had the memory" * (result.fits is False),
            "Mean of the ranks": joined(
                *(
                    f"{share(ms / (sum(_split(result)) or 1))} {name}"
                    for ms, (name, _) in zip(_split(result), STEP_PARTS, strict=True)
                )
            ),
            "Loading": loading(result.loading, result.step_ms),
            "Throughput": f"{result.steps_per_s * 3600:,.0f} steps an hour{samples}"
            if result.steps_per_s
            else None,
            "Arithmetic": f"{flops(result.flops)} a step on all GPUs, {share(result.flop_utilization)} of the peak rate"
            * bool(result.flop_utilization),
            "Energy": f"{joules(result.energy_j)} a step on all GPUs, at {watts(result.power_w)} each"
            * (result.energy_j is not None),
            "Power": f"{min(drawn) / 1000:,.2f} to {max(drawn) / 1000:,.2f} kW over the step, for all GPUs"
            if drawn and max(drawn) - min(drawn) >= 10
            else None,
            **memory_facts(result),
            "80% bands": bands_text(result.bands),
            "Kernels": result.scaled_from and f"{how} on {result.scaled_from}",
            "Self-check": self_check(result),
        }
    )


def _ranks(result: ClusterEstimateResult) -> Section:
    def cells(each: RankEstimate) -> Row:
        times = zip(("Compute", "Exposed", "Waiting", "Idle"), _split(each), strict=True)
        return {
            "": stacked_bar(_split(each), STEP_PARTS, duration),
            **{name: figure(ms, duration) for name, ms in times},
            "Host, meanwhile": figure(each.host_ms, duration),
            "Power": figure(each.power_w, watts),
        }

    def own_work_ms(each: RankEstimate) -> float:
        return max(each.compute_ms, each.host_ms)

    absent = absent_ranks(sum(len(each.ranks) for each in result.by_rank), result.devices)
    caption = "Compute, exposed, waiting and idle time add up to the step. " + (
        absent and f"{absent} The others are taken to be like them."
    )
    pace = "of work on its GPU or its host", own_work_ms
    return ranks_section(result.by_rank, cells, pace, "estimated", caption.strip(), STEP_PARTS)
