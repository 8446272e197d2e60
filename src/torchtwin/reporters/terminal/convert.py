"""A conversion."""

from collections.abc import Iterator

from rich.console import RenderableType

from torchtwin.reporters.terminal.blocks import headline
from torchtwin.reporters.wording import counted
from torchtwin.results.convert import ConvertResult


def render(result: ConvertResult) -> Iterator[RenderableType]:
    first, *others = result.files
    where = first + (f" and {counted(len(others), 'more file')}" if others else "")
    what = f"{counted(result.ranks, 'rank')} of {counted(result.ops, 'operator')} a step"
    yield headline(f"Wrote {what} to {where} ({result.format}{', anonymous' * result.anonymous}).")
