"""The estimate of a step on a CPU that was calibrated: one op after another, each linear in its work."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from torchtwin.errors import Notice
from torchtwin.estimator.memory import Footprint, job_peak, memory_notices, verdict, worst
from torchtwin.estimator.on_gpu import skipped
from torchtwin.estimator.unmodelled import PASSES_OVER_BYTES, Bounded, bound_by, notices
from torchtwin.hardware.gpus.target import Cpu
from torchtwin.ops import (
    IDLE_FAMILIES,
    Attention,
    Call,
    Convolution,
    Family,
    Gemms,
    family,
    flops,
    geometry,
    is_modelled,
    moved_bytes,
    traffic,
)
from torchtwin.results import EstimateResult
from torchtwin.results.estimate import Memory, OperatorCost
from torchtwin.results.uncounted import uncounted_in
from torchtwin.twin import Step, Twin, lifetimes, main_device
from torchtwin.twin.page_faults import usual_page_faults

PAGE_FAULT = "page_fault"

_CACHE_BYTES = 16e6
_QUERIES_IN_A_BLOCK = 32


def cost_keys(call: Call) -> Iterator[str]:
    """The entries of a CPU's costs that could price a call: its own, its family's, and then looser ones."""
    kind, tensors = family(call), call.input_tensors + call.output_tensors
    if kind in IDLE_FAMILIES:
        yield from ("view", "view")
    name, variant = call.stem.removeprefix("_foreach_").strip("_").lower(), ""
    if kind in (Family.ELEMENTWISE, Family.COPY):
        # Rows that stay whole move as fast as anything does. A transpose does not.
        turned = {spec.actual_strides[-1] > 1 for spec in tensors if spec.shape and spec.shape[-1] > 1}
        variant = "/turned" if len(turned) > 1 else ""
    elif "backward" in name:
        variant = "/backward"
    shape = geometry(call)
    if isinstance(shape, Convolution):
        variant += "/depthwise" if shape.groups == shape.in_channels > 1 else "/1d" * (len(shape.kernel) == 1)
    elif isinstance(shape, Gemms) and any(1 in (each.m, each.n) for each in shape):
        variant = "/vector"  # With a single row, nothing is packed first.
    general = Family.ELEMENTWISE if kind is Family.FOREACH else kind
    dtype = f"/{tensors[0].dtype}" if tensors and tensors[0].dtype in ("bfloat16", "float16") else ""
    for suffix in dict.fromkeys((variant + dtype, variant + dtype.replace("/f", "/bf"), variant, "")):
        yield from (f"{name}{suffix}", f"{general.value}{suffix}")
    yield "other"


def cost_terms(call: Call) -> list[float]:
    """How much of each of CPU_TERMS a call takes."""
    read, written = traffic(call)
    work: float = flops(call) or max(read, written) / 4
    if isinstance(scores := geometry(call), Attention) and scores.causal:
        work *= min(0.5 + _QUERIES_IN_A_BLOCK / max(scores.queries, 1), 1)
    return [1, work / 1e6, read / 1e6, written / 1e6, max(read + written - _CACHE_BYTES, 0) / 1e6]


def call_time_us(call: Call, costs: Mapping[str, tuple[float, ...]]) -> tuple[float, bool]:
    """Its time, and whether anything of its kind was measured."""
    key = next(key for key in cost_keys(call) if key in costs)
    return float(np.dot(costs[key], cost_terms(call))), key != "other" and is_modelled(call)


def _footprint(step: Step, rank: int, cpu: Cpu) -> Footprint:
    """While a convolution runs, oneDNN holds copies of its tensors, in a layout of its own."""
    program = step.program
    copies = program.of_each_op(
        lambda call: moved_bytes(call) if isinstance(geometry(call), Convolution) else 0
    )
    if not (own := int((lifetimes(program).live_bytes(main_device(program)) + copies).max(initial=0))):
        return Footprint()
    nbytes, peak = job_peak(step, own, rank, on_gpu=False)
    memory = Memory(cpu.memory_bytes, 0, 0, 0, cpu.memory_bytes - nbytes)
    return Footprint(
        nbytes, None, own, peak, memory, verdict(nbytes, peak, lambda each: each <= cpu.memory_bytes)
    )


def estimate_on_cpu(
    twin: Twin,
    step: Step,
    cpu: Cpu,
    host_us: float | None = None,
    rank: int = 0,
    rivals: Sequence[tuple[int, Step]] = (),
) -> EstimateResult:
    program, totals = step.program, defaultdict[tuple[str, Family, bool], list[float]](lambda: [0, 0.0])
    for call, count in program.counted_calls():
        if call.collective is None:
            time_us, modelled = call_time_us(call, cpu.costs)
            total = totals[call.name, family(call), modelled]
            total[0] += count
            total[1] += count * time_us / 1000
    operators = [
        OperatorCost(name, kind.value, int(count), time_ms, modelled)
        for (name, kind, modelled), (count, time_ms) in sorted(totals.items(), key=lambda item: -item[1][1])
    ]
    kernel_ms, device = sum(row.time_ms for row in operators), main_device(program)
    if host_us is not None:
        host_ms = host_us * len(program) / 1000
    else:
        host_ms = (
            0.0 if step.host is None else (float(np.nansum(step.host.gap_us)) + step.host.tail_us) / 1000
        )
    faults = usual_page_faults(step, twin.environment, lifetimes(step.program))
    host_ms += faults * cpu.costs.get(PAGE_FAULT, (0.0,))[0] / 1000
    own = _footprint(step, rank, cpu)
    needed = worst([own, *(_footprint(each, number, cpu) for number, each in rivals)])
    warnings = [Notice("no-power-model", "A CPU has no power model, so power and energy are unknown.")]
    warnings += memory_notices(needed)
    if twin.environment.threads not in (None, cpu.threads) and device == "cpu":
        warnings.append(
            Notice(
                "other-threads",
                f"The twin was recorded with {twin.environment.threads} threads. {cpu.name} has {cpu.threads}.",
            )
        )
    unmodelled = {row.op: row.time_ms for row in operators if not row.modelled}
    share = sum(unmodelled.values()) / (kernel_ms or 1)
    gemm_us = cpu.costs.get(Family.GEMM, cpu.costs["other"])[1] / 1e6 or 1e-4
    more_ms = (PASSES_OVER_BYTES - 1) * sum(unmodelled.values()) + uncounted_in(
        twin, step
    ).total * gemm_us / 1000
    kernels, whole = (Bounded(ms, ms, ms + more_ms) for ms in (kernel_ms, kernel_ms + host_ms))
    warnings += notices(share, kernels, whole, list(unmodelled))
    return EstimateResult(
        target=cpu.name,
        **whole.as_fields("step_ms"),
        power_w=None,
        energy_j=None,
        **needed._replace(step_peak_memory_bytes=own.step_peak_memory_bytes)._asdict(),
        devices=twin.world_size,
        basis=cpu.time.basis,
        time_error_percent=cpu.time.error_percent,
        **kernels.as_fields("kernel_ms"),
        host_ms=host_ms,
        bound=bound_by(host_ms, kernels),
        unmodelled_share=share,
        operators=operators,
        skipped=skipped(step),
        warnings=warnings,
    )
