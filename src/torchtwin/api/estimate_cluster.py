"""Estimating all the ranks of a job on a cluster that is not here."""

import os
from collections.abc import Mapping

from torchtwin.api.arguments import listed
from torchtwin.errors import Notice, TorchtwinError
from torchtwin.estimator import Job, Machine, Settings, Simulation, gpu_of, summarise
from torchtwin.estimator.other_paths import other_paths
from torchtwin.files import PathLike, atomic_file, check_output
from torchtwin.formats.inputs import Inputs, read_inputs
from torchtwin.hardware.cluster_files import load_cluster
from torchtwin.hardware.gpus import catalog
from torchtwin.results import ClusterEstimateResult
from torchtwin.twin import Twin

_MOST_OPS_DRAWN = 400_000
_MOST_SLOWDOWN = 1000


def on_cluster(
    inputs: Inputs,
    cluster: PathLike,
    target: str | None,
    settings: Settings,
    stragglers: Mapping[int, float],
    batch: int | None,
    timeline: PathLike | None,
    force: bool,
    salvage: bool,
) -> ClusterEstimateResult:
    if timeline is not None:
        check_output(timeline, force=force, keep=[*listed(inputs), cluster, *listed(target)])
    described, twin = load_cluster(cluster), read_inputs(inputs, salvage=salvage)
    if not any(len(step.program) for step in twin.rank().steps):
        raise TorchtwinError("the input holds no operators, so there is nothing to estimate.")
    _check_stragglers(twin, stragglers)
    traced_on = (
        catalog.board_called(twin.environment.device_name) if len(twin.rank().steps[0].kernels) else None
    )
    gpu = gpu_of(described, target or described.target or traced_on)
    machine = Machine(described, gpu, settings, stragglers)
    simulated = Job(twin, machine).simulate()
    result = summarise(simulated, batch)
    result.warnings += other_paths(twin, [gpu])
    if timeline is not None:
        result.warnings += write_timeline(simulated, timeline, force)
        result.timeline = os.fspath(timeline)
    return result.showing(simulated.view())


def write_timeline(simulated: Simulation, path: PathLike, force: bool) -> list[Notice]:
    """Returns what to warn of."""
    from torchtwin.formats.perfetto import write_perfetto

    drawn, count = simulated.as_twin(_MOST_OPS_DRAWN), len(simulated.ranks)
    with atomic_file(path, force=force) as stream:
        write_perfetto(drawn, stream)
    if len(drawn.ranks) == count:
        return []
    return [
        Notice(
            "timeline-shortened",
            f"To keep the timeline small enough to open, it shows {len(drawn.ranks)} of the {count} ranks that differ.",
        )
    ]


def _check_stragglers(twin: Twin, stragglers: Mapping[int, float]) -> None:
    for rank, slowdown in stragglers.items():
        twin.rank(rank)
        if not 1 / _MOST_SLOWDOWN <= slowdown <= _MOST_SLOWDOWN:
            raise TorchtwinError(
                f"rank {rank} cannot take {slowdown:g} times as long. Give a factor such as 1.2, for 20% longer."
            )
