"""A scorecard as sentences and tables of plain text, for the terminal and for Markdown."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torchtwin.reporters.wording import UNKNOWN, counted, duration, share, size
from torchtwin.results.compare import CompareResult, Comparison, Interval, Ranking, Score

_NOTHING = "–"


class Grid(NamedTuple):
    headers: list[str]
    rows: list[list[str]]
    is_text: bool = False


Block = str | Grid
Columns = dict[str, Callable[[Score], str]]


class Section(NamedTuple):
    title: str
    blocks: list[Block]


def answer(result: CompareResult) -> str:
    failed = list(dict.fromkeys(s.name for s in result.strategies if s.equivalent is False))
    verdict = f" {_listed(failed)} {'fails' if len(failed) == 1 else 'fail'} the gate." if failed else ""
    if not result.comparisons:
        return f"No two strategies could be compared.{verdict}"
    largest = max(result.comparisons, key=lambda comparison: comparison.ranks)
    ranked = f", and {largest.ranking.places[0].name} ranks first by your weights" if largest.ranking else ""
    return f"At {counted(largest.ranks, 'rank')} ({largest.provenance}), {largest.fastest} is fastest{ranked}.{verdict}"


def sections(result: CompareResult) -> Iterator[Section]:
    for kind in dict.fromkeys((score.provenance, score.scaling) for score in result.strategies):
        scores = [score for score in result.strategies if (score.provenance, score.scaling) == kind]
        devices = " and ".join(dict.fromkeys(score.device for score in scores if score.device))
        ran = [score for score in scores if not score.error]
        blocks: list[Block] = [_grid(scores, _SPEED), *([_grid(ran, _COSTS)] if ran else [])]
        for comparison in result.comparisons:
            if (comparison.provenance, comparison.scaling) == kind:
                blocks += _sentences(comparison)
        yield Section(f"{kind[0].capitalize()}{devices and ' on '}{devices}, {kind[1]} scaling", blocks)
    yield _code_section(result)


def _grid(scores: Sequence[Score], columns: Columns) -> Grid:
    """Without the columns that are unknown throughout."""
    cells = {
        header: [show(score).replace(UNKNOWN, _NOTHING) for score in scores]
        for header, show in columns.items()
    }
    shown = {header: column for header, column in cells.items() if set(column) != {_NOTHING}}
    rows = zip([score.name for score in scores], *shown.values(), strict=True)
    return Grid(["strategy", *shown], [list(row) for row in rows])


def _code_section(result: CompareResult) -> Section:
    scores = list({score.name: score for score in result.strategies}.values())
    blocks: list[Block] = []
    if result.code_divergence == 0:
        blocks.append("All the strategies run the same code, and differ only in their commands.")
    else:
        blocks.append(_grid(scores, _CODE))
        blocks.append(
            f"The mean divergence between strategies is {_figure(result.code_divergence)}. "
            f"Complexity is by complexipy {result.complexipy_version}."
        )
    if traits := list(dict.fromkeys(trait for score in scores for trait in score.traits)):
        rows = [
            [score.name, *(_word(score.traits.get(trait)) for trait in traits)]
            for score in scores
            if score.traits
        ]
        blocks.append(
            Grid(["declared traits", *(trait.replace("_", " ") for trait in traits)], rows, is_text=True)
        )
    return Section("Code", blocks)


def _sentences(comparison: Comparison) -> Iterator[str]:
    beaten = "".join(f" {winner} beats {loser} outright." for loser, winner in comparison.beaten_by.items())
    unbeaten = _listed(comparison.frontier, "or")
    yield f"At {counted(comparison.ranks, 'rank')}, nothing beats {unbeaten} outright.{beaten}"
    if ranking := comparison.ranking:
        order = ", ".join(f"{place.name} {place.score:.2f}" for place in ranking.places)
        yield f"By your weights: {order}. {firmness(ranking)}"


def firmness(ranking: Ranking) -> str:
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


def _word(value: bool | str | None) -> str:
    return _NOTHING if value is None else value if isinstance(value, str) else "yes" if value else "no"


def _figure(value: float | None, form: str = ".2f", unit: str = "") -> str:
    return UNKNOWN if value is None else f"{value:{form}}{unit}"


def _span(interval: Interval | None, form: str) -> str:
    return f" ({interval[0]:{form}}–{interval[1]:{form}})" if interval else ""


def _gate(score: Score) -> str:
    return "error" if score.error else {True: "pass", False: "FAIL", None: "unchecked"}[score.equivalent]


def _step(score: Score) -> str:
    if not (score.step_ms and score.step_interval_ms):
        return duration(score.step_ms)
    return f"{duration(score.step_ms)} ±{max(abs(end / score.step_ms - 1) for end in score.step_interval_ms):.0%}"


_SPEED: Columns = {
    "ranks": lambda score: f"{score.ranks:,}",
    "gate": _gate,
    "step": _step,
    "speedup": lambda score: _figure(score.speedup) + _span(score.speedup_interval, ".2f"),
    "efficiency": lambda score: _figure(score.efficiency, ".0%") + _span(score.efficiency_interval, ".0%"),
    "serial": lambda score: _figure(score.serial_fraction, ".3f"),
    "samples/s": lambda score: _figure(score.samples_per_s, ",.1f"),
    "MFU": lambda score: share(score.model_flop_utilization),
    "HFU": lambda score: share(score.hardware_flop_utilization),
}
_COSTS: Columns = {
    "ranks": _SPEED["ranks"],
    "memory": lambda score: size(score.peak_memory_bytes) + (" (no fit)" if score.fits is False else ""),
    "exposed": lambda score: share(score.exposed_communication_share),
    "sent": lambda score: size(score.sent_bytes),
    "bubble": lambda score: share(score.pipeline_bubble_share),
    "balance": lambda score: _figure(score.load_balance),
    "J/sample": lambda score: _figure(score.energy_per_sample_j, ".3g"),
    "J/step": lambda score: _figure(None if score.batch else score.energy_j, ",.1f"),
    "cost/sample": lambda score: _figure(score.cost_per_sample, ".3g"),
    "cost/step": lambda score: _figure(None if score.batch else score.cost_per_step, ".3g"),
    "portability (est.)": lambda score: _figure(score.portability),
}
_CODE: Columns = {
    "lines added": lambda score: _figure(score.lines_added, ","),
    "removed": lambda score: _figure(score.lines_removed, ","),
    "model changed": lambda score: _word(score.model_code_changed),
    "divergence": lambda score: _figure(score.code_divergence),
    "complexity": lambda score: _figure(score.cognitive_complexity, ","),
}
