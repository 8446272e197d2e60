"""What a report is made of. The terminal, the page and Markdown each draw these.

Text is never markup, except that a sentence may put `code` between backticks.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from torchtwin.reporters.charts import Chart
from torchtwin.reporters.wording import UNKNOWN, shortened, wrapped
from torchtwin.results.base import Provenance

T = TypeVar("T")
Tone = Literal["", "good", "bad"]
Legend = Sequence[tuple[str, str]]
"""Names and colours."""


class Segment(NamedTuple):
    """Of a bar. Its length is in any unit: a table scales each column to its longest bar."""

    length: float
    colour: str = "blue"
    tip: str = ""


class Cell(NamedTuple):
    """A figure, which is set to the right; or bars, which only a page draws."""

    text: str = ""
    value: float | None = None
    """What it is sorted by."""
    bars: Sequence[Sequence[Segment]] = ()
    """One under another."""
    tone: Tone = ""
    is_text: bool = False
    is_unbroken: bool = False
    is_prose: bool = False
    """A sentence of ours, which may mark `code`."""
    command: str = ""
    """A page offers to copy it."""

    @property
    def needs_page(self) -> bool:
        return bool(self.bars or self.command)


Row = Mapping[str, Cell | str | None]
"""Each column's header, and its cell. A column is left out if it is None in every row."""


class Grid(NamedTuple):
    headers: list[str]
    rows: list[list[Cell]]
    text_columns: set[int]
    left_off: int


class Table:
    def __init__(
        self,
        items: Sequence[T],
        row: Callable[[T], Row],
        *,
        shown: int = 12,
        legend: Legend = (),
        is_searched: bool = False,
    ) -> None:
        """A terminal prints `shown` rows. A page folds the others away, and then has a filter, as it always has
        for a table that `is_searched`."""
        self.items: Sequence[Any] = items
        self.row: Callable[[Any], Row] = row
        self.shown, self.legend, self.is_searched = shown, legend, is_searched

    def grid(self, most_rows: int, *, on_page: bool = False) -> Grid:
        rows, columns = [self.row(each) for each in self.items[:most_rows]], {}
        for header in dict.fromkeys(header for row in rows for header in row):
            given = [row.get(header) for row in rows]
            cells = [
                each if isinstance(each, Cell) else Cell(each or "", is_text=bool(each)) for each in given
            ]
            if any(each is not None for each in given) and (
                on_page or not any(cell.needs_page for cell in cells)
            ):
                longest = max(
                    (sum(each.length for each in bar) for cell in cells for bar in cell.bars), default=0
                )
                columns[header] = [_fitted(cell, longest or 1) for cell in cells]
        text_columns = {
            at for at, cells in enumerate(columns.values()) if any(cell.is_text for cell in cells)
        }
        cells_by_row = list(map(list, zip(*columns.values(), strict=True)))
        return Grid(list(columns), cells_by_row, text_columns, len(self.items) - len(rows))


def _fitted(cell: Cell, longest: float) -> Cell:
    bars = [[each._replace(length=each.length / longest) for each in bar] for bar in cell.bars]
    return cell._replace(text=shortened(cell.text), bars=bars)


class Headline(NamedTuple):
    """The answer, in one sentence, with its error band if it has one. A report begins with it."""

    text: str


class KeyFigure(NamedTuple):
    """A page sets it large. It is left out if its text is UNKNOWN."""

    name: str
    text: str
    provenance: Provenance
    tone: Tone = ""

    def held_to(self, limit_percent: float | None, is_over: bool) -> "KeyFigure":
        if limit_percent is None:
            return self
        name = f"{self.name}: {'over' if is_over else 'within'} {limit_percent:g}%"
        return self._replace(name=name, tone="bad" if is_over else "good")


class Facts:
    def __init__(self, rows: Mapping[str, str | None]) -> None:
        """Empty ones are left out. One named "Code" is a line of the user's."""
        self.rows = {name: text for name, text in rows.items() if text}


class Paragraph(NamedTuple):
    text: str
    strong: bool = False
    on_page: bool = True


class Code(NamedTuple):
    """Never wrapped in a terminal, so that it can be pasted."""

    text: str
    is_diff: bool = False

    @property
    def lines(self) -> Iterator[tuple[str, str]]:
        """Each with its role in a diff."""
        for line in re.split(r"\r\n|\r|\n", self.text.removesuffix("\n")):
            role = {"+": "added", "-": "removed"}.get(line[:1], "")
            yield line, ("place" if line.startswith(("+++ ", "--- ", "@@")) else role) * self.is_diff


class Card(NamedTuple):
    title: str
    place: str
    blocks: Sequence["Block"]
    figure: str = ""
    provenance: Provenance | None = None


class Tabs(NamedTuple):
    """A terminal prints one panel after another, without their names."""

    panels: Mapping[str, Sequence["Block"]]


class Timeline(NamedTuple):
    packed: str
    legend: Legend


class Section(NamedTuple):
    """A terminal leaves out one that has nothing for it to print."""

    title: str
    provenance: Sequence[Provenance]
    blocks: Sequence["Block"]
    caption: str = ""
    """For the page alone."""
    wide: bool = True


class PageOnly(NamedTuple):
    """Given a generator, its work is not even done for a terminal."""

    blocks: Iterable["Block"]


Block = (
    Headline
    | KeyFigure
    | Facts
    | Paragraph
    | Code
    | Card
    | Table
    | Tabs
    | Chart
    | Timeline
    | Section
    | PageOnly
)
Document = Iterator[Block]


def figure(value: float | None, spell: Callable[[float], str] = "{:,.0f}".format, tone: Tone = "") -> Cell:
    return Cell(UNKNOWN) if value is None else Cell(spell(value), value, tone=tone)


def prose(text: str | None) -> Cell | None:
    return Cell(text, is_text=True, is_prose=True) if text else None


def copyable(command: str | None) -> Cell | None:
    return Cell(command=wrapped(command)) if command else None


def known(value: float | None, spell: Callable[[float], str] = "{:,.0f}".format) -> Cell | None:
    return None if value is None else figure(value, spell)


def difference(value: float, spell: Callable[[float], str], tone: Tone = "") -> Cell:
    return Cell(f"{'+' * (value > 0)}{spell(value)}" if value else "", value, tone=tone)


def bar(value: float | None, colour: str = "blue") -> Cell:
    return Cell(value=value, bars=[[Segment(value or 0, colour)]])


def paired_bars(values: Sequence[float], legend: Legend) -> Cell:
    return Cell(
        value=values[-1],
        bars=[[Segment(value, colour)] for value, (_, colour) in zip(values, legend, strict=True)],
    )


def stacked_bar(values: Sequence[float], legend: Legend, spell: Callable[[float], str]) -> Cell:
    parts = [
        Segment(value, colour, f"{name}: {spell(value)}")
        for value, (name, colour) in zip(values, legend, strict=True)
    ]
    return Cell(value=sum(values), bars=[parts])


def difference_bar(value: float, largest: float) -> Cell:
    """To the right of the middle for more, and to the left for less."""
    before, after = Segment(largest + min(value, 0), "clear"), Segment(largest - max(value, 0), "clear")
    return Cell(value=value, bars=[[before, Segment(abs(value), "orange" if value > 0 else "blue"), after]])


def in_print(
    blocks: Iterable[Block],
) -> Iterator[Headline | Facts | Paragraph | Code | Card | Table | Section]:
    """What text can show, in order. A section stands for its title alone, and its blocks follow it."""
    for block in blocks:
        if isinstance(block, Section):
            inside = list(in_print(block.blocks))
            yield from [block, *inside] * bool(inside)
        elif isinstance(block, Tabs):
            yield from in_print(each for panel in block.panels.values() for each in panel)
        elif isinstance(block, Headline | Facts | Paragraph | Code | Card | Table) and not is_empty(block):
            yield block


def is_empty(block: Block) -> bool:
    return (isinstance(block, Table) and not block.items) or (
        isinstance(block, KeyFigure) and block.text == UNKNOWN
    )
