"""The layouts that a search found, and the best one's step."""

from collections.abc import Iterator
from itertools import cycle

from torchtwin.reporters.html import step
from torchtwin.reporters.html.blocks import (
    Block,
    Cell,
    KeyFigure,
    Paragraph,
    Rows,
    Section,
    bar,
    code,
    figure,
    known,
    table,
)
from torchtwin.reporters.html.colours import SERIES
from torchtwin.reporters.html.plotting import Axis, Chart, Point, Series
from torchtwin.reporters.html.timeline import timeline
from torchtwin.reporters.wording import duration, joules, share, size
from torchtwin.results.exhibit import exhibit_of
from torchtwin.results.plan import PlannedLayout, PlanResult


def key_figures(result: PlanResult) -> Iterator[KeyFigure]:
    for best in result.layouts[:1]:
        yield from known(
            ("Layout", _degrees(best), "estimated"),
            ("Step", duration(best.step_ms), "estimated"),
            ("Tokens a second", f"{best.tokens_per_s:,.0f}", "estimated"),
            ("Model FLOP utilisation", share(best.model_flop_utilization), "estimated"),
            ("Peak memory", size(best.peak_memory_bytes), "estimated"),
        )


def sections(result: PlanResult) -> Iterator[Section]:
    if not result.layouts:
        return
    yield _layouts(result)
    if len(result.layouts) > 1:
        memory, energy = (
            Axis("Peak memory", size, "from zero in bytes"),
            Axis("Energy of a step", joules, "fitted"),
        )
        yield _against_time(result.layouts, "Time against memory", memory, "peak_memory_bytes")
        yield _against_time(result.layouts, "Time against energy", energy, "energy_j")
    if exhibit := exhibit_of(result):
        yield from timeline(exhibit, "Timeline of the first layout")
        yield from step.breakdown(exhibit)


def _layouts(result: PlanResult) -> Section:
    longest = max(row.step_ms for row in result.layouts)
    rows: Rows = (
        [
            _degrees(row),
            _choices(row),
            bar(row.step_ms, longest),
            figure(row.step_ms, duration),
            figure(row.tokens_per_s),
            figure(row.model_flop_utilization, share),
            figure(row.energy_j, joules),
            Cell(size(row.peak_memory_bytes), row.peak_memory_bytes, tone="" if row.fits else "bad"),
        ]
        for row in result.layouts
    )
    headers = ["Layout", "With", "", "Step", "Tokens/s", "MFU", "Energy", "Memory"]
    blocks: list[Block] = [
        table(headers, rows, text_columns=(0, 1), folded_to=10),
        Paragraph("To train the reference transformer in the first layout:"),
        code(result.layouts[0].command),
    ]
    note = f"Least {result.objective} first, of {result.considered:,} considered." * (result.considered > 1)
    return Section("Layouts", ["estimated"], blocks, note)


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
