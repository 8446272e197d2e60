"""What each pass of each piece costs, from one micro-batch that the estimator simulates op by op.

Between two waits of the host, a pass is as good as one long kernel and the host's time to launch it. Whole steps are
simulated in those, so their cost does not grow with the ops in a layer.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from torchtwin.estimator import Job, Machine, Simulation
from torchtwin.estimator.fabric import Fabric
from torchtwin.estimator.power import allowed_power_w
from torchtwin.estimator.simulator import Action, Timeline, simulate
from torchtwin.ops import Call, Family, family
from torchtwin.planning.blocks import Library, Line, join
from torchtwin.planning.groups import On, groups_of
from torchtwin.planning.passes.pieces import Piece, Pieces, Way
from torchtwin.twin import Floats, Group, Ints, Phase, Rank, Step, Twin

PASS = "torchtwin::pass"

_LAYERS_PROBED = 6
"""They are in the model's proportions, since the mix of kernels decides the clock."""


class Part(IntEnum):
    """Of a step's time. Communication counts where nothing hides it."""

    GEMM = 0
    ATTENTION = 1
    OTHER_KERNELS = 2
    RECOMPUTATION = 3
    OPTIMIZER = 4
    TENSOR_PARALLEL = 5
    CONTEXT_PARALLEL = 6
    EXPERT_PARALLEL = 7
    DATA_PARALLEL = 8
    PIPELINE = 9
    OFFLOADING = 10
    CONTENTION = 11
    STRAGGLERS = 12
    HOST = 13


OF_KERNELS = np.isin(list(Part), (*range(Part.OPTIMIZER + 1), Part.CONTENTION, Part.STRAGGLERS))
_FAMILIES = {Family.GEMM: Part.GEMM, Family.ATTENTION: Part.ATTENTION}
_GROUPS = {
    **dict.fromkeys((On.TENSOR, On.EXPERT_TENSOR), Part.TENSOR_PARALLEL),
    On.CONTEXT: Part.CONTEXT_PARALLEL,
    On.EXPERTS: Part.EXPERT_PARALLEL,
    **dict.fromkeys((On.SHARDS, On.EXPERT_SHARDS, On.COPIES, On.EXPERT_COPIES), Part.DATA_PARALLEL),
}


def part_of(call: Call) -> Part:
    if call.collective:
        return _GROUPS.get(On(min(call.collective.group, On.LANES)), Part.PIPELINE)
    if call.name.startswith("cuda::") or any(
        spec.device == "cpu" for spec in call.input_tensors + call.output_tensors
    ):
        return Part.OFFLOADING
    return _FAMILIES.get(family(call), Part.OTHER_KERNELS)


class Cost(NamedTuple):
    """Of one op of a condensed pass."""

    action: Action
    host_us: float
    parts_us: Floats
    """Its time on the device."""
    energy_uj: float
    """Above idle."""


class Pace(NamedTuple):
    """A clock, and the passes' kernels at that against the probe's."""

    clock_mhz: float
    time: float
    energy: float


@dataclass(frozen=True, eq=False)
class Probe:
    simulation: Simulation
    costs: list[Cost]
    passes: dict[tuple[Piece, Way], range]
    """Among `costs`."""

    @classmethod
    def of(cls, pieces: Pieces, machine: Machine, world_size: int) -> "Probe":
        counts, layers = Counter(pieces.at[1:-1]), len(pieces.at) - 2
        middle = [
            piece
            for piece, count in counts.items()
            for _ in range(max(count * min(_LAYERS_PROBED, layers) // layers, 1))
        ]
        row, library = list(enumerate([pieces.at[0], *middle, pieces.at[-1]])), Library()
        blocks = {(piece, way): library.block("", piece.lines[way]) for piece in pieces.kinds for way in Way}
        keys = [((piece, way), depth) for way in Way for depth, piece in row[:: -1 if way else 1]]
        program = library.program(join([(blocks[key], depth, 0) for key, depth in keys]))
        groups = tuple(
            Group(tuple(each), str(at)) for at, each in enumerate(groups_of(pieces.layout, 0)[: On.SHARDS])
        )
        simulation = Job(Twin((Rank(0, (Step(program),), groups),), "fake", world_size), machine).simulate()

        lengths = [len(blocks[key].table) for key, _ in keys]
        in_forward = np.repeat([key[1] is Way.FORWARD for key, _ in keys], lengths)
        parts_us, rank = _parts_us(simulation, in_forward), simulation.ranks[0]
        energy_uj, costs, passes = rank.point.costs.dynamic_uj[rank.priced.item], list[Cost](), {}
        spans = dict(zip((key for key, _ in keys), pairwise(np.cumsum([0, *lengths]).tolist()), strict=True))
        for key, (start, stop) in spans.items():
            own = slice(start, stop)
            condensed = _condensed(
                rank.schedule.action[own], rank.schedule.host_us[own], parts_us[own], energy_uj[own]
            )
            passes[key] = range(len(costs), len(costs) + len(condensed))
            costs += condensed
        return cls(simulation, costs, passes)

    def pace(self, other_us: float, other_uj: float) -> Pace:
        """Copies between the passes draw less power, which lets the clock rise. They are given for each microsecond of
        the passes' kernels."""
        clocks, kernels_us, energies_uj, spare_w = self._by_clock
        step_us = self.simulation.step_us + kernels_us - kernels_us[0]
        over_uj = energies_uj - spare_w * step_us
        over_uj = over_uj - over_uj[0] + (other_uj - spare_w * other_us) * kernels_us[0]
        figures = clocks, kernels_us / kernels_us[0], energies_uj / energies_uj[0]
        return Pace(*(float(np.interp(0, over_uj, each)) for each in figures))

    @cached_property
    def _by_clock(self) -> Floats:
        rank, machine = self.simulation.ranks[0], self.simulation.job.machine
        priced, allowed_w = rank.priced, allowed_power_w(machine.gpu, machine.settings.power_limit_w)
        rows = []
        for clock in np.unique(np.linspace(rank.point.clock_mhz, machine.gpu.spec.clock_mhz, 4)).tolist():
            costs, idle_w = priced.prices.at(clock), float(machine.gpu.curve.idle_at(clock))
            energy_uj = costs.dynamic_uj @ priced.weights
            rows.append((clock, priced.device_us(costs).sum(), energy_uj, allowed_w - idle_w))
        return np.array(rows).T

    def lines(self, piece: Piece, way: Way) -> list[Line]:
        return [Line(Call(PASS, None, (number,))) for number in self.passes[piece, way]]

    def totals(self, piece: Piece, way: Way) -> tuple[float, float, float]:
        """The device's time, the host's, and the energy."""
        own = [self.costs[number] for number in self.passes[piece, way]]
        return (
            float(sum(each.parts_us.sum() for each in own)),
            sum(each.host_us for each in own),
            sum(each.energy_uj for each in own),
        )


def stalls_us(timeline: Timeline) -> tuple[Ints, Floats, Floats]:
    """The ops of the main stream, how long it stands still after each, and the host's part in that."""
    schedule = timeline.schedule
    ops, (issued, ends) = schedule.active[schedule.stream[schedule.active] == 0], timeline.op_times()
    starts = np.append((ends - schedule.device_us)[ops[1:]], timeline.ended_us)
    gaps = np.maximum(starts - ends[ops], 0)
    # A host that waits for the device is late only by what it does after that.
    own_us = np.diff(np.cumsum(schedule.host_us)[ops], append=schedule.host_us.sum())
    was_late = np.append(issued[ops[1:]], -np.inf) >= starts - 1e-3
    return ops, gaps, np.minimum(gaps, own_us) * was_late


def _parts_us(simulation: Simulation, in_forward: np.ndarray) -> Floats:
    """For each op, what it adds to the device's time if the host is never behind."""
    rank, job = simulation.ranks[0], simulation.job
    priced, schedule, table = rank.priced, rank.schedule, rank.priced.step.program.table
    instant = replace(schedule, host_us=np.zeros(len(table)), drains=True)
    fabric = Fabric(simulation.traffic, [job.topology.cohorts[0][0].ports], job.machine.cluster)
    ops, gaps, _ = stalls_us(simulate({0: instant}, fabric)[0])

    part = priced.step.program.of_each_op(part_of).astype(np.int64)
    waits = rank.transfers.closed_by < len(part)
    part[rank.transfers.closed_by[waits]] = part[priced.transfers[waits]]
    part[(part <= Part.OTHER_KERNELS) & ~in_forward & (table.column("phase") == Phase.FORWARD)] = (
        Part.RECOMPUTATION
    )
    part[schedule.action == Action.HOST_WAITS_FOR_STREAM] = Part.HOST
    alone_us, found = priced.device_us(rank.point.costs) * rank.point.idling, np.zeros((len(part), len(Part)))
    found[:, Part.CONTENTION], found[:, Part.STRAGGLERS] = (
        rank.kernel_us - alone_us,
        rank.kernel_us * rank.lag,
    )
    own_us = schedule.device_us - found.sum(axis=1)
    own_us[ops] += gaps
    found[np.arange(len(part)), part] += own_us
    return np.asarray(found * (schedule.stream == 0)[:, None])


def _condensed(actions: Ints, host_us: Floats, parts_us: Floats, energy_uj: Floats) -> list[Cost]:
    costs, nothing = [], np.zeros(len(Part))
    cuts: Sequence[int] = (np.flatnonzero(actions == Action.HOST_WAITS_FOR_STREAM) + 1).tolist()
    for start, stop in pairwise([0, *cuts, len(actions)]):
        if start == stop:
            continue
        device, issued = parts_us[start:stop].sum(axis=1), np.cumsum(host_us[start:stop])
        # An idle device could begin this late, and still end no later.
        lead = float(np.max(issued - np.cumsum(device) + device, where=device > 0, initial=0))
        last = Action.HOST_WAITS_FOR_STREAM if stop in cuts else Action.NONE
        costs.append(
            Cost(Action.LAUNCH, lead, parts_us[start:stop].sum(axis=0), float(energy_uj[start:stop].sum()))
        )
        costs.append(Cost(last, float(issued[-1]) - lead, nothing, 0.0))
    return costs
