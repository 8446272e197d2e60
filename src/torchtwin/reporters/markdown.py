"""A document of headings, sentences and tables as Markdown."""

import re
from collections.abc import Iterable, Sequence

from torchtwin.reporters.document import Document, Headline, Paragraph, Section, Table, in_print
from torchtwin.reporters.wording import printable

_MARKUP = re.compile(r"[\\`*\[\]|~#$]|(?<!\w)_|_(?!\w)|^[-+=]")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def markdown_text(document: Document, warnings: Sequence[str]) -> str:
    parts = []
    for block in in_print(document):
        if isinstance(block, Table):
            grid = block.grid(len(block.items))
            rule = "".join("---|" if at in grid.text_columns else "---:|" for at in range(len(grid.headers)))
            parts.append(
                "\n".join(
                    [_row(grid.headers), f"|{rule}", *(_row(cell.text for cell in row) for row in grid.rows)]
                )
            )
        elif isinstance(block, Section):
            parts.append(f"## {_escaped(block.title)}")
        elif isinstance(block, Headline | Paragraph):
            parts.append("# " * isinstance(block, Headline) + _escaped(block.text))
    if warnings:
        parts += ["## Warnings", "\n".join(f"- {_escaped(warning)}" for warning in warnings)]
    return "\n\n".join(parts) + "\n"


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(_escaped, cells))} |"


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(printable(text).split())).translate(_ENTITIES)
