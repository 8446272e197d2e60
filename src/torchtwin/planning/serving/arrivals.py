"""A CSV file of requests: when each came, and its lengths."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

import numpy as np

from torchtwin.errors import InputError
from torchtwin.files import PathLike
from torchtwin.files.text import read_text, shown, unpasted
from torchtwin.files.units import UnitError, parse_count, parse_number
from torchtwin.planning.serving.loads import LONGEST_REQUEST, Requests

# With the names that Azure's, BurstGPT's, Mooncake's and Vidur's published traces have.
_LENGTH = r"_?(len|length|tokens|token_count|size)?(_tokens)?"
_COLUMNS = {
    "arrival_s": r"(arrival|arrived|arrival_?time|arrived_at|time|timestamp|start|start_time|offset)(_(?P<unit>\w+))?",
    "input_len": rf"isl|(num_)?(input|prompt|prefill|context|request){_LENGTH}",
    "output_len": rf"osl|(num_)?(output|completion|decode|generated|response){_LENGTH}",
}
_EXAMPLE = f"Its first row must name three columns, as in {','.join(_COLUMNS)}."
_DECIMAL_COMMA = re.compile(r"\s*([\d.]+,(\d\d?|\d{4,})|0,\d+)\s*")
_TIME_OF_DAY = re.compile(r"(\d+):([0-5]\d):([0-5]\d(\.\d+)?)")
_LATEST_EPOCH_S = 1e11
_MOST_MIB = 1024


def read_arrivals(path: PathLike, hit_rate: float = 0.0) -> Requests:
    """Rows may come in any order, and other columns are passed over."""
    text = unpasted(read_text(path, "a file of arrivals", _MOST_MIB))
    delimiter, rows = _rows(path, text)
    _, header = next(rows, (0, []))
    places, unit_s = _columns(path, header)
    lines, columns = [], list[list[str]]([] for _ in places)
    for line, row in rows:
        if len(row) <= max(places) or any(map(str.strip, row[len(header) :])):
            raise InputError(
                f"{path}, row {line}: it has {len(row)} cells, and the first row has {len(header)}."
            )
        lines.append(line)
        for column, place in zip(columns, places, strict=True):
            column.append(row[place])
    if not lines:
        raise InputError(f"{path} has no requests below its first row.")

    def parsed(number: int, parse: Callable[[str], float]) -> list[float]:
        values = []
        for line, cell in zip(lines, columns[number], strict=True):
            try:
                values.append(parse(cell))
            except UnitError as error:
                raise InputError(
                    f"{path}, row {line}, column {shown(header[places[number]])}: {error}"
                ) from None
        return values

    has_commas = delimiter == ";" or any(map(_DECIMAL_COMMA.fullmatch, columns[0]))
    is_clock = ":" in columns[0][0]
    times = np.array(parsed(0, lambda cell: _moment(cell) if is_clock else _number(cell, has_commas)))
    if unit_s is None and not is_clock and times.min() > _LATEST_EPOCH_S:  # Since 1970, in a smaller unit.
        unit_s = 1000.0 ** -math.ceil(math.log(times.min() / _LATEST_EPOCH_S, 1000))
    order = np.argsort(times, kind="stable")
    prompts, outputs = (np.array(parsed(number, _length), np.int64)[order] for number in (1, 2))
    arrivals_s = (times[order] - times.min()) * (1 if is_clock else unit_s or 1)
    if arrivals_s[-1] > 400 * 86400:
        raise InputError(
            f"{path}, row {lines[order[-1]]}: it comes {arrivals_s[-1] / 86400:,.0f} days after row {lines[order[0]]}. "
            "Check both, and name the column arrival_ms if it is in milliseconds."
        )
    return Requests(prompts, outputs, arrivals_s, hit_rate=hit_rate)


def _rows(path: PathLike, text: str) -> tuple[str, Iterator[tuple[int, list[str]]]]:
    """Those that hold anything, numbered as a spreadsheet does. Excel's "sep=" line is not one."""
    text = re.sub(r"\A\s*\"?sep=.\"?\n", "", text)
    first = re.search(r"^[^#\n]*\w.*", text, re.MULTILINE)
    delimiter = max(",;\t|", key=(first[0] if first else "").count)

    def numbered() -> Iterator[tuple[int, list[str]]]:
        number = 0
        try:
            for number, row in enumerate(
                csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True), 1
            ):
                if "".join(row).strip(" \t\x1a") and not row[0].startswith("#"):
                    yield number, row
        except csv.Error as error:
            raise InputError(f"{path}, row {number + 1}: it cannot be read as CSV ({error}).") from None

    return delimiter, numbered()


def _columns(path: PathLike, header: list[str]) -> tuple[list[int], float | None]:
    """Their places, and the seconds in the arrivals' unit if it is named."""
    names = ["_".join(re.findall(r"[^\W_]+", name.lower())) for name in header]
    places, unit_s = [], None
    for usual, pattern in _COLUMNS.items():
        found = {at: match for at, name in enumerate(names) if (match := re.fullmatch(pattern, name))}
        found = {at: match for at, match in found.items() if _unit_s(match.groupdict().get("unit") or "s")}
        if len(found) != 1:
            fault = f"both {' and '.join(shown(header[at]) for at in found)}" if found else "no column"
            raise InputError(f"{path} has {fault} for {usual}. {_EXAMPLE}")
        ((place, match),) = found.items()
        places.append(place)
        unit_s = _unit_s(unit) if (unit := match.groupdict().get("unit")) else unit_s
    return places, unit_s


def _unit_s(unit: str) -> float | None:
    try:
        return parse_number(f"1 {unit}", "s")
    except UnitError:
        return None


def _length(cell: str) -> int:
    if cell.isascii() and cell.isdigit() and len(cell) < 8 and (count := int(cell)):
        return count
    return parse_count(re.sub(r"[.,]00?$", "", cell.strip()), most=LONGEST_REQUEST)


def _number(cell: str, has_commas: bool) -> float:
    if has_commas and "," in cell:
        cell = cell.replace(".", "").replace(",", ".")
    if len(cell) < 24 and cell.isascii() and cell.replace(".", "", 1).isdigit():
        return float(cell)
    return parse_number(cell)


def _moment(cell: str) -> float:
    if clock := _TIME_OF_DAY.fullmatch(cell := cell.strip().replace(",", ".")):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3])
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        raise UnitError(f"{shown(cell)} is not a time such as 2025-03-14 18:15:46.68 or 18:15:46.") from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
