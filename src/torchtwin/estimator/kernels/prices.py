"""What each distinct piece of work costs on one GPU, at any clock. The order of ops plays no part."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from torchtwin.estimator.kernels.attention import attention_demand
from torchtwin.estimator.kernels.demand import Demand
from torchtwin.estimator.kernels.gemm import gemm_demand
from torchtwin.estimator.kernels.streaming import streaming_demand
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.ops.kernels import AttentionKernel, GemmKernel, KernelShape, StreamingKernel
from torchtwin.twin import Floats, Ints

_MODELS: dict[type, Callable[[Floats, Gpu], Demand]] = {
    GemmKernel: gemm_demand,
    AttentionKernel: attention_demand,
    StreamingKernel: streaming_demand,
}


@dataclass(frozen=True, eq=False)
class KernelTable:
    """The kernels of some items, such as calls. An item may have none, or several."""

    columns: dict[type, Floats]
    owner: Ints
    items: int

    @classmethod
    def of(cls, items: Sequence[Iterable[KernelShape]]) -> "KernelTable":
        rows: dict[type, list[KernelShape]] = {kind: [] for kind in _MODELS}
        owners: dict[type, list[int]] = {kind: [] for kind in _MODELS}
        for owner, shapes in enumerate(items):
            for shape in shapes:
                rows[type(shape)].append(shape)
                owners[type(shape)].append(owner)
        columns = {
            kind: np.fromiter(chain.from_iterable(found), np.float64).reshape(len(found), -1).T
            for kind, found in rows.items()
            if found
        }
        return cls(
            columns, np.array([owner for kind in columns for owner in owners[kind]], np.int64), len(items)
        )

    def demand(self, gpu: Gpu) -> Demand:
        parts = [_MODELS[kind](columns, gpu) for kind, columns in self.columns.items()]
        return Demand(*np.concatenate(parts, axis=1) if parts else np.zeros((len(Demand._fields), 0)))

    def totals(self, values: Floats) -> Floats:
        """From a figure for each kernel, their sum for each item."""
        return np.bincount(self.owner, values, self.items).astype(np.float64)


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
    def of(cls, items: Sequence[Sequence[KernelShape]], gpu: Gpu) -> "Prices":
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
        return Costs(*map(self.table.totals, (*self.of_kernels(clock_mhz), self.demand.launches)))

    def of_kernels(self, clock_mhz: float | Floats) -> tuple[Floats, Floats]:
        """Each one's time and its energy above idle. A column of clocks gives a row for each."""
        clocks = np.minimum(self.highest_mhz, clock_mhz)
        time = self.demand.time_us(self.gpu, clocks)
        # A kernel that slows itself also lowers the voltage, and with it the idle power.
        idle_saved = (self.gpu.curve.idle_at(clock_mhz) - self.gpu.curve.idle_at(clocks)) * time
        return time, np.maximum(self.demand.dynamic_uj(self.gpu, clocks, time) - idle_saved, 0)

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
