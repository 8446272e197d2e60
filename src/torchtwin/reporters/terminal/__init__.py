"""Results as text. `results/NAME.py` is shown by `render` in the module NAME of this package."""

from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING

from torchtwin.results.base import Result

if TYPE_CHECKING:
    from rich.console import RenderableType


def render(result: Result) -> Iterable["RenderableType"]:
    reporter = import_module(f"{__name__}.{type(result).__module__.rpartition('.')[2]}")
    blocks: Iterable[RenderableType] = reporter.render(result)
    return blocks
