"""From the times of single operators to a target."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from scipy.optimize import nnls

from torchtwin.calibration.kernel_fit import KernelSet, Regime, fit_tuning
from torchtwin.errors import TorchtwinError
from torchtwin.estimator.host import LAUNCH_SHARE
from torchtwin.estimator.kernels.demand import GAP_US
from torchtwin.estimator.on_cpu import PAGE_FAULT, call_time_us, cost_keys, cost_terms
from torchtwin.hardware.gpus.target import CPU_TERMS, Cpu, Evidence, Gpu
from torchtwin.ops import Call, Cuda, kernels_of

_WEIGHT = 20.0  # Measurements of the very device count for far more than what was known before.
_LAUNCHES_HIDDEN = 3  # A kernel shorter than this many launches may be showing the host.


class Timing(NamedTuple):
    call: Call
    time_us: float
    power_w: float = np.nan
    checks: bool = False
    """It is left out of a first fit, whose error on such timings becomes the target's error band."""


def fit_cpu(timings: Sequence[Timing], page_fault_us: float, threads: int, memory_bytes: int) -> Cpu:
    trial = _cpu_costs([timing for timing in timings if not timing.checks])
    errors = [abs(call_time_us(each.call, trial)[0] / each.time_us - 1) for each in timings if each.checks]
    costs = _cpu_costs(timings) | {PAGE_FAULT: (page_fault_us, *[0.0] * (len(CPU_TERMS) - 1))}
    return Cpu("cpu", threads, memory_bytes, costs, _evidence(errors))


def fit_gpu(start: Gpu, timings: Sequence[Timing], metered: Sequence[Timing], launch_us: float | None) -> Gpu:
    """`launch_us` is the time of an operator so small that only the host shows."""
    long = [timing for timing in timings if timing.time_us > _LAUNCHES_HIDDEN * (launch_us or 0)]

    def fitted(bursts: Sequence[Timing], sustained: Sequence[Timing]) -> Gpu:
        sets = [_kernel_set(start, bursts, "burst")]
        sets += [_kernel_set(start, sustained, "sustained")] if sustained else []
        return replace(
            start, tuning=fit_tuning(start.tuning, sets, lambda _, tuning: replace(start, tuning=tuning))
        )

    time_errors, power_errors = list[float](), list[float]()
    if checks := [timing for timing in long if timing.checks]:
        trial = fitted(*([timing for timing in each if not timing.checks] for each in (long, metered)))
        left_out = _kernel_set(start, checks, "burst")
        time_errors += np.abs(left_out.predict(trial)[0] / left_out.time_us - 1).tolist()
        if checks := [timing for timing in metered if timing.checks]:
            left_out = _kernel_set(start, checks, "sustained")
            power_errors += np.abs(left_out.predict(trial)[1] / left_out.power_w - 1).tolist()
    gpu = fitted(long, metered)
    tuning = replace(gpu.tuning, host_us=launch_us / LAUNCH_SHARE) if launch_us else gpu.tuning
    power = _evidence(power_errors) if power_errors else gpu.power
    return replace(gpu, tuning=tuning, time=_evidence(time_errors), power=power)


def _cpu_costs(timings: Sequence[Timing]) -> dict[str, tuple[float, ...]]:
    """Each operator gets costs of its own. The first of a family to be timed also stands for the family."""
    groups = defaultdict[str, list[Timing]](list)
    stand_ins: dict[str, str] = {}
    for timing in timings:
        own, general, *_ = cost_keys(timing.call)
        groups[own].append(timing)
        stand_ins.setdefault(general, own)
    if "add" not in groups:
        raise TorchtwinError("not even an addition could be replayed here, so there is nothing to fit.")
    costs = {key: _least_squares(group) for key, group in groups.items()}
    # Most pointwise operators cost what an addition does.
    stand_ins |= {"elementwise": "add", "other": "add"}
    return dict(sorted(({key: costs[own] for key, own in stand_ins.items()} | costs).items()))


def _least_squares(timings: list[Timing]) -> tuple[float, ...]:
    relative = np.array([np.array(cost_terms(timing.call)) / timing.time_us for timing in timings])
    return tuple(nnls(relative, np.ones(len(timings)))[0].tolist())


def _kernel_set(gpu: Gpu, timings: Sequence[Timing], regime: Regime) -> KernelSet:
    lowered = [(kernels_of(timing.call, Cuda(gpu.spec.flops_per_cycle)), timing) for timing in timings]
    kept = [(kernels, timing.time_us, timing.power_w) for kernels, timing in lowered if kernels]
    if not kept:
        raise TorchtwinError(
            "no operator could be timed on this GPU. Check that nothing else is using its memory."
        )
    kernels, time_us, power_w = zip(*kept, strict=True)
    weight = np.full(len(kept), _WEIGHT / len(kept))
    return KernelSet(
        gpu.name, "calibration", kernels, np.array(time_us), np.array(power_w), weight, regime, GAP_US
    )


def _evidence(errors: list[float]) -> Evidence:
    return Evidence("calibrated", 100 * float(np.mean(errors)) if errors else None)
