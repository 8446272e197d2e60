"""What the reports of estimates on one GPU, on several and on a cluster all say."""

from torchtwin.reporters.wording import (
    band,
    counted,
    duration,
    joined,
    ranged,
    share,
    signed_percent,
    size,
    watts,
    with_band,
)
from torchtwin.results import ClusterEstimateResult, EstimateResult
from torchtwin.results.estimate import Bands, LoadingCost, TargetRow

_NOTABLE_LOADING = 0.01


def step_time(each: EstimateResult | ClusterEstimateResult | TargetRow) -> str:
    return ranged(each.step_ms, each.min_step_ms, each.max_step_ms, duration)


def kernel_time(each: EstimateResult | TargetRow) -> str:
    return ranged(each.kernel_ms, each.min_kernel_ms, each.max_kernel_ms, duration)


def step_with_band(each: EstimateResult | ClusterEstimateResult | TargetRow) -> str:
    ends = each.bands or Bands()
    return with_band(f"{step_time(each)} a step", ends.step_low_ms, ends.step_high_ms, duration)


def bands_text(found: Bands | None) -> str | None:
    if found is None:
        return None
    ranges = {
        "step": band(found.step_low_ms, found.step_high_ms, duration),
        "power of a GPU": band(found.power_low_w, found.power_high_w, watts),
        "memory needed": band(found.memory_low_bytes, found.memory_high_bytes, size),
    }
    return joined(*(f"{name} {ends}" for name, ends in ranges.items() if ends))


def loading(found: LoadingCost | None, step_ms: float | None) -> str | None:
    if found is None or max(found.own_ms, found.workers_ms) <= _NOTABLE_LOADING * (step_ms or 0):
        return None
    parts = joined(
        f"{duration(found.own_ms)} in the step's thread" * bool(found.own_ms),
        f"{duration(found.workers_ms)} on {counted(found.workers, 'worker')}" * bool(found.workers),
    )
    if not step_ms or found.ready_step_ms is None:
        return parts
    lost, ready = share(1 - found.ready_step_ms / step_ms), duration(found.ready_step_ms)
    return f"{parts}: {lost} of the step, which would take {ready} with every batch ready"


def self_check(result: EstimateResult | ClusterEstimateResult) -> str | None:
    if result.self_check_error_percent is None:
        return None
    return (
        f"the first rank was recorded at {duration(result.recorded_step_ms)}; simulated on its own kernel times, "
        f"{duration(result.recreated_step_ms)} ({signed_percent(result.self_check_error_percent)})"
    )
