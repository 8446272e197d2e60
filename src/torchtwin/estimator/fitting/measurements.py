"""Measured kernels and runs, in the form in which a fit compares them with the models."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Protocol

import numpy as np

from torchtwin.estimator.kernels.shapes import Shape
from torchtwin.estimator.kernels.table import KernelTable
from torchtwin.estimator.pricing import Prices
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.twin.columns import Floats, Ints

Regime = Literal["burst", "sustained"]


class Measurements(Protocol):
    @property
    def board(self) -> str: ...

    @property
    def source(self) -> str: ...

    @property
    def time_us(self) -> Floats: ...

    @property
    def power_w(self) -> Floats:
        """NaN where it was not measured."""

    @property
    def weight(self) -> Floats:
        """How much each entry counts. A set's entries add up to about 1."""

    @property
    def special(self) -> bool:
        """It times attention or fp8 with other work mixed in, so it may move only their own constants."""

    def predict(self, gpu: Gpu) -> tuple[Floats, Floats]:
        """The time and the power of each entry."""


@dataclass(frozen=True, eq=False)
class KernelSet:
    """Operators that were each timed on their own."""

    board: str
    source: str
    kernels: Sequence[Sequence[Shape]]
    time_us: Floats
    power_w: Floats
    weight: Floats
    regime: Regime = "burst"
    """Whether each ran for long enough to be held to the power limit."""
    overhead_us: float = 0.0
    """What the method adds to each time."""
    special: bool = False
    paths: tuple[Path, ...] = ()
    """The trace that it came from, if it did."""

    @cached_property
    def _table(self) -> KernelTable:
        return KernelTable.of(self.kernels)

    def predict(self, gpu: Gpu) -> tuple[Floats, Floats]:
        demand, tuning, totals = self._table.demand(gpu), gpu.tuning, self._table.totals
        share = tuning.sustained_share if self.regime == "sustained" else tuning.peak_share
        clocks = demand.clock_within(gpu, gpu.spec.power_limit_w * share)
        time = demand.time_us(gpu, clocks)
        energy = demand.dynamic_uj(gpu, clocks, time) + gpu.curve.idle_at(clocks) * time
        return totals(time) + self.overhead_us, totals(energy) / totals(time)


@dataclass(frozen=True, eq=False)
class RunSet:
    """Whole passes of models on one stream, each at a known clock and waited for at its end."""

    board: str
    source: str
    kernels: Sequence[Sequence[Shape]]
    clock_mhz: Floats
    item: Ints
    """A row for each run: what each of its ops launches, padded with an item that has no kernels."""
    launches: Floats
    """Shaped like `item`: the operators that the host issues."""
    time_us: Floats
    power_w: Floats
    weight: Floats
    special: bool = False

    @cached_property
    def _table(self) -> KernelTable:
        return KernelTable.of(self.kernels)

    @cached_property
    def _kernel_clocks(self) -> Floats:
        """No two runs share an item."""
        clocks = np.zeros(self._table.items)
        clocks[self.item] = self.clock_mhz[:, None]
        return clocks[self._table.owner]

    def predict(self, gpu: Gpu) -> tuple[Floats, Floats]:
        """The timeline of a single stream, for all runs at once."""
        costs = Prices.from_table(self._table, gpu).at(self._kernel_clocks)
        device = (costs.time_us + costs.launches * gpu.tuning.op_list_gap_us)[self.item]
        queued = np.cumsum(device, axis=1)
        waited = (np.cumsum(self.launches, axis=1) * gpu.tuning.host_us - queued + device).max(axis=1)
        time = queued[:, -1] + waited
        return time, gpu.curve.idle_at(self.clock_mhz) + costs.dynamic_uj[self.item].sum(axis=1) / time
