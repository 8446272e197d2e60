from collections.abc import Iterator

from rich.console import RenderableType

from torchtwin.reporters.scorecard import answer, sections
from torchtwin.reporters.terminal.blocks import headline, line, table
from torchtwin.results.compare import CompareResult


def render(result: CompareResult) -> Iterator[RenderableType]:
    yield headline(answer(result))
    for section in sections(result):
        yield headline(section.title)
        for block in section.blocks:
            if isinstance(block, str):
                yield line(block)
            else:
                text_columns = range(len(block.headers) if block.is_text else 1)
                yield table(block.headers, block.rows, text_columns=text_columns)
