"""Estimating all the ranks of a job on a cluster that is not here."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from torchtwin.api.arguments import listed
from torchtwin.api.prices import Prices, prices_of
from torchtwin.errors import Notice, TorchtwinError
from torchtwin.estimator import Job, Machine, Settings, Simulation, gpu_of, summarise
from torchtwin.estimator.other_paths import other_paths
from torchtwin.files import PathLike, atomic_file, check_output
from torchtwin.formats.inputs import Inputs, read_inputs
from torchtwin.hardware.cluster_files import load_cluster
from torchtwin.hardware.gpus import catalog
from torchtwin.results import ClusterEstimateResult
from torchtwin.results.bill import bill_for
from torchtwin.twin import Twin
from torchtwin.twin.tokens import tokens_per_step

_MOST_OPS_DRAWN = 400_000
_MOST_SLOWDOWN = 1000


class Run(NamedTuple):
    """What a user says of the training that a step belongs to."""

    batch: int | None = None
    seq: int | None = None
    tokens: int | None = None
    prices: Prices | None = None


def on_cluster(
    inputs: Inputs,
    cluster: PathLike,
    target: str | None,
    settings: Settings,
    stragglers: Mapping[int, float],
    run: Run,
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
    result = summarise(simulated, run.batch)
    _add_bill(result, twin, run, prices_of([(os.fspath(cluster), gpu)], run.prices)[0])
    result.warnings += other_paths(twin, [gpu])
    if timeline is not None:
        result.warnings += write_timeline(simulated, timeline, force)
        result.timeline = os.fspath(timeline)
    return result.showing(simulated.view())


def _add_bill(result: ClusterEstimateResult, twin: Twin, run: Run, price: float | None) -> None:
    if run.tokens is None and price is None:
        return
    result.tokens, result.tokens_per_step = run.tokens, tokens_per_step(twin, run.batch, run.seq)
    if run.tokens and not result.tokens_per_step:
        raise TorchtwinError(
            "--tokens needs the tokens of one step, and the input does not show them. Give --batch, the samples in a "
            "step over all ranks, and --seq, the tokens in each."
        )
    if price is not None and result.step_ms:
        result.cost_per_1000_steps = price * result.devices * result.step_ms / 3600
    if result.step_ms and result.tokens_per_step:
        bill = bill_for(
            run.tokens, price, result.devices, result.tokens_per_step, result.step_ms, result.energy_j
        )
        for name, value in bill._asdict().items():
            setattr(result, name, value)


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
