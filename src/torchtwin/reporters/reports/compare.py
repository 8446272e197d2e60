"""`compare`: the scorecard of parallel strategies, and how each scales."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

from torchtwin.reporters.charts import Axis, Chart, Point, Series
from torchtwin.reporters.document import (
    Block,
    Cell,
    Document,
    Headline,
    KeyFigure,
    PageOnly,
    Paragraph,
    Row,
    Section,
    Table,
    Tabs,
    figure,
    known,
    prose,
)
from torchtwin.reporters.reports.colours import SERIES
from torchtwin.reporters.wording import UNKNOWN, band, counted, duration, joules, share, size, with_band
from torchtwin.results import CompareResult
from torchtwin.results.compare import Comparison, Ranking, Score

Spell = Callable[[float], str]
_TWO_PLACES: Spell = "{:.2f}".format
_YES_OR_NO = {True: "yes", False: "no", None: "unknown"}


class _Measure(NamedTuple):
    field: str
    spell: Spell
    best: Callable[[list[float]], float] | None = min
    interval: str = ""

    def cell(self, score: Score) -> Cell | None:
        if (value := getattr(score, self.field)) is None:
            return None
        ends = getattr(score, self.interval) if self.interval else None
        interval = f" ({self.spell(ends[0])}–{self.spell(ends[1])})" if ends and ends[0] != ends[1] else ""
        return Cell(self.spell(value) + interval, value)


_SPEED = {
    "Step": _Measure("step_ms", duration, min, "step_interval_ms"),
    "Speedup": _Measure("speedup", _TWO_PLACES, max, "speedup_interval"),
    "Efficiency": _Measure("efficiency", "{:.0%}".format, max, "efficiency_interval"),
}
_RATES = {
    "Serial fraction": _Measure("serial_fraction", "{:.3f}".format),
    "Samples/s": _Measure("samples_per_s", "{:,.1f}".format, max),
    "MFU": _Measure("model_flop_utilization", share, max),
    "HFU": _Measure("hardware_flop_utilization", share, None),
    "Exposed or waiting": _Measure("exposed_communication_share", share),
    "Bubble": _Measure("pipeline_bubble_share", share),
    "Load balance": _Measure("load_balance", _TWO_PLACES, max),
}
_COSTS = {
    "Peak tensors": _Measure("peak_memory_bytes", size),
    "Sent": _Measure("sent_bytes", size),
    "Energy/step, all GPUs": _Measure("energy_j", joules, None),
    "Energy/sample": _Measure("energy_per_sample_j", joules),
    "Cost/step": _Measure("cost_per_step", "{:.3g}".format, None),
    "Cost/sample": _Measure("cost_per_sample", "{:.3g}".format),
}
_CODE = {
    "Lines added": _Measure("lines_added", "{:,}".format),
    "Lines removed": _Measure("lines_removed", "{:,}".format),
    "Divergence": _Measure("code_divergence", _TWO_PLACES),
    "Complexity": _Measure("cognitive_complexity", "{:,}".format),
}


def compare(result: CompareResult) -> Document:
    yield Headline(_answer(result))
    for each in result.comparisons:
        yield KeyFigure(f"Fastest at {_name(each, result)}", each.fastest, each.provenance)
    largest_first = sorted(result.comparisons, key=lambda each: -each.ranks)
    if panels := {
        f"{_name(each, result)}, {each.provenance}": [_scorecard(each, result)] for each in largest_first
    }:
        sources = list(dict.fromkeys(each.provenance for each in result.comparisons))
        yield PageOnly(
            [
                Section(
                    "Scorecard",
                    sources,
                    [Tabs(panels)],
                    "The best of each row is in green. Brackets hold 95% intervals.",
                )
            ]
        )
    yield from _curves(result)
    for kind in dict.fromkeys((score.provenance, score.scaling) for score in result.strategies):
        scores = [score for score in result.strategies if (score.provenance, score.scaling) == kind]
        devices = " and ".join(dict.fromkeys(score.device for score in scores if score.device))
        ran = [score for score in scores if not score.error]
        blocks: list[Block] = [_table(scores, _SPEED), _table(ran, _RATES), _table(ran, _COSTS)]
        blocks += [
            Paragraph(text)
            for each in result.comparisons
            if (each.provenance, each.scaling) == kind
            for text in _sentences(each)
        ]
        yield Section(
            f"{kind[0].capitalize()}{devices and ' on '}{devices}, {kind[1]} scaling", [kind[0]], blocks
        )
    yield PageOnly([_gates(result)])
    portable = [score for score in result.strategies if score.targets]
    caption = "The step on each target, and how near it comes to the best strategy with as many ranks."
    yield Section("Portability", ["estimated"], [Table(portable, _on_targets, shown=len(portable))], caption)
    yield _code(result)


def _answer(result: CompareResult) -> str:
    failed = list(dict.fromkeys(s.name for s in result.strategies if s.equivalent is False))
    verdict = f"; {_listed(failed)} {'fails' if len(failed) == 1 else 'fail'} the gate" if failed else ""
    if not result.comparisons:
        return f"No two strategies could be compared{verdict}."
    largest = max(result.comparisons, key=lambda comparison: comparison.ranks)
    fastest = _taking_part(largest, result)[largest.fastest]
    step = duration(fastest.step_ms)
    if fastest.step_interval_ms:
        step += f" (95% interval: {band(*fastest.step_interval_ms, duration)})"
    elif fastest.step_band_ms:
        step = with_band(step, *fastest.step_band_ms, duration)
    ranked = f", and {largest.ranking.places[0].name} ranks first by your weights" if largest.ranking else ""
    where = f"{counted(largest.ranks, 'rank')} ({largest.provenance})"
    lead = (
        f"At {where}, {fastest.name} is fastest"
        if fastest.ranks == largest.ranks
        else f"Nothing at {where} is as fast as {fastest.name} on {counted(fastest.ranks, 'rank')}"
    )
    return f"{lead}, with a step of {step}{ranked}{verdict}."


def _name(comparison: Comparison, result: CompareResult) -> str:
    is_mixed = len({each.scaling for each in result.comparisons}) > 1
    return counted(comparison.ranks, "rank") + f" ({comparison.scaling})" * is_mixed


def _table(scores: list[Score], measures: Mapping[str, _Measure]) -> Table:
    def row(score: Score) -> Row:
        gate = "error" if score.error else {True: "pass", False: "FAIL", None: "unchecked"}[score.equivalent]
        return {
            "Strategy": score.name,
            "Ranks": figure(score.ranks),
            "Gate": gate if measures is _SPEED else None,
            **{title: measure.cell(score) for title, measure in measures.items()},
            "Fits": "no" if measures is _COSTS and score.fits is False else None,
        }

    return Table(scores, row, shown=len(scores))


def _taking_part(comparison: Comparison, result: CompareResult) -> dict[str, Score]:
    like = (comparison.ranks, comparison.scaling)
    taking_part = [
        s
        for s in result.strategies
        if s.provenance == comparison.provenance
        and (s.name == result.baseline or (s.ranks, s.scaling) == like)
    ]
    return {score.name: score for score in sorted(taking_part, key=lambda s: s.ranks == comparison.ranks)}


def _scorecard(comparison: Comparison, result: CompareResult) -> Table:
    """The strategies side by side, with a row for each measure."""
    scores = _taking_part(comparison, result)
    rivals = {*comparison.frontier, *comparison.beaten_by}
    rows: list[Row] = [
        {"": "Verdict", **{name: _verdict(score, comparison) for name, score in scores.items()}},
        {
            "": "Ranks and device",
            **{name: f"{score.ranks:,} × {score.device or UNKNOWN}" for name, score in scores.items()},
        },
    ]
    for title, measure in (_SPEED | _RATES | _COSTS | _CODE).items():
        cells = {name: cell for name, score in scores.items() if (cell := measure.cell(score))}
        values = {name: cell.value or 0 for name, cell in cells.items() if name in rivals}
        if measure.best and len(set(map(measure.spell, values.values()))) > 1:
            best = measure.spell(measure.best(list(values.values())))
            cells |= {
                name: cells[name]._replace(tone="good")
                for name, value in values.items()
                if measure.spell(value) == best
            }
        rows += [{"": title, **cells}] * bool(cells)
    return Table(rows, lambda row: row, shown=len(rows))


def _verdict(score: Score, comparison: Comparison) -> Cell:
    if score.name in comparison.frontier:
        return Cell("not beaten", tone="good")
    if score.name in comparison.beaten_by:
        return Cell(f"beaten by {comparison.beaten_by[score.name]}")
    if score.error or score.equivalent is False:
        return Cell("failed" if score.error else "not equivalent", tone="bad")
    return Cell("does not fit", tone="bad") if score.fits is False else Cell("not compared")


def _curves(result: CompareResult) -> Iterator[Section]:
    """A chart never joins figures of different provenance."""
    colours = dict(zip(dict.fromkeys(score.name for score in result.strategies), cycle(SERIES)))
    sound = [score for score in result.strategies if score.speedup and score.equivalent is not False]
    for provenance, scaling in dict.fromkeys((each.provenance, each.scaling) for each in result.comparisons):
        scores = [
            s
            for s in sound
            if s.provenance == provenance and (s.scaling == scaling or s.name == result.baseline)
        ]
        counts = sorted({score.ranks for score in scores})
        if len(counts) < 2:
            continue
        is_strong, series = scaling == "strong", []
        ideal = [Point(ranks, ranks / counts[0] if is_strong else 1) for ranks in counts]
        series.append(Series("", "ink", "guide", [*ideal[:-1], ideal[-1]._replace(label="ideal")]))
        for name, colour in colours.items():
            own = [
                s for s in scores if s.name == name or (s.name == result.baseline and s.ranks == counts[0])
            ]
            if name != result.baseline and any(score.name == name for score in own):
                series.append(
                    Series(name, colour, "line with dots", sorted(_dot(score, is_strong) for score in own))
                )
        y = Axis("Speedup", "{:g}×".format, "log") if is_strong else Axis("Efficiency", "{:.0%}".format)
        note = "Whiskers are 95% intervals." * any(score.speedup_interval for score in scores)
        chart = Chart(Axis("Ranks", scale="log", ticks=counts), y, series)
        yield Section(f"{scaling.capitalize()} scaling", [provenance], [chart], note, wide=False)


def _dot(score: Score, is_strong: bool) -> Point:
    tip = (
        f"{score.name} on {counted(score.ranks, 'rank')}{', which does not fit' * (score.fits is False)}\n"
        f"{duration(score.step_ms)}, a speedup of {score.speedup:.2f}×, {share(score.efficiency)} efficient"
    )
    if is_strong:
        return Point(score.ranks, score.speedup or 0, tip, interval=score.speedup_interval)
    return Point(score.ranks, score.efficiency or 0, tip, interval=score.efficiency_interval)


def _sentences(comparison: Comparison) -> Iterator[str]:
    beaten = "".join(f" {winner} beats {loser} outright." for loser, winner in comparison.beaten_by.items())
    unbeaten = _listed(comparison.frontier, "or")
    yield f"At {counted(comparison.ranks, 'rank')}, nothing beats {unbeaten} outright.{beaten}"
    if ranking := comparison.ranking:
        order = ", ".join(f"{place.name} {place.score:.2f}" for place in ranking.places)
        yield f"By your weights: {order}. {_firmness(ranking)}"


def _firmness(ranking: Ranking) -> str:
    winner = ranking.places[0].name
    if not ranking.flips:
        sentence = f"No change to one weight unseats {winner}."
    else:
        flip = ranking.flips[0]
        sentence = (
            f"{flip.winner} would lead if {flip.measure} weighed {flip.weight:.3g}, not "
            f"{ranking.weights[flip.measure]:g}. With all weights between half and double, {winner} stays first "
            f"{ranking.kept_share:.0%} of the time."
        )
    return sentence + (" Its lead is within the noise of the step times." if ranking.within_noise else "")


def _listed(names: Sequence[str], conjunction: str = "and") -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _gates(result: CompareResult) -> Section:
    rows: dict[tuple[str, str], Row] = {}
    for score in result.strategies:
        if score.error:
            failure = f"On {counted(score.ranks, 'rank')}, {score.provenance}: {score.error}"
            rows[score.name, failure] = {
                "Strategy": score.name,
                "Equivalent": Cell("failed", tone="bad"),
                "Why": prose(failure),
            }
        elif (gate := score.gate) and score.name != result.baseline:
            rows[score.name, gate.reason] = {
                "Strategy": score.name,
                "Equivalent": Cell(_YES_OR_NO[gate.equivalent], tone="good" if gate.equivalent else "bad"),
                "Why": prose(gate.reason),
                "Loss": known(gate.loss_difference, "{:.1e}".format),
                "Gradient norm": known(gate.gradient_norm_difference, "{:.1e}".format),
            }
    caption = (
        f"The largest relative difference from {result.baseline} in any step. "
        f"The tolerance is {result.tolerance:g}."
    )
    return Section(
        "Does each compute what the baseline does?",
        ["measured"],
        [Table(list(rows.values()), lambda row: row)],
        caption,
    )


def _on_targets(score: Score) -> Row:
    steps = {
        each.target: Cell(f"{duration(each.step_ms)} ({each.efficiency:.0%})", each.efficiency)
        if each.efficiency
        else Cell("does not fit" if each.fits is False else "does not run", 0, tone="bad")
        for each in score.targets
    }
    means = {
        "Harmonic mean": figure(score.portability, _TWO_PLACES),
        "Arithmetic mean": figure(score.portability_arithmetic, _TWO_PLACES),
    }
    return {
        "Strategy": score.name,
        "As it was": f"{score.provenance}, {score.scaling}",
        "Ranks": figure(score.ranks),
        **steps,
        **means,
    }


def _code(result: CompareResult) -> Section:
    def row(score: Score) -> Row:
        changed = None if score.model_code_changed is None else _YES_OR_NO[score.model_code_changed]
        return {
            "Strategy": score.name,
            **{title: measure.cell(score) for title, measure in _CODE.items()},
            "Model changed": changed,
        }

    def traits(score: Score) -> Row:
        declared = {
            name.replace("_", " "): each if isinstance(each, str) else _YES_OR_NO[each]
            for name, each in score.traits.items()
        }
        return {"Declared traits": score.name, **declared}

    scores = list({score.name: score for score in result.strategies}.values())
    blocks: list[Block] = [
        Paragraph("All the strategies run the same code, and differ only in their commands.")
    ]
    if result.code_divergence != 0:
        mean = figure(result.code_divergence, _TWO_PLACES).text
        summary = (
            f"The mean divergence between strategies is {mean}. "
            f"Complexity is by complexipy {result.complexipy_version}."
        )
        blocks = [Table(scores, row, shown=len(scores)), Paragraph(summary)]
    return Section(
        "Code", [], [*blocks, Table([score for score in scores if score.traits], traits, shown=len(scores))]
    )
