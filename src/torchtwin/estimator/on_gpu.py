"""The estimate of one rank's step on one GPU."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from torchtwin.errors import Notice
from torchtwin.estimator.activity import predicted_kernels
from torchtwin.estimator.bands import bands_of, error_percent
from torchtwin.estimator.likeness import likeness_alone, with_doubt
from torchtwin.estimator.loading import loading_cost
from torchtwin.estimator.memory import footprint, memory_notices, worst
from torchtwin.estimator.power import OperatingPoint, power_over_time, settle, sweep_clocks, timeline_at
from torchtwin.estimator.priced_step import PricedStep
from torchtwin.estimator.pricing import price, self_check
from torchtwin.estimator.recorded import communicates, kernel_holders
from torchtwin.estimator.requests import StepRequests
from torchtwin.estimator.settings import Settings, check_settings
from torchtwin.estimator.unmodelled import (
    Bounded,
    Unmodelled,
    bound_by,
    knows_power,
    names_in,
    notices,
    unmodelled_in,
)
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.hardware.nccl_buffers import buffer_bytes
from torchtwin.results import EstimateResult
from torchtwin.results.estimate import OperatorCost, Skipped, Utilization
from torchtwin.results.step_view import StepView
from torchtwin.results.uncounted import uncounted_in
from torchtwin.twin import NONE, Floats, Step, Twin
from torchtwin.twin.builder import without_collector

_NO_NETWORK = "communication needs a cluster"


@without_collector()
def estimate_on_gpu(
    twin: Twin,
    gpu: Gpu,
    settings: Settings,
    rank: int = 0,
    rivals: Sequence[tuple[int, Twin]] = (),
    *,
    sizes_batch: bool = True,
) -> EstimateResult:
    """`twin` is what `for_cuda` gave for a step of `rank`. `rivals` may need more memory, and have their ranks."""
    check_settings(gpu, settings)
    step = price(twin, gpu, settings.host_us)
    source, warnings = step.scaled_from, [*step.notes, *step.warnings]
    check = self_check(twin)
    warnings += check.warnings()
    point = settle(step, settings.clock_mhz, settings.power_limit_w)
    operators = _operators(step, point)
    kernel_ms, host_ms = sum(row.time_ms for row in operators), float(step.schedule.host_us.sum()) / 1000
    unmodelled = unmodelled_in(twin, step, point.costs.time_us[step.item] * step.scale)
    kernel_bounds, step_bounds = unmodelled.kernel_ms.applied_to(kernel_ms), _step_ms(step, point, unmodelled)
    warnings += notices(unmodelled.share, kernel_bounds, step_bounds, names_in(step, unmodelled))
    is_timed = step_bounds.figure is not None
    power_w = point.power_w if knows_power(kernel_bounds, step_bounds) else None
    if not kernel_ms:
        warnings.append(
            Notice(
                "no-gpu-work",
                "Nothing in this step computes on the GPU, so its time is that of the host alone.",
            )
        )
    timeline = timeline_at(step, point.costs)
    requests = StepRequests(step, timeline)
    buffers = buffer_bytes(step.step.program.calls, twin.rank().groups, gpu.name)
    needs = partial(footprint, settings=twin.environment.allocator, buffers=buffers, sizes_batch=sizes_batch)
    own = needs(requests, rank=rank)
    others = (needs(StepRequests(price(each, gpu)), rank=number) for number, each in rivals)
    needed = own if step.memory_doubt else worst([own, *others])
    if needed.memory is None and not step.memory_doubt:
        warnings.append(Notice("no-shapes", "The input gives no tensor sizes, so its memory is unknown."))
    warnings += memory_notices(needed)
    arithmetic = step.flops()
    is_counted = not uncounted_in(twin, step.step).matters_beside(arithmetic.total())
    busy = np.array(step.prices.usage(point.clock_mhz)) @ step.weights
    slowdown, devices = settings.within_percent, twin.world_size * step.step.devices
    ends_us = timeline.op_times()[1] - timeline.began_us
    likeness = with_doubt(likeness_alone(step, point, settings), step_bounds, check.self_check_error_percent)
    bands = bands_of(likeness, step_bounds.figure, power_w, needed.memory)
    result = EstimateResult(
        target=gpu.name,
        **step_bounds.as_fields("step_ms"),
        power_w=power_w,
        energy_j=point.energy_j * devices if power_w else None,
        **needed._replace(step_peak_memory_bytes=own.step_peak_memory_bytes)._asdict(),
        devices=devices,
        basis=gpu.time.basis,
        bands=bands,
        time_error_percent=error_percent(step_bounds.figure, bands.step_low_ms, bands.step_high_ms),
        power_basis=gpu.power.basis,
        power_error_percent=error_percent(power_w, bands.power_low_w, bands.power_high_w),
        scaled_from=source,
        **check._asdict(),
        **kernel_bounds.as_fields("kernel_ms"),
        host_ms=host_ms,
        loading=loading_cost(
            step,
            point.step_us,
            lambda: (
                settle(step.with_batches_ready(), settings.clock_mhz, settings.power_limit_w).step_us
                if is_timed
                else None
            ),
        ),
        bound=bound_by(max(host_ms, step.workers_us / 1000), kernel_bounds),
        clock_mhz=point.clock_mhz,
        throttled=point.clock_mhz < (settings.clock_mhz or gpu.spec.clock_mhz),
        utilization=_utilization(busy.tolist(), point.step_us) if power_w else None,
        flops_by_precision={precision.name: count for precision, count in arithmetic.most_common()}
        if is_counted
        else None,
        unmodelled_share=unmodelled.share,
        operators=operators,
        skipped=skipped(step.step),
        power_over_time_w=power_over_time(
            step, point, ends_us, settings.power_limit_w or gpu.spec.power_limit_w
        )
        if power_w
        else [],
        sweep=None
        if slowdown is None or not power_w
        else sweep_clocks(step, settings.power_limit_w, slowdown, devices),
        warnings=warnings,
    )
    kernel_us = unmodelled.kernel_us
    predicted = Step(
        step.step.program, step_bounds.value, kernels=predicted_kernels(step, ends_us - kernel_us, kernel_us)
    )
    result.context.view = StepView(
        twin.map_steps(lambda _: predicted), provenance="estimated", gpu=gpu, live_bytes=requests.live_bytes
    )
    return result


def _step_ms(step: PricedStep, point: OperatingPoint, unmodelled: Unmodelled) -> Bounded:
    """Longer kernels need not make a longer step: the host may hide them."""

    def with_times(times_us: Floats) -> float:
        if np.array_equal(times_us, unmodelled.kernel_us):
            return point.step_us
        if np.isinf(times_us).any():
            return np.inf
        scale = step.scale * times_us / np.maximum(unmodelled.kernel_us, 1e-9)
        own, other = (timeline_at(each, point.costs).step_us for each in (step, replace(step, scale=scale)))
        return point.step_us + (other - own) * point.idling

    return unmodelled.bounded_ms(with_times)


def skipped(step: Step) -> list[Skipped]:
    counts = Counter[str]()
    for call, count in step.program.counted_calls():
        if call.collective is not None:
            counts[call.name] += count
    if len(kernels := step.kernels):
        others = communicates(kernels) & (np.append(kernel_holders(step), NONE)[kernels.op] == NONE)
        counts.update(kernels.names[name][:60] for name in kernels.name[others])
    return [Skipped(name, count, _NO_NETWORK) for name, count in counts.most_common()]


def _operators(step: PricedStep, point: OperatingPoint) -> list[OperatorCost]:
    weights, costs = step.weights, point.costs
    counts = step.counts()
    labels = {label: number for number, label in enumerate(dict.fromkeys(step.labels))}
    row = np.array([labels[label] for label in step.labels] + [len(labels)])
    columns = [costs.time_us, costs.dynamic_uj, *step.prices.usage(point.clock_mhz)]
    totals = np.array([np.bincount(row, counts), *(np.bincount(row, column * weights) for column in columns)])
    idle_w = float(step.gpu.curve.idle_at(point.clock_mhz))
    # Kernels that run side by side share the power that the GPU draws when idle.
    idle_share, rows = min(point.step_us / (float(totals[1].sum()) or 1), 1), []
    for label, (count, time_us, dynamic_uj, *busy) in zip(labels, totals.T.tolist(), strict=False):
        if time_us > 0:
            watts, usage = idle_w + dynamic_uj / time_us, _utilization(busy, time_us)
            cost = (
                int(count),
                time_us / 1000,
                label.modelled,
                watts,
                (idle_w * idle_share * time_us + dynamic_uj) * 1e-6,
                usage,
            )
            rows.append(OperatorCost(label.name, label.family.value, *cost))
    return sorted(rows, key=lambda row: -row.time_ms)


def _utilization(busy_us: list[float], time_us: float) -> Utilization:
    return Utilization(*(min(busy / time_us, 1.0) if time_us else 0.0 for busy in busy_us))
