"""`estimate`: on one GPU, or on several to choose from."""

from operator import itemgetter

from msgspec.structs import asdict

from torchtwin.reporters.document import (
    Document,
    Facts,
    Headline,
    KeyFigure,
    PageOnly,
    Row,
    Section,
    Table,
    bar,
    figure,
    known,
)
from torchtwin.reporters.reports.clocks import clocks_section
from torchtwin.reporters.reports.colours import colour_of, legend_of
from torchtwin.reporters.reports.estimates import (
    bands_text,
    kernel_time,
    loading,
    self_check,
    step_time,
    step_with_band,
)
from torchtwin.reporters.reports.figures import power, step_sections
from torchtwin.reporters.reports.memory import capacity, memory_facts, memory_figure, shortfall, verdict
from torchtwin.reporters.reports.rivals import comparison
from torchtwin.reporters.wording import cost, counted, duration, flops, joined, joules, share, trust, watts
from torchtwin.results import EstimateResult
from torchtwin.results.estimate import OperatorCost

_PRECISIONS = {"float32": "float32 with TF32 off", "tf32": "TF32"}


def estimate(result: EstimateResult) -> Document:
    where = f" on {result.target}" * (len(result.targets) > 1)
    details = [_operators(result, where), *capacity(result.peak_memory_bytes, result.memory, where)]
    if result.fits is False:
        details.reverse()
    if where:
        yield from comparison(result.targets, result.devices)
        yield PageOnly(details)
    else:
        yield Headline(_answer(result))
        yield KeyFigure("Step", step_time(result), "estimated")
        yield KeyFigure("Power of a GPU", watts(result.power_w), "estimated")
        yield memory_figure(result.fits, result.memory)
        yield _facts(result)
        yield from details
    if result.sweep and result.sweep.points[0].step_ms:
        yield clocks_section(result.sweep, result.target, where, result.devices)
    yield PageOnly(step_sections(result, where, breakdown=("module", "phase", "label")))
    yield from power(result.power_over_time_w, result.step_ms or 0, f"one GPU{where}")


def _answer(result: EstimateResult) -> str:
    if result.fits is False and result.memory:
        return shortfall(result.target, result.memory, result.bands, result.batch)
    drawing = "" if result.power_w is None else f" at {watts(result.power_w)}"
    fits = verdict(result.fits, result.memory, result.bands)
    return f"Estimated on {result.target}: {step_with_band(result)}{drawing}{fits}."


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
            "Step": f"{step_time(result)}, if it had the memory" * (result.fits is False),
            "Time": f"{kernel_time(result)} of kernels, beside {duration(result.host_ms)} on the host"
            + f": bound by the {result.bound}" * bool(result.bound),
            "Loading": loading(result.loading, result.step_ms),
            "Arithmetic": joined(flops(total), *precisions) if total else None,
            "Clock": f"{result.clock_mhz:.0f} MHz{', held down by the power limit' * result.throttled}"
            if result.clock_mhz
            else None,
            "Energy": f"{joules(result.energy_j)} a step, on {counted(result.devices, 'GPU')}"
            * (result.energy_j is not None),
            "Power": f"{min(drawn):.0f} to {watts(max(drawn))} over the step, for one GPU"
            if drawn and max(drawn) - min(drawn) >= 1
            else None,
            "Utilisation": joined(
                *(f"{unit} {level:.0%}" for unit, level in asdict(result.utilization).items())
            )
            if result.utilization
            else None,
            **memory_facts(result),
            "Cost": f"{cost(money)} for 1,000 steps"
            if (money := result.cost_per_1000_steps) is not None
            else None,
            "Kernels": result.scaled_from and f"scaled from their times on {result.scaled_from}",
            "Self-check": self_check(result),
            "80% bands": bands_text(result.bands),
            "Basis": f"time {result.basis}; power {result.power_basis}"
            if result.bands
            else f"time {trust(result.basis, result.time_error_percent)}",
            "No model": f"{share(result.unmodelled_share)} of the kernel time"
            * bool(result.unmodelled_share),
            "Left out": joined(*(f"{row.op} × {row.count:,}" for row in result.skipped)),
        }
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
            "Power of a GPU": known(each.power_w, watts),
            "Energy of a GPU": known(each.energy_j, joules),
            "Busiest unit": busiest if each.modelled else "no model",
        }

    total_ms = sum(each.time_ms for each in result.operators) or 1
    legend = legend_of({colour_of(each.family) for each in result.operators})
    table, whole = Table(result.operators, row, shown=8, legend=legend), duration(total_ms)
    return Section(
        f"Time by operator{where}", ["estimated"], [table], f"Shares are of the {whole} in kernels."
    )
