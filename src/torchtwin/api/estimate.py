"""Estimating a step on devices that are not here."""

import math
import os
from collections.abc import Mapping, Sequence
from functools import cache

from msgspec.structs import replace

from torchtwin.api.exhibits import with_estimate
from torchtwin.errors import TorchtwinError
from torchtwin.estimator.cpu import estimate_on_cpu
from torchtwin.estimator.modelled import UnsuitableTargetError
from torchtwin.estimator.on_gpu import Settings, estimate_on_gpu
from torchtwin.estimator.workload import workload_of
from torchtwin.files import PathLike
from torchtwin.formats.inputs import Inputs, read_inputs
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.files import load_target
from torchtwin.hardware.gpus.target import Gpu, Target
from torchtwin.results.estimate import EstimateResult, TargetRow
from torchtwin.twin.model import Twin

_DEFAULT_SLOWDOWN_PERCENT = 5.0


def estimate(
    inputs: Inputs,
    target: PathLike | Sequence[PathLike],
    *,
    clock: float | None = None,
    power_limit: float | None = None,
    host_us: float | None = None,
    sweep: bool = False,
    max_slowdown: float | None = None,
    prices: Mapping[str, float] | None = None,
    rank: int | None = None,
    salvage: bool = False,
) -> EstimateResult:
    """Estimate the time, power, energy and memory of one rank's step on a target, or compare several.

    `target` is a name, a target file or "all". `clock` is in MHz, `power_limit` in watts, and `host_us` is the
    host's time for each operator. `sweep` finds the clock of least energy within `max_slowdown` percent.
    `prices` gives what an hour of a target costs.
    """
    for name, value in {"the host's time": host_us, "the slowdown": max_slowdown, **(prices or {})}.items():
        if value is not None and not 0 <= value < math.inf:
            raise TorchtwinError(f"{value:g} cannot be the figure for {name}. Give a number of 0 or more.")
    if sweep and max_slowdown is None:
        max_slowdown = _DEFAULT_SLOWDOWN_PERCENT
    targets = _priced(_targets(target), prices or {})
    twin = read_inputs(inputs, salvage=salvage)
    step = twin.rank(rank).typical_step
    if not len(step.program) and not len(step.kernels):
        raise TorchtwinError("the input holds no operators and no kernels, so there is nothing to estimate.")
    workload = cache(lambda: workload_of(twin, step))

    def estimate_on(device: Target, first: bool) -> EstimateResult:
        if isinstance(device, Gpu):
            settings = Settings(clock, power_limit, host_us, max_slowdown if first else None)
            return estimate_on_gpu(twin, workload(), device, settings)
        if (clock, power_limit, max_slowdown) != (None, None, None):
            raise UnsuitableTargetError(f"{device.name} is a CPU, which has no clock or power limit to set.")
        return estimate_on_cpu(twin, step, device, host_us)

    results: list[EstimateResult] = []
    refusals = []
    for device in targets:
        try:
            results.append(result := estimate_on(device, not results))
        except UnsuitableTargetError as refusal:
            refusals.append(refusal)
            continue
        if device.price_per_hour is not None:
            result.cost_per_1000_steps = device.price_per_hour * result.devices * result.step_ms / 3600
    if not results:
        raise refusals[0]
    warnings = [*twin.notes, *results[0].warnings, *_caveats(twin, results[0], rank)]
    warnings += [f"Left out of the comparison: {refusal}" for refusal in refusals]
    first = replace(results[0], targets=[_row(result) for result in results], warnings=warnings)
    return with_estimate(first, twin, rank, targets, host_us)


def _targets(given: PathLike | Sequence[PathLike]) -> list[Target]:
    names = [os.fspath(name) for name in ([given] if isinstance(given, str | os.PathLike) else given)]
    if not names:
        raise TorchtwinError("name a target, such as h100-sxm. `torchtwin targets` lists them all.")
    spelled = (each for name in names for each in (catalog.boards() if name.lower() == "all" else [name]))
    return [load_target(name) for name in dict.fromkeys(spelled)]


def _priced(targets: list[Target], prices: Mapping[str, float]) -> list[Target]:
    by_name = {name.strip().lower(): price for name, price in prices.items()}
    if unknown := by_name.keys() - {target.name.lower() for target in targets}:
        names = ", ".join(target.name for target in targets)
        raise TorchtwinError(f"there is a price for {min(unknown)}, which is not among the targets: {names}.")
    return [
        replace(each, price_per_hour=by_name.get(each.name.lower(), each.price_per_hour)) for each in targets
    ]


def _caveats(twin: Twin, result: EstimateResult, rank: int | None) -> list[str]:
    caveats = []
    if count := sum(row.count for row in result.left_out):
        caveats.append(f"Communication is left out ({count:,} calls): a single target has no network.")
    if twin.world_size > 1:
        caveats.append(
            f"This is the step of rank {twin.rank(rank).rank}. Energy and cost assume that all "
            f"{twin.world_size} ranks do the same."
        )
    if twin.dataflow_inferred and result.peak_memory_bytes is not None:
        caveats.append("The input does not say how long tensors live, so peak memory is a guess from shapes.")
    return caveats


def _row(result: EstimateResult) -> TargetRow:
    return TargetRow(
        target=result.target,
        step_ms=result.step_ms,
        time_error_percent=result.time_error_percent,
        power_w=result.power_w,
        energy_j=result.energy_j,
        fits=result.fits,
        headroom_bytes=result.memory.headroom_bytes if result.memory else None,
        basis=result.basis,
        cost_per_1000_steps=result.cost_per_1000_steps,
    )
