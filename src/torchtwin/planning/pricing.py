"""Twins of the reference strategies, and what the cluster estimator makes of them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

from msgspec import structs

from torchtwin.estimator import Job, Machine, Simulation
from torchtwin.estimator.bands import Likeness
from torchtwin.estimator.likeness import likeness_together
from torchtwin.estimator.memory import footprint
from torchtwin.estimator.pricing import price
from torchtwin.estimator.requests import StepRequests
from torchtwin.hardware.nccl_buffers import buffer_bytes
from torchtwin.hardware.network import Network
from torchtwin.planning.blocks import Library, join
from torchtwin.planning.stages import Stages
from torchtwin.planning.template import PIECES, Template
from torchtwin.results.estimate import Memory
from torchtwin.strategies.config import ModelConfig
from torchtwin.strategies.layout import Layout
from torchtwin.twin import Group, Program, Rank, Step, Twin
from torchtwin.twin.allocator_settings import AllocatorSettings

HOST_FACTOR = 2.43
"""A training framework's host time for each kernel, as a multiple of the target's own figure, which is for
plain inference. A fused kernel stands for several calls, and backward runs in Python too. Fitted."""

_LANES = 4
_PROBED_PASSES = 8
_STEADY_MICRO_BATCHES = 32
_MOST_LAYER_PASSES = 1 << 17
_MOST_ELEMENTS = 500_000_000_000


class Cost(NamedTuple):
    time_us: float
    energy_j: float
    """Of one device."""


class Pricer:
    """It traces once for all the layouts that differ only in their pipeline and their replicas."""

    def __init__(self, config: ModelConfig, machine: Machine) -> None:
        self.config, self.machine = config, machine
        self._library, self._network = Library(), Network(machine.cluster)
        self._stages = lru_cache(maxsize=4)(self._make_stages)
        self._probe = cache(self._make_probe)
        self._replica_group = cache(lambda tp, dp, gpus: machine.cluster.layout(range(0, tp * dp, tp), gpus))

    def twin(self, layout: Layout) -> Twin:
        stages = self._stages(layout)
        return self._twin(layout, [stages.program(stage) for stage in range(layout.pp)])

    def simulate(self, layout: Layout) -> Simulation:
        return Job(self.twin(layout), self.machine).simulate()

    def cost(self, layout: Layout) -> tuple[Cost, Likeness]:
        """Of the whole step. Once the pipeline is steady, each further micro-batch adds the same."""
        runs = [(each.micro_batches, self.simulate(each)) for each in shortened(layout)]
        time_us = _extended(layout, [(count, run.step_us) for count, run in runs])
        energy_j = _extended(layout, [(count, run.energy_j) for count, run in runs])
        return Cost(time_us, energy_j / layout.world_size), likeness_together(runs[-1][1])

    def memory(self, layout: Layout) -> tuple[int, Memory]:
        """The tensors on the fullest device, which holds the first or the last stage, and what it has left."""
        # One forward for one backward keeps a bounded number of micro-batches, so a few rounds show the peak.
        enough = 3 * layout.pp if layout.interleave > 1 else layout.pp + 1
        bounded = layout.schedule == "1f1b" or layout.pp == 1
        counts = (
            [min(layout.micro_batches, enough)]
            if bounded
            else [each.micro_batches for each in shortened(layout)]
        )
        found = []
        for stage in {0, layout.pp - 1}:
            points = [self._needs(self._stages(layout).program(stage, count)) for count in counts]
            peak, memory = points[-1]
            if len(points) > 1:
                figures = [
                    (nbytes, each.allocator_slack_bytes, each.headroom_bytes) for nbytes, each in points
                ]
                peak, slack, headroom = (
                    round(_extended(layout, list(zip(counts, each, strict=True))))
                    for each in zip(*figures, strict=True)
                )
                memory = structs.replace(
                    memory, allocator_slack_bytes=slack, headroom_bytes=headroom, parts=None
                )
            found.append((peak, memory))
        return min(found, key=lambda pair: pair[1].headroom_bytes)

    def _needs(self, program: Program) -> tuple[int, Memory]:
        gpu, alone = self.machine.gpu, Twin((Rank(0, (Step(program),)),), "fake")
        buffers = buffer_bytes(program.calls, (), gpu.name)
        found = footprint(StepRequests(price(alone, gpu)), AllocatorSettings(), 0, buffers)
        assert found.peak_memory_bytes and found.memory
        return found.peak_memory_bytes, found.memory

    def floor(self, layout: Layout) -> Cost:
        """What a layout costs at the least, from its pieces simulated alone. It only orders a search."""
        layer, ends, head = self._probe(_traced(layout))
        layers, count, pp = self.config.layers / layout.pp, layout.micro_batches, layout.pp
        time_us = (
            count * (layers * layer.time_us + head.time_us)
            + (pp - 1) * layers / layout.interleave * layer.time_us
        )
        if layout.dp > 1:
            unit = _template(self.config, _traced(layout)).units["layer"][0]
            group = self._replica_group(layout.tp, layout.dp, layout.world_size)
            gather = self._network.transfer("all_gather", unit.weights.nbytes, group).seconds
            scatter = self._network.transfer("reduce_scatter", unit.gradient.nbytes, group).seconds
            traffic_s = count * (2 * gather + scatter) if layout.shard == "full" else gather + scatter
            time_us = max(time_us, layers * traffic_s * 1e6)
        busy = Cost(*(count * (layers * own + rest / pp) for own, rest in zip(layer, ends, strict=True)))
        idle_w = float(self.machine.gpu.curve.idle_w[0])
        return Cost(time_us, busy.energy_j + max(time_us - busy.time_us, 0) * 1e-6 * idle_w)

    def _twin(self, layout: Layout, programs: list[Program]) -> Twin:
        """Every rank lists its groups in the order that `replicas.py` numbers them in.

        Replicas fall on the nodes in a pattern that repeats, so the twin holds only the first round of it.
        """
        tp, gpus, stage_size = layout.tp, layout.world_size, layout.tp * layout.dp
        group = cache(lambda name, ranks: Group(tuple(ranks), name))
        held, ranks = min(math.lcm(tp, self.machine.cluster.gpus_per_node), stage_size), []
        for first, step in zip(range(0, gpus, stage_size), map(Step, programs), strict=True):
            for place in range(held):
                rank, pipeline = first + place, range(place, gpus, stage_size)
                groups = (
                    group("tensor", range(rank - rank % tp, rank - rank % tp + tp)),
                    group("data", range(first + rank % tp, first + stage_size, tp)),
                    group("world", range(gpus)),
                    group("tied", (pipeline[0], pipeline[-1])),
                    *(group(f"lane {lane}", pipeline) for lane in range(_LANES)),
                )
                ranks.append(Rank(rank, (step,), groups))
        return Twin(tuple(ranks), "fake", gpus)

    def _make_stages(self, layout: Layout) -> Stages:
        return Stages(self.config, layout, _template(self.config, _traced(layout)), self._library)

    def _make_probe(self, traced: Layout) -> tuple[Cost, Cost, Cost]:
        """Both passes of a layer, of the embedding and the head together, and of the head."""
        costs = {}
        for piece in PIECES:
            block = join([self._stages(traced).passes(piece).repeated(_PROBED_PASSES, micro_batch=1)])
            simulated = Job(self._twin(traced, [self._library.program(block)]), self.machine).simulate()
            costs[piece] = Cost(
                simulated.step_us / _PROBED_PASSES, simulated.energy_j / traced.tp / _PROBED_PASSES
            )
        ends = Cost(*(first + last for first, last in zip(costs["embedding"], costs["head"], strict=True)))
        return costs["layer"], ends, costs["head"]


def shortened(layout: Layout) -> list[Layout]:
    """What is simulated of it: itself, or if it has very many micro-batches, two steps with fewer."""
    steady = layout.pp * max(4, -(-_STEADY_MICRO_BATCHES // layout.pp))
    if layout.micro_batches <= 3 * steady:
        return [layout]
    return [replace(layout, batch=count * layout.dp * layout.micro_batch) for count in (steady, 2 * steady)]


def beyond_limits(config: ModelConfig, layout: Layout) -> str | None:
    """Why it is too large to trace or to simulate, if it is."""
    if config.layers * shortened(layout)[-1].micro_batches > _MOST_LAYER_PASSES:
        return (
            f"{config.layers:,} layers with --pp {layout.pp} and {layout.micro_batches:,} micro-batches take more "
            f"than {_MOST_LAYER_PASSES:,} passes of a layer to simulate"
        )
    scores = config.heads * layout.seq if layout.attention == "eager" else 0
    widest = max(config.vocabulary, config.expanded_width, config.qkv_width, config.hidden)
    if max(config.hidden * widest, layout.micro_batch * layout.seq * max(widest, scores)) > _MOST_ELEMENTS:
        return (
            f"with --micro-batch {layout.micro_batch} and --seq {layout.seq}, one of this model's tensors has "
            f"more than {_MOST_ELEMENTS:,} elements"
        )
    return None


def _extended(layout: Layout, points: Sequence[tuple[int, float]]) -> float:
    """A figure at the layout's own number of micro-batches, on the line through one point or two."""
    (few, low), (more, high) = points[0], points[-1]
    return high + (high - low) * (layout.micro_batches - more) / (more - few) if more > few else high


def model_flops(config: ModelConfig, layout: Layout) -> int:
    """Of one step on all devices, without what is recomputed."""
    return (
        _template(config, _traced(layout)).useful_flops(config.layers)
        * layout.tp
        * layout.batch
        // layout.micro_batch
    )


def _traced(layout: Layout) -> Layout:
    """What is left of a layout that decides the ops of one layer."""
    return replace(
        layout,
        batch=layout.micro_batch,
        pp=1,
        dp=1,
        shard="none",
        schedule="1f1b",
        interleave=1,
        sequence_parallel=layout.splits_sequence,
    )


def _template(config: ModelConfig, traced: Layout) -> Template:
    return _cached_trace(replace(config, layers=1), traced)


@lru_cache(maxsize=512)
def _cached_trace(config: ModelConfig, traced: Layout) -> Template:
    from torchtwin.planning.tracing import trace  # PyTorch takes seconds to load.

    return trace(config, traced)
