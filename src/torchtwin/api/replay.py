"""`replay`: run a twin or a trace on this machine."""

import os
from collections.abc import Mapping, Sequence

from torchtwin.api.arguments import at_least, listed
from torchtwin.api.busy import says_if_busy
from torchtwin.api.inputs import protects_inputs
from torchtwin.api.sources import load_part
from torchtwin.api.suite import score_suite
from torchtwin.files import PathLike
from torchtwin.files.ledger import note_input
from torchtwin.formats.inputs import Inputs
from torchtwin.hardware.cluster_files import load_cluster
from torchtwin.replayer.isolation import one_step_of, perform_apart
from torchtwin.replayer.options import ReplayOptions, Task
from torchtwin.results import ReplayResult, SuiteResult
from torchtwin.results.step_view import StepView
from torchtwin.selection.suite import is_suite
from torchtwin.twin.passes import Part, PhaseName, parse_swaps


@says_if_busy
@protects_inputs
def replay(
    inputs: Inputs,
    *,
    device: str | None = None,
    threads: int | None = None,
    iterations: int | None = None,
    only: str | None = None,
    ops: str | None = None,
    phase: PhaseName | None = None,
    without: str | None = None,
    host: bool = True,
    compile: bool = False,
    imports: PathLike | Sequence[PathLike] = (),
    dtypes: Mapping[str, str] | None = None,
    step: int | None = None,
    rank: int | None = None,
    cluster: PathLike | None = None,
    each_op: bool = False,
    salvage: bool = False,
) -> ReplayResult | SuiteResult:
    """Run one step again and again on made-up values, and time it.

    Several ranks replay together, unless `rank` picks one, or `cluster` emulates the others around it.
    A suite from `fleet` gives a `SuiteResult`, with one rank of each job replayed.
    """
    at_least(1, threads=threads, iterations=iterations, step=step)
    options = ReplayOptions(
        device=device,
        threads=threads,
        iterations=iterations,
        host=host,
        compile=compile,
        imports=tuple(map(str, listed(imports))),
        dtypes=parse_swaps(dtypes or {}),
        step=step,
        each_op=each_op,
        without=without,
    )
    for module in options.imports:
        note_input(module)
    if cluster is not None:
        load_cluster(cluster)  # refused here, if it is bad, without waiting for torch

    def replay_one(source: Inputs, together: bool) -> ReplayResult:
        twin = load_part(source, Part(only, ops, phase), salvage=salvage)
        chosen = twin.rank(rank)
        if cluster is not None:
            task = Task("replay", options, chosen.rank, os.fspath(cluster))
            result = perform_apart(twin, task, ReplayResult)
        elif together and len(twin.ranks) > 1:
            from torchtwin.replayer.together import replay_together

            result = replay_together(twin, options)
        else:
            result = perform_apart(one_step_of(twin, chosen, step), Task("replay", options), ReplayResult)
        result.warnings[:0] = twin.notes
        return result.showing(StepView(twin, rank, step))

    paths: list[PathLike] = listed(inputs)
    if len(paths) == 1 and is_suite(paths[0]):
        return score_suite(paths[0], lambda path: replay_one(path, together=False))
    return replay_one(paths, together=rank is None)
