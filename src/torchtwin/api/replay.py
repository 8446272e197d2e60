"""`replay`: run a twin or a trace on this machine."""

import os
from collections.abc import Mapping, Sequence

from torchtwin.api.exhibits import with_recording
from torchtwin.api.sources import load_part
from torchtwin.api.suite import score_suite
from torchtwin.errors import TorchtwinError
from torchtwin.files import PathLike
from torchtwin.formats.inputs import Inputs
from torchtwin.hardware.cluster_files import load_cluster
from torchtwin.replayer.cohort import step_index
from torchtwin.replayer.options import ReplayOptions
from torchtwin.results.replay import ReplayResult
from torchtwin.results.suite import SuiteResult
from torchtwin.selection.suite import is_suite
from torchtwin.twin.retyping import parse_swaps
from torchtwin.twin.slicing import Part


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
    cluster: PathLike | None = None,
    each_op: bool = False,
    salvage: bool = False,
) -> ReplayResult | SuiteResult:
    """Run one step again and again on made-up values, and time it.

    Several ranks replay together, unless `rank` picks one, or `cluster` emulates the others around it.
    A suite from `fleet` gives a `SuiteResult`, with one rank of each job replayed.
    """
    if min(threads or 1, iterations or 1) < 1 or 0 in (threads, iterations):
        raise TorchtwinError(f"threads and iterations must be 1 or more, not {threads} and {iterations}.")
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
    network = None if cluster is None else load_cluster(cluster)

    def replay_one(source: Inputs, together: bool) -> ReplayResult:
        twin = load_part(source, Part(only, ops, phase), salvage=salvage)
        chosen = twin.rank(rank)
        # Imported only now, so that bad input is refused without waiting for torch.
        if network is not None:
            from torchtwin.replayer.scaled_down import replay_among_emulated

            result = replay_among_emulated(twin, chosen, network, options)
        elif together and len(twin.ranks) > 1:
            from torchtwin.replayer.ranks import replay_together

            result = replay_together(twin, options)
        else:
            from torchtwin.replayer.single import replay_step

            result = replay_step(chosen.steps[step_index(twin, chosen, step)], twin.environment, options)
        result.warnings[:0] = twin.notes
        return with_recording(result, twin, rank, step)

    paths = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    if len(paths) == 1 and is_suite(paths[0]):
        return score_suite(paths[0], lambda path: replay_one(path, together=False))
    return replay_one(inputs, together=rank is None)
