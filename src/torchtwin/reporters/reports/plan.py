"""`plan`: the layouts that a search found, and the best one's step."""

from collections.abc import Callable, Iterator
from itertools import cycle

from torchtwin.reporters.charts import Axis, Chart, Point, Series
from torchtwin.reporters.document import (
    Block,
    Cell,
    Code,
    Document,
    Facts,
    Headline,
    KeyFigure,
    PageOnly,
    Paragraph,
    Row,
    Section,
    Segment,
    Table,
    Tone,
    bar,
    figure,
    known,
)
from torchtwin.reporters.reports.bill import abbreviated, amount, bill_facts, days
from torchtwin.reporters.reports.colours import SERIES
from torchtwin.reporters.reports.estimate import band
from torchtwin.reporters.reports.figures import step_sections
from torchtwin.reporters.reports.memory import capacity
from torchtwin.reporters.wording import cost, counted, duration, joined, joules, share, size, wrapped
from torchtwin.results import PlanResult
from torchtwin.results.plan import TIME_PARTS, Option, PlannedLayout

_PART_COLOURS = {
    **dict.fromkeys(TIME_PARTS, "orange"),
    **{"gemm_ms": "blue", "attention_ms": "purple", "other_kernels_ms": "teal", "pipeline_ms": "pink"},
    **dict.fromkeys(("recomputation_ms", "optimizer_ms"), "green"),
    **dict.fromkeys(("offloading_ms", "contention_ms"), "yellow"),
    **dict.fromkeys(("stragglers_ms", "host_ms"), "grey"),
}
_OF_AN_OPTION: dict[str, tuple[str, Callable[[float], str]]] = {
    "Step": ("step_ms", duration),
    "Run": ("days", days),
    "GPU-hours": ("gpu_hours", amount),
    "kWh": ("energy_kwh", amount),
    "Cost": ("cost", cost),
    "A billion tokens": ("cost_per_billion_tokens", cost),
}
_LEGEND = [
    ("GEMMs", "blue"),
    ("attention", "purple"),
    ("other kernels", "teal"),
    ("recomputation and optimizer", "green"),
    ("communication", "orange"),
    ("bubbles", "pink"),
    ("overlap and offloading", "yellow"),
    ("stragglers and host", "grey"),
]


def plan(result: PlanResult) -> Document:
    where, model = f"{result.devices:,} × {result.target}", f"{abbreviated(result.parameters)} parameters"
    if not result.layouts:
        yield Headline(f"None of {counted(result.considered, 'layout')} for {model} fits on {where}.")
        yield from _options(result)
        return
    best, lead = result.layouts[0], f"Least {result.objective}" if result.considered > 1 else "Estimated"
    lead = "Cheapest" if result.cheapest else lead
    run = "" if best.days is None else f", {days(best.days)} in all"
    run += "" if best.cost is None else f" at a cost of {cost(best.cost)}"
    fits = (
        "and it fits"
        if best.fits
        else f"but it needs {size(-best.headroom_bytes)} more memory than a GPU has"
    )
    yield Headline(f"{lead} for {model} on {where}: {duration(best.step_ms)} a step{run}, {fits}.")
    yield KeyFigure("Layout", _degrees(best), "estimated")
    yield KeyFigure("Step", duration(best.step_ms), "estimated")
    yield KeyFigure("Tokens a second", f"{best.tokens_per_s:,.0f}", "estimated")
    yield KeyFigure("MFU", share(best.model_flop_utilization), "estimated")
    yield KeyFigure("Peak memory", size(best.peak_memory_bytes), "estimated")
    yield _facts(result, best)
    yield from _options(result)
    yield from _layouts(result)
    parts = [part for part in sorted(_parts(best), reverse=True) if part[0] >= best.step_ms / 1000]

    def part_row(part: tuple[float, str]) -> Row:
        ms, key = part
        cells = {
            "": bar(ms, _PART_COLOURS[key]),
            "Time": figure(ms, duration),
            "Share": figure(ms / best.step_ms, share),
        }
        return {"Part": TIME_PARTS[key], **cells}

    caption = "A mean over the stages. Communication counts where nothing hides it."
    yield Section(
        "Time of the first layout", ["estimated"], [Table(parts, part_row, shown=len(parts))], caption, False
    )
    yield from capacity(best.peak_memory_bytes, best.memory, " by the first layout")
    yield from _recipe(result, best)
    if len(result.layouts) > 1:
        memory = Axis("Peak memory", size, "from zero in bytes")
        yield _against_time(result.layouts, "Time against memory", memory, "peak_memory_bytes")
        yield _against_time(
            result.layouts, "Time against energy", Axis("Energy of a step", joules, "fitted"), "energy_j"
        )
    yield PageOnly(step_sections(result, " of the first layout"))
    if result.timeline:
        yield Paragraph(f"Wrote {result.timeline}. Open it at https://ui.perfetto.dev.")


def _parts(layout: PlannedLayout) -> list[tuple[float, str]]:
    return [(layout.time[key], key) for key in TIME_PARTS if layout.time.get(key)]


def _facts(result: PlanResult, best: PlannedLayout) -> Facts:
    counts = {"meet a token": result.active_parameters, "are trained": result.trained_parameters}
    is_uneven = len(set(best.stage_layers)) > 1
    return Facts(
        {
            **bill_facts(result.tokens, best),
            "Parameters": joined(
                *(f"{abbreviated(n)} {what}" for what, n in counts.items() if n != result.parameters)
            ),
            "Trainer": f"{result.trainer}, in {result.dtype}",
            "Layers of each chunk": ", ".join(map(str, best.stage_layers)) * is_uneven,
            "Offloaded": f"{size(best.offloaded_bytes)} of the host's RAM for each GPU"
            * bool(best.offloaded_bytes),
            "80% band": band(best.bands),
        }
    )


def _options(result: PlanResult) -> Iterator[Section]:
    def row(option: Option) -> Row:
        best = option.best
        marks = ("cheapest" * (option is result.cheapest), "fewest GPUs" * (option is result.fewest_gpus))
        return {
            "Cluster": option.cluster,
            "GPUs": figure(option.devices),
            "Layout": _degrees(best) if best else "none",
            **{
                title: known(getattr(best, field, None), spell)
                for title, (field, spell) in _OF_AN_OPTION.items()
            },
            "Note": joined(*marks, option.why_not) or None,
        }

    if result.options:
        measure = "cost" if result.cheapest_by == "cost" else "GPU-hours"
        yield Section(f"Options, by {measure}", ["estimated"], [Table(result.options, row)])


def _layouts(result: PlanResult) -> Iterator[Section]:
    rows = result.layouts
    numbered = list(enumerate(rows, 1))
    blocks: list[Block] = [Table(numbered, _row, shown=10, legend=_LEGEND)]
    if rows[1:]:
        ties = sum(row.ties_with_first for row in rows)
        blocks += [
            Paragraph(
                f"The first {ties} are too close to tell apart: time them, or take the roomiest."
                if ties > 1
                else "The first is ahead by more than the error."
            ),
            Table(
                numbered[:-1],
                lambda each: {"No.": figure(each[0]), "Ahead of the next by": each[1].beats_next_by},
                shown=3,
            ),
        ]
    if result.considered > 1:
        sizes = f"Of {result.considered:,} layouts that were sized, {result.too_large:,} did not fit."
        blocks.append(Paragraph(f"{sizes} Those that are not listed could not be among the best."))
    yield Section("Layouts", ["estimated"], blocks)


def _recipe(result: PlanResult, best: PlannedLayout) -> Iterator[Section]:
    blocks: list[Block] = []
    if best.settings and best.settings not in (best.command or ""):
        blocks += [Paragraph(f"For {result.trainer}:"), Code(wrapped(best.settings))]
    if best.command:
        purpose = (
            "To try it on made-up text"
            if "-m torchtwin." in best.command
            else f"To run it with {result.trainer}"
        )
        blocks += [
            Paragraph(f"{purpose}{', on every node' * ('--nnodes' in best.command)}:"),
            Code(wrapped(best.command)),
        ]
    if blocks:
        yield Section("Settings of the first layout", ["estimated"], blocks)


def _row(numbered: tuple[int, PlannedLayout]) -> Row:
    number, each = numbered
    segments = [
        Segment(ms, _PART_COLOURS[key], f"{TIME_PARTS[key]}: {duration(ms)}") for ms, key in _parts(each)
    ]
    tone: Tone = "" if each.fits else "bad"
    return {
        "No.": figure(number),
        "Layout": _degrees(each),
        "With": _choices(each),
        "": Cell(value=each.step_ms, bars=[segments]),
        "Step": figure(each.step_ms, duration),
        "MFU": figure(each.model_flop_utilization, share),
        "Energy": figure(each.energy_j, joules),
        "Cost": known(each.cost, cost),
        "Memory": figure(each.peak_memory_bytes, size, tone),
        "Reserved": figure(each.reserved_memory_bytes, size, tone),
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
    degrees = {"TP": row.tp, **({"CP": row.cp} if row.cp > 1 else {}), "PP": row.pp, "DP": row.dp}
    text = " × ".join(f"{name} {count}" for name, count in degrees.items()).replace(" ", "\N{NO-BREAK SPACE}")
    return text + f", EP\N{NO-BREAK SPACE}{row.ep}" * (row.ep > 1)


def _choices(row: PlannedLayout) -> str:
    choices = {
        f"micro-batch {row.micro_batch}": True,
        f"{row.shard} sharding": row.shard != "none",
        "sequence parallel": row.sequence_parallel,
        f"expert TP {row.expert_tp}": row.ep > 1 and row.expert_tp > 1,
        f"{row.interleave} chunks": row.interleave > 1,
        "uneven stages": len(set(row.stage_layers)) > 1,
        row.schedule: row.schedule != "1f1b",
        f"{row.recompute} recompute": row.recompute != "none",
        f"{row.offload} offloaded": row.offload != "none",
    }
    return ", ".join(name for name, is_used in choices.items() if is_used)
