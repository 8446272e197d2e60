"""Timing the probes on this machine, through the replayer."""

import math
import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import psutil
import torch
from msgspec.structs import replace

from torchtwin import progress
from torchtwin.calibration.device_fit import Timing, fit_cpu, fit_gpu
from torchtwin.calibration.device_probes import ladders
from torchtwin.errors import TorchtwinError
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.target import Cpu, Gpu
from torchtwin.hardware.meters import Meter
from torchtwin.ops import Family, family
from torchtwin.recorder.environment import describe_environment
from torchtwin.replayer.microbenchmarks import time_op
from torchtwin.replayer.options import ReplayOptions
from torchtwin.replayer.runtime.pages import FreshPages, steady_allocator
from torchtwin.replayer.runtime.switches import switched
from torchtwin.replayer.single import replay_step
from torchtwin.twin import Environment, Op, ProgramBuilder, Step

_LONGEST_US = 12_000  # The next size of a probe would take several times as long.
_LONGEST_QUICK_US = 150
_METERED_US, _SHORTEST_METERED_US = 1.2e6, 100
_PAGES = 2048
_PRODUCTS = (Family.GEMM, Family.CONVOLUTION, Family.ATTENTION)
_METERED_FAMILIES = (*_PRODUCTS, Family.ELEMENTWISE, Family.REDUCTION, Family.NORMALIZATION, Family.SOFTMAX)


def measure_cpu(threads: int | None, quick: bool) -> tuple[Cpu, str, int]:
    """The target, what the processor is called, and how many kernels were timed."""
    with switched({"threads": threads or torch.get_num_threads()}), steady_allocator():
        probes = list(ladders("cpu", torch.float32))
        # In 16 bits, GEMMs are far faster or far slower, by what the processor has.
        probes += [each for each in ladders("cpu", torch.bfloat16) if family(each[0].call) in _PRODUCTS][::3]
        timings = list(_time_ladders(probes, "cpu", quick))
        cpu = fit_cpu(timings, _page_fault_us(), torch.get_num_threads(), psutil.virtual_memory().total)
    return cpu, describe_environment(None).cpu or "a CPU", len(timings)


def measure_gpu(device: str, quick: bool) -> tuple[Gpu, str, int]:
    """As `measure_cpu`. The target's name is that of the built-in one that it started from."""
    properties = torch.cuda.get_device_properties(device)
    start = starting_gpu(properties, Meter(properties.uuid).power_limit_w())
    half = torch.bfloat16 if "bf16" in start.spec.flops_per_cycle else torch.float16
    with torch.cuda.device(device), switched({"matmul_precision": "highest", "cudnn_tf32": True}):
        probes = [*ladders(device, half), *ladders(device, torch.float32)]
        timings = list(_time_ladders(probes, device, quick))
        launch_us = time_op(next(ladders("cpu", torch.float32))[0], device)
        metered = list(_meter(_longest_of_each_kind(timings)[: 1 if quick else None], probes, device))
    return fit_gpu(start, timings, metered, launch_us), properties.name, len(timings) + len(metered)


def starting_gpu(properties: Any, power_limit_w: float | None) -> Gpu:
    """The built-in target of that name, or else one of the same design, with what the driver reports."""
    design = getattr(properties, "gcnArchName", "").partition(":")[0]
    design = design if design.startswith("gfx") else f"{properties.major}.{properties.minor}"
    chip = next((name for name, chip in catalog.chips().items() if design in chip.architectures), None)
    alike = [name for name, spec in catalog.boards().items() if spec.chip == chip]
    known = catalog.board_called(properties.name)
    if known is None and not alike:
        raise TorchtwinError(
            f"{properties.name} has the architecture {design}, which no built-in target shares. "
            "Describe it in a target file, as docs/hardware.md shows."
        )
    sms = properties.multi_processor_count
    gpu = catalog.gpu(known or min(alike, key=lambda name: abs(catalog.boards()[name].sms - sms)))
    spec = replace(gpu.spec, sms=sms, memory_mib=properties.total_memory / 2**20)
    spec = replace(spec, power_limit_w=power_limit_w or spec.power_limit_w)
    if known is None:
        # Clocks are in kHz, and memory moves data on both edges.
        bandwidth = 2 * properties.memory_clock_rate * properties.memory_bus_width / 8e6
        spec = replace(spec, clock_mhz=properties.clock_rate / 1000, memory_gb_per_s=bandwidth)
        spec = replace(spec, cache_mib=properties.L2_cache_size / 2**20)
        rates = catalog.chips()[spec.chip].flops_per_cycle
        # GeForce halves the rate of tensor cores that add in fp32, as PyTorch has them do.
        halved = [name for name in ("tf32", "fp16", "bf16", "fp8") if "GeForce" in properties.name]
        rates = {
            name: rate / 2 if name in halved and rate > rates["fp32"] else rate
            for name, rate in rates.items()
        }
        spec = replace(spec, flops_per_cycle=rates)
    return replace(gpu, spec=spec)


def _time_ladders(probes: list[list[Op]], device: str, quick: bool) -> Iterator[Timing]:
    for done, ladder in enumerate(probes):
        progress.report("timing operators", done, len(probes))
        for rung, op in enumerate(ladder[:2] if quick else ladder):
            time_us = time_op(op, device)
            if time_us is not None:
                yield Timing(op.call, time_us, checks=rung == 2)
            if time_us is None or time_us > (_LONGEST_QUICK_US if quick else _LONGEST_US):
                break


def _longest_of_each_kind(timings: list[Timing]) -> list[Timing]:
    """Longest first. A short kernel would leave the GPU waiting for the host, and so show too little power."""
    longest: dict[object, Timing] = {}
    for timing in sorted(timings, key=lambda timing: -timing.time_us):
        if family(timing.call) in _METERED_FAMILIES and not timing.call.writes:
            longest.setdefault((family(timing.call), timing.call.input_tensors[0].dtype), timing)
    return [timing for timing in longest.values() if timing.time_us > _SHORTEST_METERED_US]


def _meter(timings: list[Timing], probes: list[list[Op]], device: str) -> Iterator[Timing]:
    """Each runs for long enough that the GPU settles at its power limit, if it is going to."""
    ops = {op.call: op for ladder in probes for op in ladder}
    for done, timing in enumerate(timings):
        progress.report("measuring power", done, len(timings))
        builder = ProgramBuilder()
        builder.add(ops[timing.call])
        options = ReplayOptions(device=device, iterations=math.ceil(_METERED_US / timing.time_us))
        with progress.listening(None):
            replayed = replay_step(Step(builder.build()), Environment(), options)
        if replayed.power_w is None:
            return
        yield Timing(timing.call, replayed.step_ms * 1000, replayed.power_w, checks=done % 3 == 2)


def _page_fault_us() -> float:
    pages, samples = FreshPages(), []
    for _ in range(7):
        started = time.perf_counter()
        pages.touch(_PAGES)
        samples.append(time.perf_counter() - started)
    return median(samples) * 1e6 / _PAGES
