"""What each distinct piece of work costs on one GPU, at any clock. The order of ops plays no part."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchtwin.estimator.kernels.demand import Demand
from torchtwin.estimator.kernels.shapes import Shape
from torchtwin.estimator.kernels.table import KernelTable
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.twin.columns import Floats


class Costs(NamedTuple):
    """One entry for each item, and a last one of zero for the index NONE."""

    time_us: Floats
    dynamic_uj: Floats
    """The energy above idle."""
    launches: Floats


class Usage(NamedTuple):
    """For each item, how long each unit would need at its peak rate. Over its time, that is utilisation."""

    tensor_us: Floats
    vector_us: Floats
    cache_us: Floats
    memory_us: Floats


@dataclass(frozen=True, eq=False)
class Prices:
    gpu: Gpu
    table: KernelTable
    demand: Demand
    highest_mhz: Floats
    """For each kernel, the clock above which it would pass the board's peak power."""

    @classmethod
    def of(cls, items: Sequence[Sequence[Shape]], gpu: Gpu) -> "Prices":
        """`items` holds the kernels of each piece of work, as `kernels_of` gives them for a call."""
        return cls.from_table(KernelTable.of([*items, ()]), gpu)

    @classmethod
    def from_table(cls, table: KernelTable, gpu: Gpu) -> "Prices":
        demand = table.demand(gpu)
        return cls(
            gpu, table, demand, demand.clock_within(gpu, gpu.spec.power_limit_w * gpu.tuning.peak_share)
        )

    def at(self, clock_mhz: float | Floats) -> Costs:
        """`clock_mhz` is one clock, or one for each kernel."""
        clocks, totals = np.minimum(self.highest_mhz, clock_mhz), self.table.totals
        time = self.demand.time_us(self.gpu, clocks)
        # A kernel that slows itself also lowers the voltage, and with it the idle power.
        idle_saved = (self.gpu.curve.idle_at(clock_mhz) - self.gpu.curve.idle_at(clocks)) * time
        energy = np.maximum(self.demand.dynamic_uj(self.gpu, clocks, time) - idle_saved, 0)
        return Costs(totals(time), totals(energy), totals(self.demand.launches))

    def usage(self, clock_mhz: float) -> Usage:
        spec, demand, totals = self.gpu.spec, self.demand, self.table.totals
        cycles_per_us = np.minimum(self.highest_mhz, clock_mhz) * spec.sms
        # The cache's own peak is about twice what a streaming kernel gets from it.
        cache_bytes_per_cycle = 2 * max(self.gpu.tuning.cache_bytes_per_cycle, 32)
        return Usage(
            totals(demand.tensor_flops / (spec.flops_per_cycle.get("fp16", 256) * cycles_per_us)),
            totals(demand.vector_flops / (spec.flops_per_cycle["fp32"] * cycles_per_us)),
            totals(demand.cache_bytes / (cache_bytes_per_cycle * cycles_per_us)),
            totals(demand.memory_bytes / (spec.memory_gb_per_s * 1e3)),
        )
