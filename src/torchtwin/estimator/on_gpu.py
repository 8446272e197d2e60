"""The estimate of one rank's step on one GPU."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from torchtwin.errors import TorchtwinError
from torchtwin.estimator.arithmetic import flops_by_precision
from torchtwin.estimator.memory import memory_on_gpu, peak_bytes
from torchtwin.estimator.modelled import UnsuitableTargetError, modelled_step
from torchtwin.estimator.power import power_over_time, sweep_clocks
from torchtwin.estimator.priced_step import Outcome, PricedStep
from torchtwin.estimator.rewrites.math_attention import math_calls
from torchtwin.estimator.scaled import communicates, scaled_step
from torchtwin.estimator.workload import Workload
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.results.estimate import EstimateResult, OperatorCost, Skipped, Utilization
from torchtwin.twin.model import Step, Twin

_NOTABLE_SHARE = 0.02
_ABOVE_IDLE = 1.15
_LARGEST_SETTING = 1_000_000
_NO_NETWORK = "communication needs a cluster"


@dataclass(frozen=True)
class Settings:
    clock_mhz: float | None = None
    power_limit_w: float | None = None
    host_us: float | None = None
    """If given, it replaces both the target's figure and any host times that the twin holds."""
    within_percent: float | None = None
    """If given, the clocks are swept."""

    def __post_init__(self) -> None:
        for flag, value in {"--host-us": self.host_us, "--within": self.within_percent}.items():
            if value is not None and not 0 <= value <= _LARGEST_SETTING:
                raise TorchtwinError(
                    f"{flag} cannot be {value:g}. Give a number from 0 to {_LARGEST_SETTING:,}."
                )


def estimate_on_gpu(twin: Twin, workload: Workload, gpu: Gpu, settings: Settings) -> EstimateResult:
    check_settings(gpu, settings)
    step, source, warnings = price_step(twin, workload, gpu, settings.host_us)
    outcome = step.settle(settings.clock_mhz, settings.power_limit_w)
    operators = _operators(step, outcome)
    kernel_ms, host_ms = sum(row.time_ms for row in operators), float(step.host_us.sum()) / 1000
    unmodelled = sum(row.time_ms for row in operators if not row.modelled) / kernel_ms if kernel_ms else 0.0
    if unmodelled >= _NOTABLE_SHARE:
        how = "scaled by what their names suggest" if source else "priced by their bytes alone"
        names = ", ".join([row.op for row in operators if not row.modelled][:3])
        warnings.append(f"{unmodelled:.0%} of the kernel time has no model, and was {how}: chiefly {names}.")
    if not kernel_ms:
        warnings.append("Nothing in this step computes on the GPU, so its time is that of the host alone.")
    tensor_bytes, memory = peak_bytes(workload, gpu.spec), None
    if tensor_bytes is None:
        warnings.append("The input gives no tensor sizes, so its memory is unknown.")
    else:
        groups = {call.collective.group for call in workload.step.program.calls if call.collective}
        memory = memory_on_gpu(tensor_bytes, len(groups), gpu.spec.memory_bytes)
    arithmetic = flops_by_precision(workload.products(), gpu.spec, workload.tf32)
    busy = np.array(step.prices.usage(outcome.clock_mhz)) @ step.weights()
    slowdown, devices = settings.within_percent, twin.world_size
    return EstimateResult(
        target=gpu.name,
        step_ms=outcome.step_us / 1000,
        power_w=outcome.power_w,
        energy_j=outcome.energy_j * devices,
        peak_memory_bytes=tensor_bytes,
        fits=None if memory is None else memory.headroom_bytes >= 0,
        devices=devices,
        memory=memory,
        basis=gpu.time.basis,
        time_error_percent=gpu.time.error_percent,
        power_basis=gpu.power.basis,
        power_error_percent=gpu.power.error_percent,
        scaled_from=source,
        kernel_ms=kernel_ms,
        host_ms=host_ms,
        bound="host" if host_ms > kernel_ms else "device",
        clock_mhz=outcome.clock_mhz,
        throttled=outcome.clock_mhz < (settings.clock_mhz or gpu.spec.clock_mhz),
        utilization=_utilization(busy.tolist(), outcome.step_us),
        flops_by_precision={precision.name: count for precision, count in arithmetic.most_common()},
        unmodelled_share=unmodelled,
        operators=operators,
        skipped=skipped(workload.step),
        power_over_time_w=power_over_time(step, outcome, settings.power_limit_w or gpu.spec.power_limit_w),
        sweep=None if slowdown is None else sweep_clocks(step, settings.power_limit_w, slowdown, devices),
        warnings=workload.draft.notes + warnings,
    )


def price_step(
    twin: Twin, workload: Workload, gpu: Gpu, host_us: float | None = None
) -> tuple[PricedStep, str | None, list[str]]:
    """The step, the GPU whose measured times it was scaled from, and what to warn of."""
    launches, unfused = workload.launches.copy(), workload.attention.unfused(gpu.spec)
    for item, shape in unfused.items():
        launches[workload.item == item] *= len(math_calls(shape))
    step, source, warnings = _price_step(twin, replace(workload, launches=launches), gpu, host_us)
    if np.isin(workload.item, list(unfused)).any():
        warnings.append(
            f"On {gpu.name}, PyTorch would run some attention on its math backend, which is slow and stores the "
            "scores. It is priced so. The usual cause is enable_gqa=True with a mask: repeat the heads instead."
        )
    return step, source, warnings


def _price_step(
    twin: Twin, workload: Workload, gpu: Gpu, host_us: float | None
) -> tuple[PricedStep, str | None, list[str]]:
    host = workload.host_us(gpu.tuning.host_us) if host_us is None else workload.host_us(host_us, False)
    shapeless = not any(call.input_tensors for call in workload.step.program.calls)
    if not len(workload.step.kernels):
        if shapeless:
            raise TorchtwinError(
                "the input has neither tensor shapes nor kernel times, so there is nothing to estimate from. "
                "Record it with `torchtwin capture`, or profile with record_shapes=True."
            )
        return modelled_step(workload, gpu, host), None, []
    recorded_on = twin.environment.device_name
    # A trace's step was slowed by the profiler, and that of one rank among several includes its waits.
    is_plain = twin.origin == "capture" and twin.world_size == 1 and host_us is None
    plain_step_ms = workload.step.step_ms if is_plain else None
    if source := catalog.board_called(recorded_on):
        return scaled_step(workload, catalog.gpu(source), gpu, host, plain_step_ms), source, []
    cause = (
        f"The kernels were timed on {recorded_on or 'a GPU that is not named'}, which is not a known target"
    )
    if shapeless:
        warning = f"{cause}, and there are no shapes. Their times are kept as if they had run on {gpu.name}."
        return scaled_step(workload, gpu, gpu, host), recorded_on or "unknown", [warning]
    return modelled_step(workload, gpu, host), None, [f"{cause}. Only the operators' shapes were used."]


def check_settings(gpu: Gpu, settings: Settings) -> None:
    spec, clock, limit = gpu.spec, settings.clock_mhz, settings.power_limit_w
    if clock is not None and not spec.min_clock_mhz <= clock <= spec.clock_mhz:
        raise UnsuitableTargetError(
            f"{gpu.name} cannot run at a clock of {clock:g} MHz: its range is {spec.min_clock_mhz:g} to "
            f"{spec.clock_mhz:g} MHz. For a faster design, set `clock` in a target file."
        )
    least = float(np.ceil(gpu.curve.idle_w[0] * _ABOVE_IDLE))
    if limit is not None and not least <= limit <= spec.power_limit_w:
        raise UnsuitableTargetError(
            f"{gpu.name} cannot keep to a power limit of {limit:g} W: its range is {least:g} to "
            f"{spec.power_limit_w:g} W. For a stronger board, set `power_limit` in a target file."
        )


def skipped(step: Step) -> list[Skipped]:
    counts = Counter[str]()
    for call, count in zip(step.program.calls, step.program.call_counts.tolist(), strict=True):
        if call.collective is not None:
            counts[call.name] += count
    if not counts and len(step.kernels):
        counts.update(step.kernels.names[name][:60] for name in step.kernels.name[communicates(step.kernels)])
    return [Skipped(name, count, _NO_NETWORK) for name, count in counts.most_common()]


def _operators(step: PricedStep, outcome: Outcome) -> list[OperatorCost]:
    weights, costs = step.weights(), outcome.costs
    counts = np.bincount(step.item % len(weights), minlength=len(weights))
    labels = {label: number for number, label in enumerate(dict.fromkeys(step.labels))}
    row = np.array([labels[label] for label in step.labels] + [len(labels)])
    columns = [costs.time_us, costs.dynamic_uj, *step.prices.usage(outcome.clock_mhz)]
    totals = np.array([np.bincount(row, counts), *(np.bincount(row, column * weights) for column in columns)])
    idle_w = float(step.prices.gpu.curve.idle_at(outcome.clock_mhz))
    rows = []
    for label, (count, time_us, dynamic_uj, *busy) in zip(labels, totals.T.tolist(), strict=False):
        if time_us > 0:
            watts, usage = idle_w + dynamic_uj / time_us, _utilization(busy, time_us)
            cost = (int(count), time_us / 1000, label.modelled, watts, watts * time_us * 1e-6, usage)
            rows.append(OperatorCost(label.name, label.family.value, *cost))
    return sorted(rows, key=lambda row: -row.time_ms)


def _utilization(busy_us: list[float], time_us: float) -> Utilization:
    return Utilization(*(min(busy / time_us, 1.0) if time_us else 0.0 for busy in busy_us))
