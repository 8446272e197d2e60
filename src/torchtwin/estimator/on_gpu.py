"""The estimate of one rank's step on one GPU."""

from collections import Counter

import numpy as np

from torchtwin.errors import Notice
from torchtwin.estimator.activity import predicted_kernels
from torchtwin.estimator.memory import live_bytes, memory_on_gpu, peak_bytes
from torchtwin.estimator.power import OperatingPoint, power_over_time, settle, sweep_clocks, timeline_at
from torchtwin.estimator.priced_step import PricedStep
from torchtwin.estimator.pricing import price
from torchtwin.estimator.recorded import communicates
from torchtwin.estimator.settings import Settings, check_settings
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.results import EstimateResult
from torchtwin.results.estimate import OperatorCost, Skipped, Utilization
from torchtwin.results.step_view import StepView
from torchtwin.twin import Step, Twin
from torchtwin.twin.builder import without_collector

_NOTABLE_SHARE = 0.02
_NO_NETWORK = "communication needs a cluster"


@without_collector()
def estimate_on_gpu(twin: Twin, gpu: Gpu, settings: Settings) -> EstimateResult:
    """`twin` is what `for_cuda` gave."""
    check_settings(gpu, settings)
    step = price(twin, gpu, settings.host_us)
    source, warnings = step.scaled_from, [*step.notes, *step.warnings]
    point = settle(step, settings.clock_mhz, settings.power_limit_w)
    operators = _operators(step, point)
    kernel_ms, host_ms = sum(row.time_ms for row in operators), float(step.schedule.host_us.sum()) / 1000
    unmodelled = sum(row.time_ms for row in operators if not row.modelled) / kernel_ms if kernel_ms else 0.0
    if unmodelled >= _NOTABLE_SHARE:
        how = "scaled by what their names suggest" if source else "priced by their bytes alone"
        names = ", ".join([row.op for row in operators if not row.modelled][:3])
        warnings.append(
            Notice(
                "unmodelled-work",
                f"{unmodelled:.0%} of the kernel time has no model, and was {how}: chiefly {names}.",
            )
        )
    if not kernel_ms:
        warnings.append(
            Notice(
                "no-gpu-work",
                "Nothing in this step computes on the GPU, so its time is that of the host alone.",
            )
        )
    live = live_bytes(step)
    tensor_bytes, memory = peak_bytes(step, live), None
    if tensor_bytes is None:
        warnings.append(Notice("no-shapes", "The input gives no tensor sizes, so its memory is unknown."))
    else:
        groups = {call.collective.group for call in step.step.program.calls if call.collective}
        memory = memory_on_gpu(tensor_bytes, len(groups), gpu.spec.memory_bytes)
    arithmetic = step.flops()
    busy = np.array(step.prices.usage(point.clock_mhz)) @ step.weights
    slowdown, devices = settings.within_percent, twin.world_size
    timeline = timeline_at(step, point.costs)
    ends_us = timeline.op_times()[1] - timeline.began_us
    result = EstimateResult(
        target=gpu.name,
        step_ms=point.step_us / 1000,
        power_w=point.power_w,
        energy_j=point.energy_j * devices,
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
        clock_mhz=point.clock_mhz,
        throttled=point.clock_mhz < (settings.clock_mhz or gpu.spec.clock_mhz),
        utilization=_utilization(busy.tolist(), point.step_us),
        flops_by_precision={precision.name: count for precision, count in arithmetic.most_common()},
        unmodelled_share=unmodelled,
        operators=operators,
        skipped=skipped(step.step),
        power_over_time_w=power_over_time(
            step, point, ends_us, settings.power_limit_w or gpu.spec.power_limit_w
        ),
        sweep=None if slowdown is None else sweep_clocks(step, settings.power_limit_w, slowdown, devices),
        warnings=warnings,
    )
    kernel_us = point.costs.time_us[step.item] * step.scale
    predicted = Step(
        step.step.program, result.step_ms, kernels=predicted_kernels(step, ends_us - kernel_us, kernel_us)
    )
    result.context.view = StepView(
        twin.map_steps(lambda _: predicted), provenance="estimated", gpu=gpu, live_bytes=live
    )
    return result


def skipped(step: Step) -> list[Skipped]:
    counts = Counter[str]()
    for call, count in step.program.counted_calls():
        if call.collective is not None:
            counts[call.name] += count
    if not counts and len(step.kernels):
        counts.update(step.kernels.names[name][:60] for name in step.kernels.name[communicates(step.kernels)])
    return [Skipped(name, count, _NO_NETWORK) for name, count in counts.most_common()]


def _operators(step: PricedStep, point: OperatingPoint) -> list[OperatorCost]:
    weights, costs = step.weights, point.costs
    counts = np.bincount(step.item % len(weights), minlength=len(weights))
    labels = {label: number for number, label in enumerate(dict.fromkeys(step.labels))}
    row = np.array([labels[label] for label in step.labels] + [len(labels)])
    columns = [costs.time_us, costs.dynamic_uj, *step.prices.usage(point.clock_mhz)]
    totals = np.array([np.bincount(row, counts), *(np.bincount(row, column * weights) for column in columns)])
    idle_w = float(step.gpu.curve.idle_at(point.clock_mhz))
    rows = []
    for label, (count, time_us, dynamic_uj, *busy) in zip(labels, totals.T.tolist(), strict=False):
        if time_us > 0:
            watts, usage = idle_w + dynamic_uj / time_us, _utilization(busy, time_us)
            cost = (int(count), time_us / 1000, label.modelled, watts, watts * time_us * 1e-6, usage)
            rows.append(OperatorCost(label.name, label.family.value, *cost))
    return sorted(rows, key=lambda row: -row.time_ms)


def _utilization(busy_us: list[float], time_us: float) -> Utilization:
    return Utilization(*(min(busy / time_us, 1.0) if time_us else 0.0 for busy in busy_us))
