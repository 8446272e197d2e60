"""A plain roofline to compare with: each kernel at the peak rate of its slower unit, and nothing fitted."""

import numpy as np

from torchtwin.ops import Cuda, kernels_of
from torchtwin.ops.kernels import AttentionKernel, StreamingKernel


def bounds_us(items, gpu, clock_mhz):
    """For each item, its time at the peak of arithmetic and at the peak of memory."""
    spec, rows = gpu.spec, []
    for shapes in items:
        math_us = memory_us = 0.0
        for shape in shapes:
            if isinstance(shape, StreamingKernel):
                flops, rate, moved = 0, 1, shape.read + shape.written
            elif isinstance(shape, AttentionKernel):
                scores = (
                    shape.batch
                    * shape.heads
                    * shape.queries
                    * (shape.keys - shape.causal * shape.queries / 2)
                )
                flops, rate, moved = 2 * scores * shape.width, shape.flops_per_cycle, shape.moved_bytes
            else:
                flops, rate = 2 * shape.batch * shape.m * shape.n * shape.k, shape.flops_per_cycle
                moved = shape.moved_bytes
            math_us += flops / (rate * spec.sms * clock_mhz)
            memory_us += moved / (spec.memory_gb_per_s * 1e3)
        rows.append((math_us, memory_us))
    return np.array(rows).T


def power_w(gpu, clock_mhz, math_us, memory_us, time_us):
    """From idle up to the limit, by the mean of the two utilisations."""
    idle = gpu.curve.idle_at(clock_mhz)
    return idle + (gpu.spec.power_limit_w - idle) * (math_us + memory_us) / (2 * time_us)


def of_program(program, gpu, clock_mhz):
    items = [kernels_of(call, Cuda(gpu.spec.flops_per_cycle)) for call in program.calls]
    bounds = bounds_us(items, gpu, clock_mhz) * program.call_counts
    time_us = bounds.max(axis=0).sum()
    return time_us, power_w(gpu, clock_mhz, *bounds.sum(axis=1), time_us)


def of_run(case):
    return of_program(case.run.twin.rank().typical_step.program, case.gpu, case.run.clock_set_mhz)


def of_trace(case):
    return of_program(case.step.program, case.gpu, case.gpu.spec.clock_mhz)[0]


def of_kernels(measured, gpu):
    bounds = bounds_us(measured.kernels, gpu, gpu.spec.clock_mhz)
    return bounds.max(axis=0), power_w(gpu, gpu.spec.clock_mhz, *bounds, bounds.max(axis=0))
