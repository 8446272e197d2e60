"""`serving`: the best layout's latency, throughput and power, and how the others compare."""

from collections.abc import Callable, Iterator
from itertools import cycle

from torchtwin.reporters.charts import Axis, Chart, Point, Series
from torchtwin.reporters.document import (
    Block,
    Code,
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
    copyable,
    figure,
    known,
)
from torchtwin.reporters.reports.bill import PRICE_HINT, abbreviated, amount
from torchtwin.reporters.reports.colours import SERIES
from torchtwin.reporters.reports.figures import step_sections
from torchtwin.reporters.wording import (
    cost,
    counted,
    duration,
    joined,
    joules,
    share,
    size,
    watts,
    with_band,
    wrapped,
)
from torchtwin.results import ServingResult
from torchtwin.results.serving import BATCH_PARTS, ServedLayout

_GOALS = {"gpu": "for each GPU", "cost": "for the money", "energy": "for each joule"}
_Measure = tuple[str, Callable[[float], str], str]
_MEASURES: dict[str, _Measure] = {
    "gpu": ("output_tokens_per_s_per_gpu", amount, "tokens a second for each GPU"),
    "cost": ("cost_per_million_tokens", cost, "the cost of a million tokens"),
    "energy": ("energy_per_token_j", joules, "the energy of a token"),
}
_ROOM: _Measure = ("highest_rate_per_s", amount, "the requests a second that it could take")
_PART_COLOURS = ("blue", "green", "purple", "teal", "orange")


def serving(result: ServingResult) -> Document:
    best = result.layouts[0]
    yield Headline(_answer(result, best))
    yield KeyFigure("Layout", _layout(best), "estimated")
    if not best.fits:
        yield _memory(best)
        return
    yield KeyFigure("First token", duration(best.ttft_ms), "estimated")
    yield KeyFigure("Each token", duration(best.tpot_ms), "estimated")
    yield KeyFigure("Tokens a second, all GPUs", amount(best.output_tokens_per_s or 0), "estimated")
    yield KeyFigure("Energy a token, all GPUs", joules(best.energy_per_token_j), "estimated")
    yield _facts(result, best)
    yield from _layouts(result)
    yield _command(result, best)
    yield from _curves(result)
    yield _latency(best)
    yield from _batch(best)
    yield _memory(best)
    # The tables above have its times, and its twin holds only the weights and the cache that it reads.
    yield PageOnly(step_sections(result, " for a decoding batch", breakdown=(), lifetimes=False))


def _answer(result: ServingResult, best: ServedLayout) -> str:
    where, model = (
        f"{best.gpus:,} × {best.target}",
        f"{abbreviated(result.parameters)} parameters in {result.dtype}",
    )
    if not best.fits:
        return f"{model} do not fit on {where}: each GPU is {size(best.missing_bytes)} short."
    if best.keeps_up is False and best.ttft_ms is None:
        highest = f", but only {best.highest_rate_per_s:,g}" if best.highest_rate_per_s else ""
        return f"{where} cannot serve {amount(result.rate_per_s or 0)} requests a second{highest}."
    first, each = _banded(best, "ttft_ms", duration), best.tpot_ms and _banded(best, "tpot_ms", duration)
    missed = ", which misses the limits" * result.threshold_missed
    return (
        f"On {where}, {model} make {amount(best.output_tokens_per_s or 0)} tokens a second, with a first token after "
        f"{first}{f' and then one every {each}' if each else ''}{missed}."
    )


def _banded(row: ServedLayout, key: str, spell: Callable[[float], str]) -> str:
    low, high = row.bands.get(key, (None, None))
    return with_band(spell(getattr(row, key)), low, high, spell)


def _facts(result: ServingResult, best: ServedLayout) -> Facts:
    limits = {"to the first token": result.max_ttft_ms, "for each token": result.max_tpot_ms}
    limited = joined(*(f"{duration(ms)} {what}" for what, ms in limits.items() if ms))
    money = best.cost_per_million_tokens
    million = joined(
        f"{amount((best.energy_per_million_tokens_j or 0) / 1000)} kJ on all GPUs",
        "and `--price` gives their cost" if money is None else f"a cost of {cost(money)}",
    )
    return Facts(
        {
            "Load": joined(
                f"{amount(result.input_len)} tokens in and {amount(result.output_len)} out",
                f"{amount(best.concurrency)} in flight" if best.concurrency else None,
                f"{amount(best.requests_per_s or 0)} requests a second",
                f"{share(result.prefix_hit_rate)} of each prompt cached" * bool(result.prefix_hit_rate),
            ),
            "Limits": limited and f"{limited}, at the {result.limits_on}",
            "Highest rate": f"{best.highest_rate_per_s:,g} requests a second"
            if best.highest_rate_per_s
            else "",
            "GPUs needed": f"{best.gpus_needed:,}" if best.gpus_needed else "",
            "Engine": f"{result.engine}, with {result.dtype} weights and the KV cache in {result.kv_dtype}",
            "Power": f"{_banded(best, 'power_w', watts)} for each GPU, at {best.mean_clock_mhz or 0:,.0f} MHz",
            "A million output tokens": million,
        }
    )


def _latency(best: ServedLayout) -> Section:
    def row(named: tuple[str, str]) -> Row:
        columns = {"Mean": "", "Median": "_median", "99th percentile": "_p99"}
        times = {
            title: figure(getattr(best, f"{named[1]}{part}_ms"), duration) for title, part in columns.items()
        }
        return {"Time": named[0], **times}

    names = [("To the first token (TTFT)", "ttft"), ("For each output token (TPOT)", "tpot")]
    return Section("Latency", ["estimated"], [Table(names, row)], wide=False)


def _layouts(result: ServingResult) -> Iterator[Section]:
    def row(each: ServedLayout) -> Row:
        return {
            "GPUs": f"{each.gpus:,} × {each.target}",
            "Layout": _layout(each),
            "Batch": figure(each.max_batch),
            "TTFT": figure(each.ttft_ms, duration, "" if each.meets_limits else "bad"),
            "TPOT": figure(each.tpot_ms, duration, "" if each.meets_limits else "bad"),
            "Tokens/s a GPU": figure(each.output_tokens_per_s_per_gpu, amount),
            "Most requests/s": known(each.highest_rate_per_s, amount),
            "Energy a token": figure(each.energy_per_token_j, joules),
            "Cost of a million": known(each.cost_per_million_tokens, cost),
            "Note": None
            if each.meets_limits
            else "misses the limits"
            if each.keeps_up is not False
            else "falls behind",
            "Command": copyable(_launch(result, each)),
        }

    if result.layouts[1:]:
        sizes = f"Of {counted(result.considered, 'layout')}, {result.too_large:,} did not fit."
        blocks: list[Block] = [
            Table(result.layouts, row, shown=len(result.layouts), is_searched=True),
            Paragraph(sizes),
        ]
        blocks.insert(0, Paragraph(_lead(result), strong=True))
        if len({each.target for each in result.layouts if each.cost_per_million_tokens is None}) > 1:
            blocks.append(Paragraph(PRICE_HINT))
        yield Section(f"Layouts, by what they serve {_GOALS.get(result.objective)}", ["estimated"], blocks)


def _lead(result: ServingResult) -> str:
    """Why the first layout is ahead of the second."""
    first, second = result.layouts[:2]
    if not first.meets_limits:
        return "No layout meets the limits, and the first comes nearest."
    if not second.meets_limits:
        return "Only the first meets the limits."
    for field, spell, what in (
        _MEASURES.get(result.objective, _ROOM),
        *[_ROOM] * (first.gpus == second.gpus),
    ):
        ours, theirs = (figure(getattr(each, field), spell).text for each in (first, second))
        if ours != theirs:
            return f"The first leads in {what}: {ours}, against {theirs} for the next."
    return "The first two tie."


def _curves(result: ServingResult) -> Iterator[Section]:
    key, title, limit = "tpot_ms", "Time for each output token", result.max_tpot_ms
    if result.layouts[0].tpot_ms is None:
        key, title, limit = "ttft_ms", "Time to the first token", result.max_ttft_ms
    series, highest = [], 0.0
    for row, colour in zip(result.layouts, cycle(SERIES)):
        name, points = f"{row.target}, {_layout(row)}", []
        for each in row.curve:
            ms, served = getattr(each, key) or 0, each.output_tokens_per_s_per_gpu
            tip = f"{name}\n{each.concurrency:,} in flight\n{duration(ms)}, {amount(served)} tokens a second"
            points.append(Point(ms, served, tip))
            highest = max(highest, served)
        series += [Series(name, colour, "line with dots", points)] * bool(points)
    if series:
        guide = [Series("limit", "grey", "guide", [Point(limit, 0), Point(limit, highest)])] if limit else []
        chart = Chart(
            Axis(title, duration), Axis("Tokens a second for each GPU", amount), [*guide, *series[::-1]]
        )
        yield Section(
            "Throughput against latency", ["estimated"], [chart], "Means, with ever more requests in flight."
        )


def _batch(best: ServedLayout) -> Iterator[Section]:
    parts = [
        (best.decode_time.get(key), name, colour)
        for (key, name), colour in zip(BATCH_PARTS.items(), _PART_COLOURS, strict=True)
    ]

    def row(part: tuple[float | None, str, str]) -> Row:
        return {"Part": part[1], "": bar(part[0], part[2]), "Time": figure(part[0], duration)}

    if shown := sorted((part for part in parts if part[0]), key=lambda part: -(part[0] or 0)):
        caption = (
            "The time for each token also holds the host's work, and waits for batches with prefill chunks, which are "
            f"{share(best.prefill_share)} of the GPUs' work."
        )
        yield Section(
            "The GPU's time for a decoding batch", ["estimated"], [Table(shown, row)], caption, False
        )


def _memory(best: ServedLayout) -> Section:
    parts = [
        ("Weights", best.weight_bytes, "blue"),
        ("Activations and buffers", best.working_bytes, "orange"),
        (f"KV cache, for {counted(best.kv_cache_requests, 'request')} in all", best.kv_cache_bytes, "purple"),
    ]
    table = Table(
        parts, lambda part: {"Part": part[0], "": bar(part[1], part[2]), "Size": figure(part[1], size)}
    )
    return Section("Memory of one GPU", ["estimated"], [table], wide=False)


def _launch(result: ServingResult, row: ServedLayout) -> str:
    setup = {
        f"sudo nvidia-smi --lock-gpu-clocks {row.clock_mhz or 0:.0f},{row.clock_mhz or 0:.0f}": row.clock_mhz,
        f"sudo nvidia-smi --power-limit {result.power_limit_w or 0:.0f}": result.power_limit_w,
    }
    lines = [line for line, applies in setup.items() if applies and not row.target.startswith("mi")]
    return "\n".join([*lines, wrapped(row.command or "")])


def _command(result: ServingResult, best: ServedLayout) -> Section:
    copies = f"Run {best.replicas:,} copies, each on its own GPUs, behind a router:"
    blocks: list[Block] = [Paragraph(copies)] if best.replicas > 1 else []
    title = f"Running {_layout(best)} on {best.gpus:,} × {best.target}"
    return Section(title, [], [*blocks, Code(_launch(result, best))])


def _layout(row: ServedLayout) -> str:
    degrees = {"TP": row.tp, "PP": row.pp, "DP": row.dp}
    text = " × ".join(f"{name} {count}" for name, count in degrees.items() if count > 1 or name == "TP")
    return joined(text, f"EP {row.ep}" * (row.ep > 1), f"{row.clock_mhz:,.0f} MHz" if row.clock_mhz else None)
