"""What the terminal says of a result, as blocks. Pages take their words from it, so the two always agree."""

import io
from dataclasses import dataclass
from itertools import islice

from rich import table as rich_table
from rich.console import Console, RenderableType
from rich.text import Text

from torchtwin.reporters import terminal
from torchtwin.reporters.html.blocks import Block, Facts, Paragraph, code, table
from torchtwin.results.base import Result

_MOST_BLOCKS = 200
_SPARKLINE = "▁▂▃▄▅▆▇█ "


@dataclass(frozen=True)
class Printed:
    answer: str
    facts: Facts | None
    rest: list[Block]


def printed(result: Result) -> Printed:
    blocks = [_block(each) for each in islice(terminal.render(result), _MOST_BLOCKS)]
    first = blocks[0] if blocks else None
    answer = first.text if isinstance(first, Paragraph) else ""
    rest = blocks[1:] if answer else blocks
    facts = next((block for block in rest if isinstance(block, Facts)), None)
    return Printed(answer, facts, [block for block in rest if block is not facts])


def _block(shown: RenderableType) -> Block:
    if isinstance(shown, Text):
        return Paragraph(shown.plain, strong=shown.style == "bold")
    if not isinstance(shown, rich_table.Table):
        return code(_plain(shown))
    rows = list(zip(*([_plain(cell) for cell in column.cells] for column in shown.columns), strict=True))
    if not shown.show_header and len(shown.columns) == 2:
        return Facts([(name, value.lstrip(_SPARKLINE)) for name, value in rows])
    to_the_left = [at for at, column in enumerate(shown.columns) if column.justify == "left"]
    headers = [_plain(column.header) for column in shown.columns]
    return table(headers, rows, text_columns=to_the_left, folded_to=len(rows))


def _plain(shown: RenderableType) -> str:
    if isinstance(shown, str | Text):
        return str(shown)
    text = io.StringIO()
    Console(file=text, width=120, color_system=None, force_jupyter=False).print(shown)
    return text.getvalue().rstrip()
