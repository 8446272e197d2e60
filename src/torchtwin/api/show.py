"""`show`: what is in a twin or a trace."""

from torchtwin.api.overview import overview
from torchtwin.formats.inputs import Inputs, read_inputs
from torchtwin.results.show import ShowResult


def show(inputs: Inputs, *, rank: int | None = None, salvage: bool = False) -> ShowResult:
    """Sum up one step of one rank (the first, by default) by phase, operator and module."""
    return ShowResult(**overview(read_inputs(inputs, salvage=salvage), rank))
