"""Timing a replica, and measuring its memory, energy and operators."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchtwin import progress
from torchtwin.errors import Notice
from torchtwin.hardware.meters import Consumption
from torchtwin.replayer import coverage
from torchtwin.replayer.probes.memory import PeakMeter, live_tensor_bytes
from torchtwin.replayer.probes.pacer import gpu_meter
from torchtwin.replayer.replica import Replica
from torchtwin.replayer.runtime.timing import Benchmark
from torchtwin.results import ReplayResult
from torchtwin.torch_private import profiler

_SLOW_STEP_S = 10


def measure(replica: Replica, iterations: int | None, network: Any = None) -> ReplayResult:
    step, script, device = replica.step, replica.script, replica.device
    others_bytes = live_tensor_bytes(device)
    benchmark = replica.benchmark(network)
    # A step that takes many seconds gains nothing from a warm-up, and loses nothing to the profiler.
    is_slow = network is None and device == "cpu" and replica.script.work_s > _SLOW_STEP_S
    progress.report("warming up")
    count = (iterations or 1) if is_slow else benchmark.warm_up()
    count = iterations or count
    meter, stretches = gpu_meter(device), list[Consumption]()

    @contextmanager
    def metered() -> Iterator[None]:
        with meter.measuring() as stretch:
            yield
        stretches.append(stretch)

    times = benchmark.run(count - is_slow, lambda done: progress.report("replaying", done, count), metered)
    used = max(stretches, key=lambda stretch: stretch.seconds, default=Consumption())
    host_ms = replica.host_ms()
    progress.report("replaying under the profiler, for memory and operator times")
    peak, events, profiled_ms = profile(benchmark, device, others_bytes, lead_in=not is_slow)
    times += [profiled_ms] * is_slow

    warnings = list(script.warnings)
    if not benchmark.workspace.is_finite():
        warnings.append(
            Notice(
                "nan-values",
                "The made-up weights turned to NaN while the replay ran, which can change its time.",
            )
        )
    if peak is None:
        warnings.append(
            Notice(
                "not-profiled",
                "Memory and operator times are unknown, because a profiler was already running.",
            )
        )
    if device != "cpu" and used.power_w is None:
        warnings.append(Notice("power-unmeasured", f"Power is unknown: {used.reason}"))
    low, middle, high = np.percentile(times, [10, 50, 90]).tolist()
    everything, compute = coverage.time_coverage(step, script)
    skipped, substituted = coverage.notes(step, script)
    return ReplayResult(
        step_ms=middle,
        step_low_ms=low,
        step_high_ms=high,
        host_ms=host_ms,
        recorded_step_ms=step.step_ms,
        ops_total=len(step.program),
        ops_replayed=len(script.replayed),
        time_coverage=everything,
        compute_time_coverage=compute,
        peak_memory_bytes=peak,
        skipped=skipped,
        substituted=substituted,
        operators=coverage.operator_times(step, script, events) if peak is not None else [],
        device=device,
        threads=torch.get_num_threads(),
        iterations=count,
        power_w=used.power_w,
        energy_j=used.power_w and used.power_w * middle / 1000,
        warnings=warnings,
    )


def profile(
    benchmark: Benchmark, device: str, others_bytes: int, *, lead_in: bool
) -> tuple[int | None, profiler.Events, float]:
    """The peak of memory, the events and the time of a step. `others_bytes` were alive before the benchmark."""
    if profiler.is_running():
        return None, profiler.Events(), benchmark.run(1)[0]
    meter = PeakMeter(device)
    with _stderr_muted():  # PyTorch warns of each block that it frees without having seen it allocated
        benchmark.step(int(lead_in))
    meter.begin()
    step_ms = benchmark.time_one_step()
    peak, events = meter.finish()
    return peak - others_bytes, events, step_ms


@contextmanager
def _stderr_muted() -> Iterator[None]:
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
