"""Columns of a CSV file, as spreadsheets save one in any locale."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from typing import NamedTuple, TypeVar

from torchtwin.errors import InputError
from torchtwin.files import PathLike
from torchtwin.files.text import read_text, shown, unpasted
from torchtwin.files.units import UnitError, parse_count, parse_number

T = TypeVar("T")

_MOST_MIB, _MOST_TITLE_ROWS = 1024, 50
_DECIMAL_COMMA = re.compile(r"\s*([\d.]+,(\d\d?|\d{4,})|0,\d+)\s*")
_CLOCK = re.compile(r"(?:(.*?),? +)?(\d+):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))? ?([ap]m)?", re.IGNORECASE)
_DATES = (
    "%Y %m %d",
    "%d %m %Y",
    "%m %d %Y",
    "%d %m %y",
    "%m %d %y",
    "%d %b %Y",
    "%d %b %y",
    "%b %d %Y",
    "%d %B %Y",
    "%B %d %Y",
)


class Column(NamedTuple):
    path: PathLike
    title: str
    rows: list[int]
    """As a spreadsheet numbers them."""
    cells: list[str]
    has_semicolons: bool

    def error(self, at: int, text: str) -> InputError:
        return InputError(f"{self.path}, row {self.rows[at]}, column {shown(self.title)}: {text}")

    def parsed(self, parse: Callable[[str], T]) -> list[T]:
        values: list[T] = []
        try:
            values.extend(map(parse, self.cells))
        except UnitError as error:
            raise self.error(len(values), str(error)) from None
        return values

    def counts(self, most: int) -> list[int]:
        def parse(cell: str) -> int:
            if cell.isascii() and cell.isdigit() and len(cell) < 16 and 1 <= (count := int(cell)) <= most:
                return count
            return parse_count(re.sub(r"[.,]00?$", "", cell.strip()), most=most)

        return self.parsed(parse)

    def numbers(self, unit: str) -> list[float]:
        has_commas = self.has_semicolons or any(map(_DECIMAL_COMMA.fullmatch, self.cells))

        def parse(cell: str) -> float:
            cell = cell.replace(".", "").replace(",", ".") if has_commas and "," in cell else cell
            is_plain = len(cell) < 24 and cell.isascii() and cell.replace(".", "", 1).isdigit()
            return float(cell) if is_plain else parse_number(cell, unit)

        return self.parsed(parse)

    def moments_s(self) -> list[float]:
        """From any start. A date may have its day or its month first, as long as that changes nothing or is clear."""
        parts = self.parsed(_date_and_seconds)
        dates = list(dict.fromkeys(date for date, _ in parts))
        readings, furthest = set(), 0
        for form in _DATES:
            days: list[int] = []
            with suppress(ValueError):
                for date in dates:
                    words = " ".join(re.findall(r"\w+", date))
                    days.append(datetime.strptime(words, form).toordinal() if any(dates) else 0)
                readings.add(tuple(day - days[0] for day in days))
            furthest = max(furthest, len(days))
        if len(readings) != 1:
            at = next(at for at, (date, _) in enumerate(parts) if date == dates[1 if readings else furthest])
            fault = "could have its day or its month first" if readings else "has no date like those above it"
            raise self.error(at, f"{shown(self.cells[at])} {fault}. Write it like 2025-03-14 18:15:46.")
        offsets = dict(zip(dates, readings.pop(), strict=True))
        return [offsets[date] * 86400 + seconds for date, seconds in parts]


def read_columns(path: PathLike, what: str, patterns: Mapping[str, str]) -> list[Column]:
    """`patterns` has each column's usual title, and a pattern for it in the form of `plain_title`.

    Other columns, empty rows and rows above the titles are passed over.
    """
    lines = io.StringIO(re.sub(r'\A"?sep=."?\n', "", unpasted(read_text(path, what, _MOST_MIB))))
    above = list(islice(lines, _MOST_TITLE_ROWS)) or [""]
    tried = [
        (
            number,
            delimiter,
            next(
                csv.reader([line[:65536].replace("\0", "")], delimiter=delimiter, skipinitialspace=True), []
            ),
        )
        for number, line in enumerate(above)
        for delimiter in ",;\t|"
    ]
    first, delimiter, titles = max(tried, key=lambda each: sum(map(bool, _places(each[2], patterns))))
    places = []
    for usual, found in zip(patterns, _places(titles, patterns), strict=True):
        if len(found) != 1:
            fault = f"both {' and '.join(shown(titles[at]) for at in found)}" if found else "no column"
            raise InputError(
                f"{path} has {fault} for {usual}. It needs a row of titles such as {','.join(patterns)}."
            )
        places += found
    lines.seek(0)
    for _ in range(first + 1):
        lines.readline()
    rows: list[int] = []
    columns = [Column(path, titles[place].strip(), rows, [], delimiter == ";") for place in places]
    for number, row in _filled(
        path, csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), first + 2
    ):
        if len(row) <= max(places) or "".join(row[len(titles) :]).strip():
            raise InputError(
                f"{path}, row {number}: it has {len(row)} cells, and there are {len(titles)} titles."
            )
        rows.append(number)
        for column, place in zip(columns, places, strict=True):
            column.cells.append(row[place])
    if not rows:
        raise InputError(f"{path} has no rows below its titles.")
    return columns


def plain_title(title: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", title.lower()))


def _places(titles: list[str], patterns: Mapping[str, str]) -> list[list[int]]:
    plain = list(map(plain_title, titles))
    return [[at for at, title in enumerate(plain) if re.fullmatch(each, title)] for each in patterns.values()]


def _filled(path: PathLike, rows: Iterator[list[str]], number: int) -> Iterator[tuple[int, list[str]]]:
    try:
        for row in rows:
            if "".join(row).strip(" \t\x1a"):
                yield number, row
            number += 1
    except csv.Error as error:
        raise InputError(f"{path}, row {number}: it cannot be read as CSV ({error}).") from None


def _date_and_seconds(cell: str) -> tuple[str, float]:
    if clock := _CLOCK.fullmatch(cell := cell.strip()):
        date, hours, minutes, seconds, half = clock.groups()
        hour = int(hours[:9]) % 12 + 12 * (half.lower() == "pm") if half else int(hours[:9])
        if date or seconds:  # Alone, 15:46 could be minutes or hours.
            return date or "", hour * 3600 + int(minutes) * 60 + float((seconds or "0").replace(",", "."))
    try:
        moment = datetime.fromisoformat(cell)
        moment = moment.astimezone(UTC) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        raise UnitError(f"{shown(cell)} is not a time such as 2025-03-14 18:15:46.68 or 18:15:46.") from None
    return (
        moment.date().isoformat(),
        moment.hour * 3600 + moment.minute * 60 + moment.second + moment.microsecond / 1e6,
    )
