"""`plan`: the layouts that a search found, and the best one's step."""

import re
from itertools import cycle

from torchtwin.reporters.charts import Axis, Chart, Point, Series
from torchtwin.reporters.document import (
    Block,
    Code,
    Document,
    Headline,
    KeyFigure,
    PageOnly,
    Paragraph,
    Row,
    Section,
    Table,
    bar,
    figure,
)
from torchtwin.reporters.reports.colours import SERIES
from torchtwin.reporters.reports.estimate import band, banded
from torchtwin.reporters.reports.figures import step_sections
from torchtwin.reporters.reports.memory import capacity
from torchtwin.reporters.wording import counted, duration, joules, share, size
from torchtwin.results import PlanResult
from torchtwin.results.plan import PlannedLayout


def plan(result: PlanResult) -> Document:
    where = f"{result.devices:,} × {result.target}"
    model = (
        f"{result.parameters / 1e9:,.2f} billion" if result.parameters >= 1e8 else f"{result.parameters:,}"
    )
    if not result.layouts:
        yield Headline(
            f"None of {counted(result.considered, 'layout')} for {model} parameters fits on {where}."
        )
        return
    best, lead = result.layouts[0], f"Least {result.objective}" if result.considered > 1 else "Estimated"
    fits = (
        "and it fits"
        if best.fits
        else f"but it needs {size(-best.headroom_bytes)} more memory than a GPU has"
    )
    yield Headline(f"{lead} for {model} parameters on {where}: {duration(best.step_ms)} a step, {fits}.")
    yield KeyFigure("Layout", _degrees(best), "estimated")
    yield KeyFigure("Step", duration(best.step_ms), "estimated")
    yield KeyFigure("Tokens a second", f"{best.tokens_per_s:,.0f}", "estimated")
    yield KeyFigure("MFU", share(best.model_flop_utilization), "estimated")
    yield KeyFigure("Peak memory", size(best.peak_memory_bytes), "estimated")
    searched = (
        f"Of {result.considered:,} layouts, {len(result.layouts):,} were simulated "
        f"and {result.too_large:,} did not fit. "
        "The rest could not be among the best."
    )
    blocks: list[Block] = [
        Table(result.layouts, _row, shown=10),
        Paragraph(f"In 80% of like cases, the first would come to {band(best.bands)}."),
        *[Paragraph(searched)] * (result.considered > 1),
        Paragraph(
            f"To train the reference transformer in the first{', on every node' * ('--nnodes' in best.command)}:"
        ),
        Code(re.sub(" (-m|--tp) ", r" \\\n    \1 ", best.command)),
    ]
    yield Section("Layouts", ["estimated"], blocks)
    yield from capacity(best.peak_memory_bytes, best.memory, " by the first layout")
    if len(result.layouts) > 1:
        yield _against_time(
            result.layouts,
            "Time against memory",
            Axis("Peak memory", size, "from zero in bytes"),
            "peak_memory_bytes",
        )
        yield _against_time(
            result.layouts, "Time against energy", Axis("Energy of a step", joules, "fitted"), "energy_j"
        )
    yield PageOnly(step_sections(result, " of the first layout"))
    if result.timeline:
        yield Paragraph(f"Wrote {result.timeline}. Open it at https://ui.perfetto.dev.")


def _row(each: PlannedLayout) -> Row:
    return {
        "Layout": _degrees(each),
        "With": _choices(each),
        "": bar(each.step_ms),
        "Step": figure(each.step_ms, duration),
        "80% band": banded(each.step_ms, each.bands.step_low_ms, each.bands.step_high_ms).strip(" ()"),
        "Tokens/s": figure(each.tokens_per_s),
        "MFU": figure(each.model_flop_utilization, share),
        "Energy": figure(each.energy_j, joules),
        "Memory": figure(each.peak_memory_bytes, size, "" if each.fits else "bad"),
        "Reserved": figure(each.reserved_memory_bytes, size, "" if each.fits else "bad"),
    }


def _against_time(layouts: list[PlannedLayout], title: str, axis: Axis, field: str) -> Section:
    dots: dict[int, list[Point]] = {tp: [] for tp in sorted({row.tp for row in layouts})}
    for row in reversed(layouts):
        value, is_first = getattr(row, field), row is layouts[0]
        tip = f"{_degrees(row)}\n{_choices(row)}\n{duration(row.step_ms)}, {axis.spell(value)}"
        dots[row.tp].append(Point(value, row.step_ms, tip, "first" * is_first, 7 if is_first else 4.5))
    series = [
        Series(f"TP {tp}", colour, "dots", own) for (tp, own), colour in zip(dots.items(), cycle(SERIES))
    ]
    return Section(title, ["estimated"], [Chart(axis, Axis("Step", duration, "fitted"), series)], wide=False)


def _degrees(row: PlannedLayout) -> str:
    return f"TP {row.tp} × PP {row.pp} × DP {row.dp}".replace(" ", "\N{NO-BREAK SPACE}")


def _choices(row: PlannedLayout) -> str:
    choices = {
        f"micro-batch {row.micro_batch}": True,
        f"{row.shard} sharding": row.shard != "none",
        "sequence parallel": row.sequence_parallel,
        f"{row.interleave} chunks": row.interleave > 1,
        row.schedule: row.schedule != "1f1b",
        f"{row.recompute} recompute": row.recompute != "none",
    }
    return ", ".join(name for name, is_used in choices.items() if is_used)
