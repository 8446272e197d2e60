"""A table of ranks, recorded or predicted, which names the slowest and the fullest."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from torchtwin.reporters.document import Block, Legend, Paragraph, Row, Section, Table, known, stacked_bar
from torchtwin.reporters.wording import duration, joined, ranks_text, size
from torchtwin.results import ShowResult
from torchtwin.results.base import Provenance
from torchtwin.results.estimate_cluster import RankEstimate
from torchtwin.results.replay import RankTime
from torchtwin.results.show import RankSummary
from torchtwin.results.step_view import spread

T = TypeVar("T", RankSummary, RankEstimate, RankTime)

_SHOWN = 12
_RECORDED_PARTS = [("compute", "blue"), ("communication", "orange")]


def ranks_section(
    rows: Sequence[T],
    cells: Callable[[T], Row],
    pace: tuple[str, Callable[[T], float | None]],
    provenance: Provenance,
    caption: str = "",
    legend: Legend = (),
) -> Section:
    """`pace` is what makes a rank the slowest: its name, and its milliseconds."""
    extremes = {
        "slowest": (*_most(rows, pace[1], duration), pace[0]),
        "fullest": (*_most(rows, lambda row: row.peak_memory_bytes, size), "of tensors at its peak"),
    }
    sentences, marks, seen = [], defaultdict[int, list[str]](list), set(spread(len(rows), _SHOWN - 2))
    for word, (places, amount, what) in extremes.items():
        if len(places) == len(rows):
            sentences.append(f"No rank is the {word}: each has {amount} {what}.")
        elif places:
            ranks = sorted(rank for at in places for rank in _ranks(rows[at]))
            sentences.append(
                f"The {word} {'are' if ranks[1:] else 'is'} {ranks_text(ranks)}, with {amount} {what}."
            )
            seen.add(places[0])
            for at in places:
                marks[at].append(word)

    def row(at: int) -> Row:
        memory, note = known(rows[at].peak_memory_bytes, size), joined(*marks[at]) or None
        return {
            "Ranks": ranks_text(_ranks(rows[at])),
            **cells(rows[at]),
            "Peak tensors": memory,
            "Note": note,
        }

    # Of many, only the first are seen at once: the extremes, and an even spread.
    order = sorted(range(len(rows)), key=lambda at: len(rows) > _SHOWN and at not in seen)
    blocks: list[Block] = [Paragraph(" ".join(sentences), strong=True)] if sentences else []
    return Section("Ranks", [provenance], [*blocks, Table(order, row, shown=_SHOWN, legend=legend)], caption)


def _ranks(row: T) -> list[int]:
    return [row.rank] if isinstance(row, RankTime) else row.ranks


def _most(
    rows: Sequence[T], measure: Callable[[T], float | None], spell: Callable[[float], str]
) -> tuple[list[int], str]:
    """The places of those that cannot be told from the largest, as they are printed."""
    values = [(value, at) for at, row in enumerate(rows) if (value := measure(row)) is not None]
    amount = spell(max((value for value, _ in values), default=0))
    return [at for value, at in values if spell(value) == amount], amount


def absent_ranks(held: int, world_size: int) -> str:
    return f"The input has {held:,} of the job's {world_size:,} ranks." * (held < world_size)


def recorded_ranks(result: ShowResult) -> Iterator[Section]:
    def cells(each: RankSummary) -> Row:
        parts = (each.compute_ms or 0, each.communication_ms or 0)
        return {
            "": stacked_bar(parts, _RECORDED_PARTS, duration) if any(parts) else None,
            "Step": known(each.step_ms, duration),
            "Compute": known(each.compute_ms, duration),
            "Communication and waiting": known(each.communication_ms, duration),
        }

    if rows := result.by_rank:
        is_timed = any(each.compute_ms for each in rows)
        caption = absent_ranks(
            result.ranks, result.world_size
        ) + " A rank that communicates least is the one that the others wait for." * any(
            each.communication_ms for each in rows
        )
        pace = "for its step", lambda each: each.step_ms
        yield ranks_section(
            rows,
            cells,
            pace,
            "measured" if is_timed else "estimated",
            caption.strip(),
            _RECORDED_PARTS * is_timed,
        )
