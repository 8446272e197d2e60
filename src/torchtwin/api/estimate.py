"""Estimating a step on devices that are not here."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, overload

from msgspec.structs import replace

from torchtwin import progress
from torchtwin.api.arguments import at_least, target_names
from torchtwin.api.estimate_cluster import Run, on_cluster
from torchtwin.api.inputs import protects_inputs
from torchtwin.api.prices import Prices, prices_of
from torchtwin.errors import Notice, TorchtwinError
from torchtwin.estimator import (
    Settings,
    UnsuitableTargetError,
    estimate_on_cpu,
    estimate_on_gpu,
    for_cuda,
    self_check,
)
from torchtwin.estimator.memory import rival_steps
from torchtwin.estimator.other_paths import other_paths
from torchtwin.files import PathLike
from torchtwin.formats.inputs import Inputs, read_inputs
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.files import load_target
from torchtwin.hardware.gpus.target import Gpu, Target
from torchtwin.results import ClusterEstimateResult, EstimateResult
from torchtwin.results.estimate import TargetRow
from torchtwin.twin import Twin

Targets = PathLike | Sequence[PathLike]

_DEFAULT_SLOWDOWN_PERCENT = 5.0


@overload
def estimate(
    inputs: Inputs,
    target: Targets,
    *,
    clock: float | None = ...,
    power_limit: float | None = ...,
    host_us: float | None = ...,
    sweep: bool = ...,
    within: float | None = ...,
    prices: Prices | None = ...,
    rank: int | None = ...,
    salvage: bool = ...,
) -> EstimateResult: ...


@overload
def estimate(
    inputs: Inputs,
    target: PathLike | None = ...,
    *,
    cluster: PathLike,
    clock: float | None = ...,
    power_limit: float | None = ...,
    host_us: float | None = ...,
    stragglers: Mapping[int, float] | None = ...,
    batch: int | None = ...,
    seq: int | None = ...,
    tokens: int | None = ...,
    prices: Prices | None = ...,
    timeline: PathLike | None = ...,
    force: bool = ...,
    salvage: bool = ...,
) -> ClusterEstimateResult: ...


@protects_inputs
def estimate(
    inputs: Inputs,
    target: Targets | None = None,
    *,
    cluster: PathLike | None = None,
    clock: float | None = None,
    power_limit: float | None = None,
    host_us: float | None = None,
    sweep: bool = False,
    within: float | None = None,
    prices: Prices | None = None,
    rank: int | None = None,
    stragglers: Mapping[int, float] | None = None,
    batch: int | None = None,
    seq: int | None = None,
    tokens: int | None = None,
    timeline: PathLike | None = None,
    force: bool = False,
    salvage: bool = False,
) -> EstimateResult | ClusterEstimateResult:
    """Estimate a step's time, power, energy and memory: one rank's on a target, or all ranks' on a cluster.

    `target` is a name, a target file, "all", or several of those to compare. `clock` is in MHz, `power_limit`
    in watts, and `host_us` is the host's time for each operator. `sweep` finds the clock of least energy within
    `within` percent. `prices` gives what an hour of each target costs.

    `cluster` is a file or the name of a preset, whose GPU `target` replaces. `stragglers` says how many times as
    long the work of some ranks takes. `batch` is the samples in a step, for the throughput, and `seq` the tokens in
    each. `tokens` are those of the whole run, for its days, cost and energy. `timeline` is a Perfetto file to write.
    """
    at_least(0, rank=rank)
    at_least(1, batch=batch, seq=seq, tokens=tokens)
    names = _names(target)
    if cluster is not None:
        unwanted = {
            "sweep": sweep or None,
            "within": within,
            "rank": rank,
        }
        _refuse(unwanted, "is for one GPU, so it cannot go with --cluster")
        if len(names) > 1:
            raise TorchtwinError("a cluster has one kind of GPU. Give one --target at most with --cluster.")
        settings, gpu = Settings(clock, power_limit, host_us), names[0] if names else None
        run = Run(batch, seq, tokens, prices)
        return on_cluster(inputs, cluster, gpu, settings, stragglers or {}, run, timeline, force, salvage)
    if not names:
        raise TorchtwinError(
            "give --target NAME for one GPU, or --cluster FILE for all the ranks of a job. "
            "`torchtwin targets` lists the GPUs."
        )
    _refuse(
        {"straggler": stragglers or None, "batch": batch, "seq": seq, "tokens": tokens, "timeline": timeline},
        "needs --cluster",
    )
    if sweep and within is None:
        within = _DEFAULT_SLOWDOWN_PERCENT
    settings = Settings(clock, power_limit, host_us, within)
    targets = [load_target(name) for name in names]
    hourly = prices_of([(each.name, each) for each in targets], prices)
    targets = [replace(each, price_per_hour=price) for each, price in zip(targets, hourly, strict=True)]
    return _on_targets(read_inputs(inputs, salvage=salvage), rank, targets, settings)


def _on_targets(twin: Twin, rank: int | None, targets: list[Target], settings: Settings) -> EstimateResult:
    step = twin.rank(rank).typical_step
    if not len(step.program) and not len(step.kernels):
        raise TorchtwinError("the input holds no operators and no kernels, so there is nothing to estimate.")
    ported, number = cache(lambda step: for_cuda(twin, step)), twin.rank(rank).rank
    rivals = rival_steps(twin.ranks if rank is None else [twin.rank(rank)], step)

    def estimate_on(device: Target, first: bool) -> EstimateResult:
        if isinstance(device, Gpu):
            others = [(at, ported(each)) for at, each in rivals]
            return estimate_on_gpu(ported(step), device, settings, number, others, sizes_batch=first)
        if settings != Settings(host_us=settings.host_us):
            raise UnsuitableTargetError(f"{device.name} is a CPU, which has no clock or power limit to set.")
        check = self_check(ported(step))._asdict() if len(step.kernels) else {}
        return replace(estimate_on_cpu(twin, step, device, settings.host_us, number, rivals), **check)

    results: list[EstimateResult] = []
    refusals = []
    for done, device in enumerate(targets):
        try:
            with progress.stage("estimating each target", done, len(targets)):
                results.append(result := estimate_on(device, not results))
        except UnsuitableTargetError as refusal:
            refusals.append(refusal)
            continue
        if device.price_per_hour is not None and result.step_ms is not None:
            result.cost_per_1000_steps = device.price_per_hour * result.devices * result.step_ms / 3600
    if not results:
        raise refusals[0]
    first = results[0]
    first.targets = [_row(result) for result in results]
    first.warnings = [*twin.notes, *first.warnings, *_caveats(twin, first, rank)]
    first.warnings += other_paths(twin, targets)
    first.warnings += [Notice(each.code, f"Left out of the comparison: {each}") for each in refusals]
    if view := first.context.view:
        first.showing(dataclasses.replace(view, alike={0: [twin.rank(rank).rank]}))
    return first


def _names(given: Targets | None) -> list[str]:
    spelled = (catalog.boards() if name.lower() == "all" else [name] for name in target_names(given))
    return list(dict.fromkeys(name for names in spelled for name in names))


def _refuse(flags: Mapping[str, object], reason: str) -> None:
    for flag, value in flags.items():
        if value is not None:
            raise TorchtwinError(f"--{flag} {reason}.")


def _caveats(twin: Twin, result: EstimateResult, rank: int | None) -> list[Notice]:
    caveats = []
    if count := sum(row.count for row in result.skipped):
        caveats.append(
            Notice(
                "no-network", f"Communication is left out ({count:,} calls): a single target has no network."
            )
        )
    if twin.world_size > 1:
        caveats.append(
            Notice(
                "one-of-several-ranks",
                f"This is the step of rank {twin.rank(rank).rank}. Energy and cost assume that all "
                f"{twin.world_size} ranks do the same."
                + f" Memory is that of the fullest, rank {result.peak.rank if result.peak else 0}."
                * (rank is None and len(twin.ranks) > 1 and result.peak is not None),
            )
        )
    if twin.dataflow_inferred and result.peak_memory_bytes is not None:
        caveats.append(
            Notice(
                "memory-guessed",
                "The input does not say how long tensors live, so peak memory is a guess from shapes.",
            )
        )
    return caveats


def _row(result: EstimateResult) -> TargetRow:
    own: dict[str, Any] = {
        "headroom_bytes": result.memory and result.memory.headroom_bytes,
        "least_energy": result.sweep and result.sweep.least_energy,
    }
    return TargetRow(
        *(own[name] if name in own else getattr(result, name) for name in TargetRow.__struct_fields__)
    )
