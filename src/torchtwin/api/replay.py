"""`replay`: run a twin or a trace on this machine."""

from collections.abc import Mapping, Sequence

from torchtwin.formats.inputs import Inputs, read_inputs
from torchtwin.replayer.cohort import step_index
from torchtwin.replayer.options import ReplayOptions
from torchtwin.replayer.ranks import replay_together
from torchtwin.replayer.single import replay_step
from torchtwin.results.replay import ReplayResult
from torchtwin.twin.retyping import parse_swaps
from torchtwin.twin.slicing import Part, select


def replay(
    inputs: Inputs,
    *,
    device: str | None = None,
    threads: int | None = None,
    iterations: int | None = None,
    only: str | None = None,
    ops: str | None = None,
    phase: str | None = None,
    host: bool = True,
    compile: bool = False,
    imports: Sequence[str] = (),
    dtypes: Mapping[str, str] | None = None,
    step: int | None = None,
    rank: int | None = None,
    each_op: bool = False,
    salvage: bool = False,
) -> ReplayResult:
    """Run one step again and again on made-up values, and time it."""
    options = ReplayOptions(
        device=device,
        threads=threads,
        iterations=iterations,
        host=host,
        compile=compile,
        imports=tuple(imports),
        dtypes=parse_swaps(dtypes or {}),
        step=step,
        each_op=each_op,
    )
    twin = select(read_inputs(inputs, salvage=salvage), Part(only, ops, phase))
    if len(twin.ranks) > 1 and rank is None:
        result = replay_together(twin, options)
    else:
        chosen = twin.rank(rank)
        result = replay_step(chosen.steps[step_index(twin, chosen, step)], twin.environment, options)
    result.warnings[:0] = twin.notes
    return result
