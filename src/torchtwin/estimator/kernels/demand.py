"""What kernels ask of a GPU, whatever its clock, and the time and energy that follow at a given clock."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from torchtwin.hardware.gpus.spec import MEMORY_ENERGY
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.twin import Floats

GAP_US = 1.0
"""Between two kernels that are queued on one stream."""

SLOWEST_SHARE = 0.02
"""Under a very low power limit a GPU skips cycles, which acts like a clock below its lowest."""

_CLOCK_SHARES = np.array([SLOWEST_SHARE, 0.15, 0.3, 0.45, 0.55, 0.62, 0.69, 0.76, 0.82, 0.88, 0.94, 1.0])


class Demand(NamedTuple):
    """One entry for each kernel. Cycles are those of the busiest SM."""

    launches: Floats
    serial_cycles: Floats
    """Latency that nothing overlaps."""
    cycles: Floats
    memory_us: Floats
    overlap: Floats
    floor_us: Floats
    """Its bytes at the memory's full bandwidth, which no kernel is allowed to beat."""
    sm_share: Floats
    tensor_flops: Floats
    """In 16-bit FLOPs of the same cost."""
    vector_flops: Floats
    cache_bytes: Floats
    memory_bytes: Floats
    activity: Floats
    """Scales the energy of its FLOPs and cache bytes."""

    def time_us(self, gpu: Gpu, clock_mhz: ArrayLike) -> Floats:
        """`clock_mhz` is one clock, one for each kernel, or a column of them."""
        clock, tuning = np.asarray(clock_mhz, np.float64), gpu.tuning
        launch = self.launches * tuning.launch_us * (1 + gpu.spec.clock_mhz / clock) / 2
        work = soft_maximum(self.cycles / clock, self.memory_us, self.overlap)
        return np.asarray(np.maximum(launch + self.serial_cycles / clock + work, self.floor_us))

    def dynamic_uj(self, gpu: Gpu, clock_mhz: ArrayLike, time_us: Floats) -> Floats:
        """The energy above idle."""
        clock, tuning = np.asarray(clock_mhz, np.float64), gpu.tuning
        work = self.tensor_flops * tuning.tensor_pj + self.vector_flops * tuning.vector_pj
        work += self.cache_bytes * tuning.cache_pj
        ticking = self.sm_share * gpu.spec.sms * tuning.cycle_pj * clock * time_us
        memory = self.memory_bytes * tuning.memory_pj * MEMORY_ENERGY[gpu.spec.memory_type]
        return np.asarray(
            (
                (work * self.activity + ticking) * gpu.curve.voltage_at(clock) ** tuning.voltage_exponent
                + memory
            )
            * 1e-6
        )

    def clock_within(self, gpu: Gpu, limit_w: float) -> Floats:
        """For each kernel, the highest clock at which it draws no more than this."""
        clocks = _CLOCK_SHARES * gpu.spec.clock_mhz
        time = self.time_us(gpu, clocks[:, None])
        power = gpu.curve.idle_at(clocks)[:, None] + self.dynamic_uj(gpu, clocks[:, None], time) / time
        above = np.clip((power <= limit_w).sum(axis=0), 1, len(clocks) - 1)
        kernels = np.arange(len(above))
        low, high = power[above - 1, kernels], power[above, kernels]
        between = np.clip((limit_w - low) / np.maximum(high - low, 1e-9), 0, 1)
        return np.asarray(clocks[above - 1] + between * (clocks[above] - clocks[above - 1]))


def soft_maximum(first: Floats, second: Floats, sharpness: float | Floats) -> Floats:
    """Two activities that overlap imperfectly: never less than the longer, nor more than their sum."""
    longer = np.maximum(np.maximum(first, second), 1e-12)
    return np.asarray(longer * (1 + (np.minimum(first, second) / longer) ** sharpness) ** (1 / sharpness))


def bytes_per_us(gpu: Gpu) -> float:
    return gpu.spec.memory_gb_per_s * 1e3


def reached_bytes_per_us(gpu: Gpu) -> float:
    """What a kernel that only streams gets of it."""
    spec, tuning = gpu.spec, gpu.tuning
    share = spec.memory_clock_share * (tuning.ecc_efficiency if spec.inline_ecc else 1)
    return bytes_per_us(gpu) * share * tuning.memory_efficiency


def tensor_cost(gpu: Gpu, flops_per_cycle: Floats) -> Floats:
    """What a FLOP at some precision costs the tensor cores, as a multiple of one at 16 bits."""
    return gpu.spec.flops_per_cycle.get("fp16", 256) / flops_per_cycle
