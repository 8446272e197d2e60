"""A document of headings, sentences and tables as Markdown."""

import re
from collections.abc import Iterable, Sequence

from torchtwin.reporters.document import Document, Headline, Paragraph, Section, Table, in_print
from torchtwin.reporters.wording import code_spans, printable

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
            parts.append("# " * isinstance(block, Headline) + _sentence(block.text))
    if warnings:
        parts += ["## Warnings", "\n".join(f"- {_sentence(warning)}" for warning in warnings)]
    return "\n\n".join(parts) + "\n"


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(_escaped, cells))} |"


def _sentence(text: str) -> str:
    pieces = code_spans(_one_line(text))
    return "".join(f"`{piece}`" if is_code else _plain(piece) for piece, is_code in pieces)


def _escaped(text: str) -> str:
    return _plain(_one_line(text))


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


def _plain(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text).translate(_ENTITIES)
