"""`plan`: the layouts that a search found, and the best one's step."""

from collections.abc import Callable, Iterator
from functools import partial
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
    bar,
    copyable,
    figure,
    known,
    prose,
)
from torchtwin.reporters.reports.bill import PRICE_HINT, abbreviated, amount, bill_facts, days
from torchtwin.reporters.reports.clocks import energy_title
from torchtwin.reporters.reports.colours import SERIES
from torchtwin.reporters.reports.estimates import bands_text
from torchtwin.reporters.reports.figures import step_sections
from torchtwin.reporters.reports.memory import capacity, memory_figure, needed, shortfall, verdict
from torchtwin.reporters.wording import (
    cost,
    counted,
    duration,
    joined,
    joules,
    share,
    size,
    with_band,
    wrapped,
)
from torchtwin.results import PlanResult
from torchtwin.results.plan import TIME_PARTS, Option, PlannedLayout

_FIRST, _SHOWN = "layout 1", 10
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
        yield from _nothing_fits(result, model, where)
        return
    best = result.layouts[0]
    yield Headline(_answer(result, best, model, where))
    yield KeyFigure("Layout", _degrees(best), "estimated")
    yield KeyFigure("Step", duration(best.step_ms), "estimated")
    yield KeyFigure("Tokens a second", f"{best.tokens_per_s:,.0f}", "estimated")
    yield KeyFigure("MFU", share(best.model_flop_utilization), "estimated")
    yield memory_figure(best.fits, best.memory)
    yield _facts(result, best)
    yield from _options(result)
    yield from _layouts(result)
    yield from _recipe(result, best)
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
    yield Section(f"Time of {_FIRST}", ["estimated"], [Table(parts, part_row, shown=len(parts))], caption)
    yield from capacity(best.peak_memory_bytes, best.memory, f" by {_FIRST}")
    if len(result.layouts) > 1:
        memory = Axis("Memory needed", size, "from zero in bytes")
        energy = Axis(energy_title(result.devices), joules, "fitted")
        yield _against_time(result.layouts, "Time against memory", memory, lambda row: needed(row.memory))
        yield _against_time(result.layouts, "Time against energy", energy, lambda row: row.energy_j)
    # The tables above have its times and its memory, and of the whole step.
    yield PageOnly(step_sections(result, f" of {_FIRST}", breakdown=(), lifetimes=False))
    if result.timeline:
        yield Paragraph(f"Wrote {result.timeline}. Open it at https://ui.perfetto.dev.")


def _nothing_fits(result: PlanResult, model: str, where: str) -> Document:
    if (nearest := result.nearest) is None:
        yield Headline(f"No layout of {model} runs on {where}.")
        yield from _options(result)
        return
    tried = f"{where}, even in the smallest of {counted(result.considered, 'layout')}"
    yield Headline(shortfall(tried, nearest.memory, nearest.bands))
    yield KeyFigure("Smallest layout", _degrees(nearest), "estimated")
    yield memory_figure(False, nearest.memory)
    yield from _options(result)
    yield from capacity(nearest.peak_memory_bytes, nearest.memory, f" with {_choices(nearest)}")


def _answer(result: PlanResult, best: PlannedLayout, model: str, where: str) -> str:
    if not best.fits:
        return shortfall(f"{where} as {_degrees(best)}", best.memory, best.bands)
    superlative = "cheapest" if result.cheapest else "fastest" if result.objective == "time" else "thriftiest"
    lead = f"The {superlative} way to train" if result.considered > 1 or result.cheapest else "Training"
    how = (
        f"is {_degrees(best)}, at"
        if result.considered > 1 or result.cheapest
        else f"as {_degrees(best)} takes"
    )
    step = with_band(
        f"{duration(best.step_ms)} a step", best.bands.step_low_ms, best.bands.step_high_ms, duration
    )
    run = "" if best.days is None else f", or {days(best.days)} in all"
    run += "" if best.cost is None else f" at a cost of {cost(best.cost)}"
    return f"{lead} {model} on {where} {how} {step}{run}{verdict(True, best.memory, best.bands)}."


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
            "80% bands": bands_text(best.bands),
            "Cost": None
            if result.tokens
            else "`--tokens N` and `--price COST` give the days and cost of a whole run",
        }
    )


def _options(result: PlanResult) -> Iterator[Section]:
    def row(option: Option) -> Row:
        best = option.best
        marks = ("cheapest" * (option == result.cheapest), "fewest GPUs" * (option == result.fewest_gpus))
        return {
            "Cluster": option.cluster,
            "GPUs": figure(option.devices),
            "Layout": _degrees(best) if best else "none",
            **{
                title: known(getattr(best, field, None), spell)
                for title, (field, spell) in _OF_AN_OPTION.items()
            },
            "Note": prose(joined(*marks, option.why_not)),
        }

    if result.options:
        measure = "cost" if result.cheapest_by == "cost" else "GPU-hours"
        needs_prices = measure != "cost" and result.cheapest is not None
        blocks: list[Block] = [Table(result.options, row), *[Paragraph(PRICE_HINT)] * needs_prices]
        yield Section(f"Options, by {measure}", ["estimated"], blocks)


def _layouts(result: PlanResult) -> Iterator[Section]:
    rows = result.layouts
    numbered, ties = list(enumerate(rows, 1)), sum(row.ties_with_first for row in rows)
    table = Table(numbered, partial(_row, result), shown=_SHOWN, legend=_LEGEND, is_searched=bool(rows[1:]))
    blocks: list[Block] = [table]
    if rows[1:]:
        roomiest = min(numbered[: min(max(ties, 1), _SHOWN)], key=lambda each: needed(each[1].memory))[0]
        advice = f", or take layout {roomiest}, which has more room" * (roomiest > 1)
        tie = (
            f"The first {ties} tie, within the error: time them{advice}."
            if ties > 1
            else "That is more than the error, so nothing ties with it."
        )
        blocks.insert(
            0, Paragraph(f"Layout 1 is ahead of layout 2 by {rows[0].beats_next_by}. {tie}", strong=True)
        )
    blocks.append(
        Paragraph("Energy is that of a step on all GPUs, and memory is all that the fullest one needs.")
    )
    if result.considered > 1:
        sizes = f"Of {result.considered:,} layouts that were sized, {result.too_large:,} did not fit."
        blocks.append(Paragraph(f"{sizes} Those that are not listed could not be among the best."))
    yield Section("Layouts", ["estimated"], blocks)


def _recipe(result: PlanResult, best: PlannedLayout) -> Iterator[Section]:
    blocks: list[Block] = []
    if best.settings and best.settings not in (best.command or ""):
        blocks += [Paragraph(f"For {result.trainer}:"), Code(wrapped(best.settings))]
    if best.command:
        purpose = "To try it on made-up text" if _is_trial(best) else f"To run it with {result.trainer}"
        blocks += [
            Paragraph(f"{purpose}{', on every node' * ('--nnodes' in best.command)}:"),
            Code(wrapped(best.command)),
        ]
    if blocks:
        yield Section(f"Running {_FIRST}: {_degrees(best)}, {_choices(best)}", [], blocks)


def _is_trial(layout: PlannedLayout) -> bool:
    return "-m torchtwin." in (layout.command or "")


def _row(result: PlanResult, numbered: tuple[int, PlannedLayout]) -> Row:
    number, each = numbered
    is_trial = _is_trial(each)
    segments = [
        Segment(ms, _PART_COLOURS[key], f"{TIME_PARTS[key]}: {duration(ms)}") for ms, key in _parts(each)
    ]
    return {
        "No.": figure(number),
        "Layout": Cell(_degrees(each), is_text=True, is_unbroken=True),
        "With": _choices(each),
        "": Cell(value=each.step_ms, bars=[segments]),
        "Step": figure(each.step_ms, duration),
        "MFU": figure(each.model_flop_utilization, share),
        "Energy": figure(each.energy_j, joules),
        "Cost": known(each.cost, cost),
        "Memory": figure(needed(each.memory), size, "" if each.fits else "bad"),
        "Tie": "tie" if each.ties_with_first and number > 1 else None,
        f"For {result.trainer}": copyable(each.settings if is_trial else each.command or each.settings),
        "Trial run": copyable(each.command) if is_trial else None,
    }


def _against_time(
    layouts: list[PlannedLayout], title: str, axis: Axis, measure: Callable[[PlannedLayout], float]
) -> Section:
    dots: dict[int, list[Point]] = {tp: [] for tp in sorted({row.tp for row in layouts})}
    for row in reversed(layouts):
        value, is_first = measure(row), row is layouts[0]
        tip = f"{_degrees(row)}\n{_choices(row)}\n{duration(row.step_ms)}, {axis.spell(value)}"
        dots[row.tp].append(Point(value, row.step_ms, tip, "layout 1" * is_first, 7 if is_first else 4.5))
    series = [
        Series(f"TP {tp}", colour, "dots", own) for (tp, own), colour in zip(dots.items(), cycle(SERIES))
    ]
    return Section(title, ["estimated"], [Chart(axis, Axis("Step", duration, "fitted"), series)], wide=False)


def _degrees(row: PlannedLayout) -> str:
    degrees = {"TP": row.tp, **({"CP": row.cp} if row.cp > 1 else {}), "PP": row.pp, "DP": row.dp}
    return " × ".join(f"{name} {count}" for name, count in degrees.items()) + f", EP {row.ep}" * (row.ep > 1)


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
