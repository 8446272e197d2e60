"""`estimate`: on one GPU, or on several to choose from."""

from operator import attrgetter, itemgetter

from msgspec.structs import asdict

from torchtwin.reporters.charts import Axis, Chart, Point, Series
from torchtwin.reporters.document import (
    Block,
    Cell,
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
    known,
)
from torchtwin.reporters.reports.colours import colour_of, legend_of
from torchtwin.reporters.reports.figures import power, step_sections
from torchtwin.reporters.reports.memory import capacity, memory_facts
from torchtwin.reporters.wording import (
    cost,
    counted,
    duration,
    flops,
    joined,
    joules,
    ranged,
    share,
    signed_percent,
    size,
    trust,
    watts,
)
from torchtwin.results import ClusterEstimateResult, EstimateResult
from torchtwin.results.estimate import (
    Bands,
    ClockPoint,
    LoadingCost,
    Memory,
    OperatorCost,
    Sweep,
    TargetRow,
)

_FITS = {
    True: ", and it fits",
    False: ", but it does not fit in memory",
    None: ", but its memory grows and may not fit",
}
_TIE = 1.01
_NOTABLE_LOADING = 0.01
_PRECISIONS = {"float32": "float32 with TF32 off", "tf32": "TF32"}

_RACES = {"Fastest": "step_ms", "Least energy": "energy_j", "Cheapest": "cost_per_1000_steps"}


def estimate(result: EstimateResult) -> Document:
    where = f" on {result.target}" * (len(result.targets) > 1)
    if where:
        yield from _comparison(
            sorted(result.targets, key=lambda row: (row.fits is False, row.step_ms or row.min_step_ms))
        )
    else:
        drawing = "" if result.power_w is None else f" at {watts(result.power_w)}"
        fits = verdict(result.fits, result.memory)
        yield Headline(f"Estimated on {result.target}: {step_time(result)} a step{drawing}{fits}.")
        yield KeyFigure("Step", step_time(result), "estimated")
        yield KeyFigure("Power", watts(result.power_w), "estimated")
        yield KeyFigure("Peak memory", size(result.peak_memory_bytes), "estimated")
        yield _facts(result)
    yield PageOnly([_operators(result, where)]) if where else _operators(result, where)
    needed = capacity(result.peak_memory_bytes, result.memory, where)
    yield from [PageOnly(needed)] if where else needed
    if result.sweep and result.sweep.points[0].step_ms:
        yield _frontier(result.sweep, result.target, where)
    yield PageOnly(step_sections(result, where))
    yield from power(result.power_over_time_w, result.step_ms or 0, f"one device{where}")


def _facts(result: EstimateResult) -> Facts:
    counts = result.flops_by_precision or {}
    total, drawn = sum(counts.values()), result.power_over_time_w
    precisions = (
        f"{count / total:.0%} in {_PRECISIONS.get(name, name)}"
        for name, count in counts.items()
        if count >= 0.005 * total
    )
    return Facts(
        {
            "Time": f"{_kernel_time(result)} of kernels, {duration(result.host_ms)} on the host"
            + f": bound by the {result.bound}" * bool(result.bound),
            "Loading": loading(result.loading, result.step_ms),
            "Arithmetic": joined(flops(total), *precisions) if total else None,
            "Clock": f"{result.clock_mhz:.0f} MHz{', held down by the power limit' * result.throttled}"
            if result.clock_mhz
            else None,
            "Energy": f"{joules(result.energy_j)} a step on {counted(result.devices, 'device')}"
            * (result.energy_j is not None),
            "Power": f"{min(drawn):.0f} to {watts(max(drawn))} over the step"
            if drawn and max(drawn) - min(drawn) >= 1
            else None,
            "Utilisation": joined(
                *(f"{unit} {level:.0%}" for unit, level in asdict(result.utilization).items())
            )
            if result.utilization
            else None,
            **memory_facts(result),
            "Cost": f"{cost(result.cost_per_1000_steps)} for 1,000 steps"
            * (result.cost_per_1000_steps is not None),
            "Kernels": result.scaled_from and f"scaled from their times on {result.scaled_from}",
            "Self-check": self_check(result),
            "80% band": band(result.bands),
            "Basis": f"time {result.basis}; power {result.power_basis}"
            if result.bands
            else f"time {trust(result.basis, result.time_error_percent)}",
            "No model": f"{share(result.unmodelled_share)} of the kernel time"
            * bool(result.unmodelled_share),
            "Left out": joined(*(f"{row.op} × {row.count:,}" for row in result.skipped)),
        }
    )


def loading(found: LoadingCost | None, step_ms: float | None) -> str | None:
    if found is None or max(found.own_ms, found.workers_ms) <= _NOTABLE_LOADING * (step_ms or 0):
        return None
    parts = joined(
        f"{duration(found.own_ms)} in the step's thread" * bool(found.own_ms),
        f"{duration(found.workers_ms)} on {counted(found.workers, 'worker')}" * bool(found.workers),
    )
    if not step_ms or found.ready_step_ms is None:
        return parts
    lost, ready = share(1 - found.ready_step_ms / step_ms), duration(found.ready_step_ms)
    return f"{parts}: {lost} of the step, which would take {ready} with every batch ready"


def self_check(result: EstimateResult | ClusterEstimateResult) -> str | None:
    if result.self_check_error_percent is None:
        return None
    return (
        f"recorded {duration(result.recorded_step_ms)}; simulated on its own kernel times, "
        f"{duration(result.recreated_step_ms)} ({signed_percent(result.self_check_error_percent)})"
    )


def _operators(result: EstimateResult, where: str) -> Section:
    def row(each: OperatorCost) -> Row:
        busiest = (
            "{} {:.0%}".format(*max(asdict(each.utilization).items(), key=itemgetter(1)))
            if each.utilization
            else None
        )
        return {
            "Operator": each.op,
            "": bar(each.time_ms, colour_of(each.family)),
            "Count": figure(each.count),
            "Time": figure(each.time_ms, duration),
            "Share": figure(each.time_ms / total_ms, share),
            "Power": known(each.power_w, watts),
            "Energy": known(each.energy_j, joules),
            "Busiest unit": busiest if each.modelled else "no model",
        }

    total_ms = sum(each.time_ms for each in result.operators) or 1
    legend = legend_of({colour_of(each.family) for each in result.operators})
    return Section(
        f"Time by operator{where}", ["estimated"], [Table(result.operators, row, shown=8, legend=legend)]
    )


def _comparison(targets: list[TargetRow]) -> Document:
    def row(each: TargetRow) -> Row:
        bands = each.bands or Bands()
        return {
            "Target": each.target,
            "": bar(each.step_ms, "grey" if each.fits is False else "blue"),
            "Step": Cell(
                step_time(each) + banded(each.step_ms, bands.step_low_ms, bands.step_high_ms), each.step_ms
            ),
            "Kernels": Cell(_kernel_time(each), each.kernel_ms),
            "Power": Cell(
                watts(each.power_w) + banded(each.power_w, bands.power_low_w, bands.power_high_w),
                each.power_w,
            ),
            "Energy": figure(each.energy_j, joules),
            "Headroom": Cell("does not fit", each.headroom_bytes, tone="bad")
            if each.fits is False
            else Cell("may not fit", each.headroom_bytes)
            if each.fits is None and each.headroom_bytes is not None
            else figure(each.headroom_bytes, size),
            "Bound by": each.bound,
            "Basis": each.basis,
            "1,000 steps": known(each.cost_per_1000_steps, cost),
        }

    yield Headline(_verdict(targets))
    for name, field in _RACES.items():
        rivals = [each for each in targets if each.fits is not False and getattr(each, field) is not None]
        if len(rivals) > 1 and all(each.step_ms is not None for each in targets):
            yield KeyFigure(name, min(rivals, key=attrgetter(field)).target, "estimated")
    yield Section("Targets", ["estimated"], [Table(targets, row, shown=len(targets))])


def _verdict(rows: list[TargetRow]) -> str:
    """`rows` begins with the best."""
    if rows[0].fits is False:
        return "The job fits on none of the targets, by estimate."
    times = [row.step_ms for row in rows if row.fits is not False]
    if None in times:
        return "Work with no model leaves it open which target is fastest."
    tied = [row for row, ms in zip(rows, times, strict=False) if (ms or 0) <= (times[0] or 0) * _TIE]
    names = f"{len(tied)} targets" if len(tied) > 3 else " and ".join(row.target for row in tied)
    where = f"equally fast on {names}" if len(tied) > 1 else f"fastest on {names}"
    cause = ". There the host sets its pace, not the GPU" if all(row.bound == "host" for row in tied) else ""
    return f"By estimate, the step is {where}{cause}."


def step_time(each: EstimateResult | ClusterEstimateResult | TargetRow) -> str:
    return ranged(each.step_ms, each.min_step_ms, each.max_step_ms, duration)


def _kernel_time(each: EstimateResult | TargetRow) -> str:
    return ranged(each.kernel_ms, each.min_kernel_ms, each.max_kernel_ms, duration)


def band(found: Bands | None) -> str | None:
    if found is None:
        return None
    ranges = (
        (found.step_low_ms, found.step_high_ms, duration, ""),
        (found.power_low_w, found.power_high_w, watts, ""),
        (found.memory_low_bytes, found.memory_high_bytes, size, " in all"),
    )
    return joined(*(f"{spell(low)} to {spell(high)}{more}" for low, high, spell, more in ranges if high))


def banded(value: float | None, low: float | None, high: float | None) -> str:
    """To follow the value."""
    if not (value and low and high):
        return ""
    return f" (−{1 - low / value:.0%}, +{high / value - 1:.0%})"


def verdict(fits: bool | None, memory: Memory | None) -> str:
    return _FITS[fits] if memory else ""


def _frontier(sweep: Sweep, target: str, where: str) -> Section:
    def dot(point: ClockPoint) -> Point:
        costs = f"{duration(point.step_ms)}, {watts(point.power_w)}, {joules(point.energy_j)}"
        clock = f"{point.clock_mhz:.0f} MHz"
        is_named = point in (sweep.points[0], sweep.points[-1], sweep.cheapest)
        return Point(point.step_ms, point.energy_j, f"{clock}\n{costs}", clock * is_named)

    cheapest = f"cheapest within a slowdown of {sweep.within_percent:g}%"
    series = [
        Series("off the frontier", "grey", "dots", [dot(p) for p in sweep.points if not p.on_frontier]),
        Series("frontier", "blue", "line with dots", [dot(p) for p in sweep.points if p.on_frontier]),
        Series(cheapest, "orange", "dots", [dot(sweep.cheapest)._replace(radius=7, label="")]),
    ]
    chart = Chart(Axis("Step", duration, "fitted"), Axis("Energy of a step", joules, "fitted"), series)
    fastest, best, frontier = (
        sweep.points[0],
        sweep.cheapest,
        [point for point in sweep.points if point.on_frontier],
    )
    verdict = (
        f"Within a slowdown of {sweep.within_percent:g}%, the cheapest clock of {target} is {best.clock_mhz:.0f} MHz: "
        f"{share(1 - best.energy_j / fastest.energy_j)} less energy, "
        f"{share(best.step_ms / fastest.step_ms - 1)} more time."
    )
    kept = [fastest, best, *frontier[-1:], *frontier[:: len(frontier) // 10 + 1]]
    table = Table(
        [point for point in sweep.points if point in kept],
        lambda each: {
            "Clock": figure(each.clock_mhz, "{:.0f} MHz".format),
            "Step": figure(each.step_ms, duration),
            "Power": figure(each.power_w, watts),
            "Energy": figure(each.energy_j, joules),
        },
        shown=len(kept),
    )
    blocks: list[Block] = [
        Paragraph(verdict, strong=True),
        chart,
        table,
        Paragraph("Lower clocks take more time and save no more energy."),
    ]
    return Section(f"Clock frontier{where}", ["estimated"], blocks)
