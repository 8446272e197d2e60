"""How long a round of batches takes, with the engine's host beside it and under the GPU's power limit."""

from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

import numpy as np

from torchtwin.estimator import Job, Machine, Settings, Simulation
from torchtwin.estimator.power import allowed_power_w
from torchtwin.models import Experts
from torchtwin.planning.serving.engines import LARGEST_BLACKWELL_GRAPH, LARGEST_GRAPH, Host
from torchtwin.planning.serving.prices import CLOCKS, ENERGY, LAUNCHES, PARTS, BatchPrices
from torchtwin.planning.serving.writer import Batch, Work
from torchtwin.twin import Floats

_KEPT_BITS = 6
"""Of a length, so that like batches share a price."""


class Round(NamedTuple):
    """One batch from each rank that steps with the others, or from each of a pipeline's micro-batches."""

    seconds: float
    energy_j: float
    """Of the mean GPU."""
    clock_mhz: float


class Rounds:
    def __init__(self, prices: BatchPrices, host: Host) -> None:
        passes, machine = prices.passes, prices.machine
        self.prices, self.host, self.layout = prices, host, passes.layout
        self.idle_w: list[float] = machine.gpu.curve.idle_at(prices.clocks_mhz).tolist()
        self._allowed_w = allowed_power_w(machine.gpu, machine.settings.power_limit_w)
        layers = passes.model.layers
        self._stage_share = max(map(len, self.layout.stage_layers(len(layers)))) / len(layers)
        is_blackwell = machine.gpu.spec.chip == "gb100"
        self._largest_graph = (
            LARGEST_BLACKWELL_GRAPH if is_blackwell else LARGEST_GRAPH
        ) * self.layout.cuda_graphs
        self._expert_layers = sum(isinstance(layer.mlp, Experts) for layer in layers)

    def of(self, batches: Sequence[Batch], clock: int = 0) -> Round:
        """`clock` is the place, among those that are priced, of the highest that the GPUs may take."""
        host, clocks = self.host, self.prices.clocks_mhz
        if len(batches) == 1 and self.layout.gpus == self.layout.tp:
            requests, launched = batches[0].requests, self._launched(batches[0])
            price = self._whole(batches[0]).tolist()
        else:
            requests = max([each.decodes + each.chunks for each in batches])
            launched = max(map(self._launched, [max(batches), *(each for each in batches if each.chunks)]))
            price = (self._in_step(batches) if self.layout.pp == 1 else self._piped(batches)).tolist()
        host_us = host.batch_us + host.request_us * requests
        host_us += launched * (host.launch_us * price[LAUNCHES] + host.experts_us * self._expert_layers)
        gap_us, before = host.gap_us + host.request_gap_us * requests, (0.0, 0.0)
        for at in range(clock, CLOCKS):
            time_us = max(price[at], host_us) + gap_us
            energy_uj = price[ENERGY + at] + self.idle_w[at] * time_us
            over_uj = energy_uj - self._allowed_w * time_us
            if over_uj <= 0 and at == clock:
                return Round(time_us * 1e-6, energy_uj * 1e-6, clocks[at])
            if over_uj <= 0:  # The limit holds it between two clocks.
                share = over_uj / (over_uj - before[0])
                seconds = (time_us + share * (before[1] - time_us)) * 1e-6
                return Round(
                    seconds, self._allowed_w * seconds, clocks[at] + share * (clocks[at - 1] - clocks[at])
                )
            before = over_uj, time_us
        # Below any clock, all that is left is to stand idle for part of the time.
        seconds = price[LAUNCHES - 1] / max(self._allowed_w - self.idle_w[-1], 1e-3) * 1e-6
        return Round(seconds, self._allowed_w * seconds, clocks[-1])

    def parts_us(self, batch: Batch) -> Floats:
        """Of its time on all stages, at the highest clock."""
        return self._whole(batch)[PARTS:]

    def simulate(self, batch: Batch, clock: int = 0) -> Simulation:
        """Op by op, for a timeline."""
        machine, host_us = self.prices.machine, self._launched(batch) * self.host.launch_us
        settings = Settings(self.prices.clocks_mhz[clock], machine.settings.power_limit_w, host_us)
        return Job(self.prices.passes.twin(batch), Machine(machine.cluster, machine.gpu, settings)).simulate()

    def _whole(self, batch: Batch) -> Floats:
        tokens = self._padded(batch)
        price = self._own(batch, tokens) + self.prices.of(Work.HEAD, batch.requests)
        return price + self.prices.of(Work.EXPERTS, tokens) if self._expert_layers else price

    def _in_step(self, batches: Sequence[Batch]) -> Floats:
        """The ranks meet at each layer's experts, so the one with most to do sets the pace."""
        of, ranks = self.prices.of, self.layout.dp
        counted = [(each, 1) for each in batches if each.chunks]
        if plain := [
            each for each in batches if not each.chunks
        ]:  # They differ little, so two stand for them all.
            decodes, context = (sum(each) / len(plain) for each in list(zip(*plain, strict=True))[:2])
            counted += [(max(plain), 0), (Batch(round(decodes), context), len(plain))]
        tokens, counts = [self._padded(batch) for batch, _ in counted], [count for _, count in counted]
        own = np.array(
            [
                self._own(batch, size) + of(Work.HEAD, batch.requests)
                for (batch, _), size in zip(counted, tokens, strict=True)
            ]
        )
        price = own.max(axis=0)
        price[ENERGY:LAUNCHES] = counts @ own[:, ENERGY:LAUNCHES] / ranks
        return np.asarray(price + of(Work.EXPERTS, _rounded(max(sum(map(mul, tokens, counts)) / ranks, 1))))

    def _piped(self, batches: Sequence[Batch]) -> Floats:
        """A round lasts until the last stage has run every batch, and each batch has passed every stage."""
        whole = np.array(list(map(self._whole, batches)))
        heads = np.array([self.prices.of(Work.HEAD, each.requests) for each in batches])
        hops_us = np.array([[self.prices.sending_us(_rounded(each.tokens))] for each in batches])
        price = np.maximum(
            ((whole - heads) * self._stage_share + heads).sum(axis=0), (whole + hops_us).max(axis=0)
        )
        price[ENERGY:LAUNCHES] = whole[:, ENERGY:LAUNCHES].sum(axis=0) / self.layout.pp
        price[LAUNCHES] = whole[:, LAUNCHES].max()
        return np.asarray(price)

    def _own(self, batch: Batch, tokens: int) -> Floats:
        of = self.prices.of
        price = of(Work.TOKENS, tokens)
        if batch.decodes:
            price = price + of(Work.DECODE, _rounded(batch.decodes), _rounded(batch.context))
        if batch.chunks:
            price = price + of(Work.PREFILL, batch.chunks, _rounded(batch.chunk), _rounded(batch.earlier))
        return price

    def _launched(self, batch: Batch) -> float:
        """The share of the host's work on its kernels that no CUDA graph spares."""
        if batch.tokens > self._largest_graph or (batch.chunks and not self.layout.engine.graphs_prefill):
            return 1.0
        return min(self.host.piecewise_share, 0.99) if batch.chunks else 0.0

    def _padded(self, batch: Batch) -> int:
        """To the size of a CUDA graph."""
        tokens = batch.tokens
        if tokens <= 2 or self._launched(batch) == 1:
            return _rounded(tokens)
        step = 4 if tokens <= 4 else 8 if tokens <= 256 else 16
        return _rounded(-(-tokens // step) * step)


def _rounded(size: float) -> int:
    whole = int(size + 0.5)
    dropped = whole.bit_length() - _KEPT_BITS
    return whole if dropped <= 0 else (whole + (1 << dropped - 1)) >> dropped << dropped
