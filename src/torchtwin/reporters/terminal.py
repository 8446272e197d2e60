"""A document as text for a terminal."""

from collections.abc import Iterable, Iterator

from rich import box
from rich import table as rich_table
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from torchtwin.reporters.document import (
    Block,
    Card,
    Code,
    Facts,
    Grid,
    Headline,
    Paragraph,
    Section,
    Table,
    in_print,
)
from torchtwin.reporters.wording import one_line, printable, shortened

_LONGEST_SENTENCE = 3000
_STYLES = {"added": "green", "removed": "red", "place": "dim", "good": "green", "bad": "red", "": "none"}


def render(blocks: Iterable[Block]) -> Iterator[RenderableType]:
    """Each is a paragraph."""
    title: list[RenderableType] = []
    for block in in_print(blocks):
        if isinstance(block, Section):
            title = [_line(block.title, "bold")]
        else:
            yield Group(*title, _drawn(block))
            title = []


def _drawn(block: Headline | Facts | Paragraph | Code | Card | Table) -> RenderableType:
    if isinstance(block, Headline):
        return _line(block.text, "bold")
    if isinstance(block, Paragraph):
        return Text(printable(block.text), "bold" * block.strong)
    if isinstance(block, Code):
        return Segments(
            Segment(f"{printable(line)}\n", Style.parse(_STYLES[role])) for line, role in block.lines
        )
    if isinstance(block, Card):
        source = f" ({block.provenance})" * (block.provenance == "estimated")
        title = _line(f"{block.place}  {block.title}  {block.figure}".rstrip() + source, "bold")
        return Group(title, Padding(Group(*render(block.blocks)), (0, 0, 0, 2), expand=False))
    if isinstance(block, Table):
        return _table(block.grid(block.shown))
    facts = rich_table.Table.grid(
        rich_table.Column(style="dim", no_wrap=True), rich_table.Column(overflow="fold"), padding=(0, 2)
    )
    for name, text in block.rows.items():
        facts.add_row(_line(name), _line(text))
    return facts


def _table(grid: Grid) -> RenderableType:
    table = rich_table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for at, header in enumerate(grid.headers):
        if at in grid.text_columns:
            is_unbroken = any(row[at].is_unbroken for row in grid.rows)
            table.add_column(_line(header), overflow="fold", no_wrap=is_unbroken)
        else:
            table.add_column(_line(header), justify="right", no_wrap=True)
    for row in grid.rows:
        table.add_row(*(_line(cell.text, _STYLES[cell.tone]) for cell in row))
    return Group(table, _line(f"and {grid.left_off:,} more, in --json", "dim")) if grid.left_off else table


def _line(text: str, style: str = "") -> Text:
    return Text(one_line(shortened(text, _LONGEST_SENTENCE)), style)
