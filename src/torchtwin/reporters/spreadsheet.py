"""A scorecard as CSV."""

import csv
import io
import re

from msgspec.structs import asdict

from torchtwin.reporters.wording import printable
from torchtwin.results import CompareResult
from torchtwin.results.compare import Score

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def csv_text(result: CompareResult) -> str:
    """A row for each cell, with the names of the JSON keys."""
    rows = [_flat(score, result) for score in result.strategies]
    stream = io.StringIO()
    writer = csv.writer(stream)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    writer.writerow(map(_spreadsheet_cell, columns))
    writer.writerows([_spreadsheet_cell(row.get(column)) for column in columns] for row in rows)
    return stream.getvalue()


def _flat(score: Score, result: CompareResult) -> dict[str, object]:
    row: dict[str, object] = {}
    for key, value in asdict(score).items():
        if "_interval" in key:
            for end, bound in zip(("_low", "_high"), value or (None, None), strict=True):
                row[key.replace("_interval", end)] = bound
        elif key not in ("gate", "targets", "traits"):
            row[key] = value
    for key in ("loss_difference", "gradient_norm_difference", "reason"):
        row[f"gate_{key}"] = getattr(score.gate, key, None)
    row["on_frontier"] = row["weighted_score"] = None
    for each in result.comparisons:
        if (each.ranks, each.provenance, each.scaling) == (score.ranks, score.provenance, score.scaling):
            row["on_frontier"] = score.name in each.frontier
            places = each.ranking.places if each.ranking else []
            row["weighted_score"] = next((place.score for place in places if place.name == score.name), None)
    row |= {f"efficiency_on_{target.target}": target.efficiency for target in score.targets}
    return row | {f"trait_{name}": value for name, value in score.traits.items()}


def _spreadsheet_cell(value: object) -> object:
    """A spreadsheet runs text that begins like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    return "'" * bool(_FORMULA.match(value)) + printable(value)
