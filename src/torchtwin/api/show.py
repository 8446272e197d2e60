"""`show`: what is in a twin or a trace, and what changed between two."""

from torchtwin.api.changes import changes_between
from torchtwin.api.inputs import protects_inputs
from torchtwin.api.summary import summary_fields
from torchtwin.errors import TorchtwinError
from torchtwin.formats.inputs import Inputs, read_inputs
from torchtwin.results import ShowResult
from torchtwin.results.step_view import StepView


@protects_inputs
def show(
    inputs: Inputs,
    *,
    against: Inputs | None = None,
    max_slowdown: float | None = None,
    max_memory_growth: float | None = None,
    rank: int | None = None,
    salvage: bool = False,
) -> ShowResult:
    """Sum up one step of one rank (the first, by default) by phase, operator and module.

    With `against`, the result is a `ChangeResult`, which also says how `inputs` differs from that earlier or
    other run. It misses its threshold if the step is over `max_slowdown` percent slower, or its peak memory
    over `max_memory_growth` percent larger.
    """
    for flag, limit in {"--max-slowdown": max_slowdown, "--max-memory-growth": max_memory_growth}.items():
        if limit is not None and against is None:
            raise TorchtwinError(f"{flag} needs something to compare with. Give --against INPUT.")
        if limit is not None and not limit >= 0:
            raise TorchtwinError(f"{flag} cannot be {limit:g}. Give a percentage of 0 or more.")
    twin = read_inputs(inputs, salvage=salvage)
    if against is None:
        return ShowResult(**summary_fields(twin, rank)).showing(StepView(twin, rank))
    other = read_inputs(against, salvage=salvage)
    return changes_between(twin, other, rank, max_slowdown, max_memory_growth).showing(StepView(twin, rank))
