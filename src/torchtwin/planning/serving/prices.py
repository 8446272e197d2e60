"""What any batch asks of a GPU, from the estimator's prices of its ops at a grid of sizes.

A batch runs on one stream, so its time is the sum of its ops'. Each op depends on few of its sizes, which lets a
million batches share a few dozen pricings.
"""

import math
from bisect import bisect_left
from enum import IntEnum
from functools import cache, lru_cache
from itertools import pairwise

import numpy as np
from msgspec import structs

from torchtwin.estimator import Machine
from torchtwin.estimator.friction import lag_of_slowest
from torchtwin.estimator.kernels.demand import GAP_US, SLOWEST_SHARE
from torchtwin.estimator.kernels.prices import Prices
from torchtwin.estimator.power import CLOCK_STEP_MHZ
from torchtwin.hardware.clusters import PeerAllReduce
from torchtwin.hardware.network import Network
from torchtwin.ops import Cuda, Family, family, kernels_of
from torchtwin.planning.blocks import Line
from torchtwin.planning.serving.passes import Passes
from torchtwin.planning.serving.writer import PIPELINE, Batch, Work
from torchtwin.twin import Floats

_CLOCK_SHARES = (1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.2, SLOWEST_SHARE)
CLOCKS = len(_CLOCK_SHARES)
ENERGY, LAUNCHES, PARTS = CLOCKS, 2 * CLOCKS, 2 * CLOCKS + 1
"""A price has a time at each clock, an energy above idle at each, its launches, and then the parts of its time."""

_DOUBLING = [0, *(1 << power for power in range(48))]
_FINE = sorted({*_DOUBLING, *(24 << power for power in range(44))})
_COARSE = [0, 1, *_DOUBLING[2::2]]
_GRIDS = {
    Work.TOKENS: [_FINE],
    Work.EXPERTS: [_FINE],
    Work.DECODE: [_DOUBLING, [0, *_DOUBLING[8:]]],
    Work.PREFILL: [_COARSE, [1, 128, *(each for each in _FINE if each >= 512)], [0, *_COARSE[7:]]],
    Work.HEAD: [_DOUBLING],
}
"""For each of a `Batch`'s sizes that the work depends on. They are finest where the time is furthest from linear."""


class Part(IntEnum):
    """Of a batch's time on the GPU."""

    GEMM = 0
    EXPERTS = 1
    ATTENTION = 2
    OTHER_KERNELS = 3
    COMMUNICATION = 4


class BatchPrices:
    """`of(work, *sizes)` and `sending_us(tokens)` remember their answers."""

    def __init__(self, passes: Passes, machine: Machine) -> None:
        layout, gpu, tuning = passes.layout, machine.gpu, passes.layout.kernels
        own = PeerAllReduce(tuning.all_reduce_us * 1e-6, min(tuning.all_reduce_efficiency, 1))
        cluster = structs.replace(machine.cluster, peer_all_reduce=own, host_per_peer=0.0)
        self.passes, self.machine = passes, Machine(cluster, gpu, machine.settings)
        top = machine.settings.clock_mhz or gpu.spec.clock_mhz
        lower = (max(top * share // CLOCK_STEP_MHZ, 1) * CLOCK_STEP_MHZ for share in _CLOCK_SHARES[1:])
        self.clocks_mhz = [top, *lower]
        self._network, self._cuda = Network(cluster), Cuda(gpu.spec.flops_per_cycle)
        self._groups = [cluster.layout(each, layout.gpus) for each in passes.groups(0)]
        self._lag = 1 + lag_of_slowest(layout.gpus)
        self.of = lru_cache(maxsize=1 << 16)(self._interpolated)
        self._at_node, self.sending_us = cache(self._priced), cache(self._sending_us)

    def _interpolated(self, work: Work, *sizes: int) -> Floats:
        for at, (size, grid) in enumerate(zip(sizes, _GRIDS[work], strict=True)):
            if grid[above := bisect_left(grid, size)] != size:
                low, high = grid[above - 1 : above + 1]
                first, second = (self.of(work, *sizes[:at], each, *sizes[at + 1 :]) for each in (low, high))
                return np.asarray(first + (size - low) / (high - low) * (second - first))
        return self._at_node(work, *sizes)

    def _priced(self, work: Work, *sizes: int) -> Floats:
        batch, passes = Batch(0, 0, *sizes) if work is Work.PREFILL else Batch(*sizes), self.passes
        written = [
            (passes.written(piece, batch, (work,)).lines, count) for piece, count in passes.counts.items()
        ]
        lines, price = [line for own, _ in written for line in own], np.zeros(PARTS + len(Part))
        if not lines:
            return price
        counts = np.array([count for own, count in written for _ in own])
        prices = Prices.of([kernels_of(line.call, self._cuda) for line in lines], self.machine.gpu)
        owner, launches = prices.table.owner, prices.demand.launches
        kernels_us, energies_uj = prices.of_kernels(np.array(self.clocks_mhz)[:, None])
        kernels_us = (kernels_us + launches * GAP_US) * self._lag * counts[owner]
        transfers_us = np.array(list(map(self._transfer_us, lines)))
        price[:CLOCKS], price[ENERGY:LAUNCHES] = kernels_us.sum(axis=1), energies_uj @ counts[owner]
        price[LAUNCHES] = launches @ counts[owner] + counts @ (transfers_us > 0)
        price[PARTS:] = np.bincount(np.array(list(map(_part_of, lines)))[owner], kernels_us[0], len(Part))
        price[[*range(CLOCKS), PARTS + Part.COMMUNICATION]] += counts @ transfers_us
        return price

    def _transfer_us(self, line: Line) -> float:
        if (each := line.call.collective) is None:
            return 0.0
        return self._network.transfer(each.kind, each.message_bytes, self._groups[each.group]).steady_s * 1e6

    def _sending_us(self, tokens: int) -> float:
        """From each stage to the next."""
        ranks, nbytes = self.passes.groups(0)[PIPELINE], 2 * tokens * self.passes.model.hidden
        pairs = (self.machine.cluster.layout(pair, self.passes.layout.gpus) for pair in pairwise(ranks))
        return math.fsum(self._network.transfer("send", nbytes, pair).steady_s for pair in pairs) * 1e6


def _part_of(line: Line) -> Part:
    if (kind := family(line.call)) is Family.GEMM:
        return Part.EXPERTS if line.module == "experts" else Part.GEMM
    return Part.ATTENTION if kind is Family.ATTENTION else Part.OTHER_KERNELS
