"""A layout's step, simulated over all its stages with each pass condensed."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from torchtwin.estimator import Machine, friction, price
from torchtwin.estimator.bands import Likeness
from torchtwin.estimator.channels import Member, topology
from torchtwin.estimator.fabric import Fabric, Traffic
from torchtwin.estimator.likeness import as_in_a_cluster, likeness_together, network_factors
from torchtwin.estimator.priced_step import PricedStep
from torchtwin.estimator.ranks import Transfers, transfers_of, uses_of, with_contention
from torchtwin.estimator.simulator import Action, Schedule, Timeline, simulate
from torchtwin.estimator.traffic import Messages, ports_of, traffic_on
from torchtwin.hardware.network import Network
from torchtwin.planning.blocks import Library, join
from torchtwin.planning.layout import Layout
from torchtwin.planning.probe import OF_KERNELS, PASS, Cost, Part, Probe, part_of, stalls_us
from torchtwin.planning.stages import Stages
from torchtwin.twin import NONE, Floats, Ints, Phase, Program, Rank, Step, Twin

_FEWEST_MICRO_BATCHES = 2


class Timing(NamedTuple):
    step_us: float
    energy_j: float
    """Of one device."""
    parts_us: Floats
    """Means over the stages, which add up to the step."""
    likeness: Likeness


def simulated_counts(layout: Layout) -> list[int]:
    """Of micro-batches: its own, or two smaller ones. Once a pipeline is full, each further round adds the same."""
    steady = max(layout.pp, _FEWEST_MICRO_BATCHES)
    return [layout.micro_batches] if layout.micro_batches <= 3 * steady else [steady, 2 * steady]


def time_step(stages: Stages, layout: Layout, probe: Probe, machine: Machine, network: Network) -> Timing:
    """`stages` run the probe's passes."""
    counts = simulated_counts(layout)
    twins = [stages.twin(count) for count in counts]
    costs = _CallCosts(stages.library, probe, machine, twins[-1])
    runs = [_Run(twin, costs, machine, network) for twin in twins]
    figures, last = runs[-1].figures(), runs[-1]
    if runs[1:]:
        figures = figures + (figures - runs[0].figures()) * (layout.micro_batches - counts[1]) / (
            counts[1] - counts[0]
        )
    step_us, dynamic_uj, parts_us = float(figures[0]), float(figures[1]), np.maximum(figures[2:], 0)
    parts_us *= step_us / parts_us.sum()
    idle_w = float(machine.gpu.curve.idle_at(costs.pace.clock_mhz))

    likeness = likeness_together(probe.simulation)
    if layout.world_size > 1:
        exposed = float(parts_us[Part.DATA_PARALLEL] / step_us)
        own = [each for each in last.traffic if any(end.cohort == 0 for end in each.channel.ends)]
        outer = network_factors(network, own, exposed * last.step_us, last.step_us)
        likeness = replace(
            as_in_a_cluster(likeness, machine.gpu, False), network=likeness.network.times(outer)
        )
    return Timing(step_us, (dynamic_uj + idle_w * step_us) * 1e-6, parts_us, likeness)


class _CallCosts:
    """For each call of a library: a condensed pass has the probe's cost, and any other is priced at the same clock."""

    def __init__(self, library: Library, probe: Probe, machine: Machine, twin: Twin) -> None:
        plain, self._own = Library(), [line for line in library.lines if line.call.name != PASS]
        program = plain.program(join([(plain.block("", self._own), 0, 0)]))
        alone = Twin((Rank(0, (Step(program),)),), "fake")
        self.priced = price(alone, machine.gpu, machine.settings.host_us, networked=True)
        rank = probe.simulation.ranks[0]
        self.lag = 0.0 if rank.lag else friction.lag_of_slowest(twin.world_size)

        counts = Counter[int]()
        for each in twin.ranks:
            counts.update({id(call): count for call, count in each.steps[0].program.counted_calls()})
        passes = {
            id(line.call): probe.costs[cast(int, line.call.args[0])]
            for line in library.lines
            if line.call.name == PASS
        }
        passes_us = sum(counts[key] * cost.parts_us @ OF_KERNELS for key, cost in passes.items())
        # The optimizer runs for too long in one stretch for the passes to gain by it.
        between = [counts[id(line.call)] * (line.phase != Phase.OPTIMIZER) for line in self._own]
        others = [(each.parts_us @ OF_KERNELS, each.energy_uj) for each in self._plain(rank.point.clock_mhz)]
        self.pace = pace = probe.pace(*np.array(between) @ np.array(others) / passes_us)

        self._costs = dict(
            zip((id(line.call) for line in self._own), self._plain(pace.clock_mhz), strict=True)
        )
        for key, cost in passes.items():
            parts_us = cost.parts_us * np.where(OF_KERNELS, pace.time, 1)
            self._costs[key] = cost._replace(parts_us=parts_us, energy_uj=cost.energy_uj * pace.energy)

    def _plain(self, clock_mhz: float) -> list[Cost]:
        priced, parts = self.priced, np.zeros((len(self._own), len(Part)))
        kernels = priced.prices.at(clock_mhz)
        kinds = [
            Part.OPTIMIZER if line.phase == Phase.OPTIMIZER else part_of(line.call) for line in self._own
        ]
        parts[np.arange(len(kinds)), kinds] = priced.device_us(kernels)
        schedule = priced.schedule
        return list(map(Cost, schedule.action, schedule.host_us, parts, kernels.dynamic_uj[priced.item]))

    def of(self, program: Program) -> list[np.ndarray]:
        """A column for each field of `Cost`, with an entry for each of the program's calls."""
        return list(map(np.array, zip(*(self._costs[id(call)] for call in program.calls), strict=True)))


class _Stage(NamedTuple):
    priced: PricedStep
    parts_us: Floats
    energy_uj: float


class _Run:
    def __init__(self, twin: Twin, costs: _CallCosts, machine: Machine, network: Network) -> None:
        self._stages = [self._stage(rank.steps[0], costs) for rank in twin.ranks]
        ports = [ports_of(rank.steps[0].program) for rank in twin.ranks]
        members = [
            Member(rank.rank, rank.rank, own, rank.groups)
            for rank, own in zip(twin.ranks, ports, strict=True)
        ]
        messages = [Messages(stage.priced, own) for stage, own in zip(self._stages, ports, strict=True)]
        numbers = [rank.rank for rank in twin.ranks]
        channels = topology(members, machine.cluster, twin.world_size).channels
        self.traffic: list[Traffic] = [
            traffic_on(channel, messages, numbers, network) for channel in channels
        ]
        uses = uses_of(self.traffic, len(numbers))
        self._transfers = [
            transfers_of(stage.priced, own) for stage, own in zip(self._stages, uses, strict=True)
        ]
        schedules = map(self._schedule, self._stages, self._transfers)
        self._timelines = simulate(
            dict(zip(numbers, schedules, strict=True)), Fabric(self.traffic, ports, machine.cluster)
        )
        self.step_us = max(each.ended_us for each in self._timelines)

    def figures(self) -> Floats:
        """The step, and then the mean stage's energy and parts."""
        parts = np.mean(list(map(self._parts_us, self._stages, self._transfers, self._timelines)), axis=0)
        return np.array([self.step_us, np.mean([stage.energy_uj for stage in self._stages]), *parts])

    @staticmethod
    def _stage(step: Step, costs: _CallCosts) -> _Stage:
        table, (actions, host_us, parts_us, energy_uj) = step.program.table, costs.of(step.program)
        calls = table.column("call")
        parts_us[:, Part.STRAGGLERS] += parts_us.sum(axis=1) * costs.lag
        handles, action = np.append(table.column("tensor"), NONE), actions[calls]
        event = handles[np.where(action >= Action.TRANSFER, table.bounds[1:] - 1, table.bounds[:-1])]
        schedule = Schedule(
            action, table.column("stream"), event, host_us[calls], parts_us.sum(axis=1)[calls], True
        )
        priced = replace(costs.priced, step=step, op=np.arange(len(calls)), schedule=schedule)
        on_main = np.bincount(calls, schedule.stream == 0, len(actions))
        return _Stage(priced, on_main @ parts_us, float(energy_uj[calls].sum()))

    @staticmethod
    def _schedule(stage: _Stage, transfers: Transfers) -> Schedule:
        old, ops = stage.priced.schedule, stage.priced.transfers
        device_us = with_contention(old.device_us, stage.priced, transfers, transfers.closed_by > ops)
        places: Ints = np.zeros((2, len(old.action)), np.int64)
        places[:, ops] = transfers.channel, transfers.turn
        return replace(old, host_us=transfers.added_to_host(stage.priced), device_us=device_us, places=places)

    def _parts_us(self, stage: _Stage, transfers: Transfers, timeline: Timeline) -> Floats:
        priced, found = stage.priced, stage.parts_us.copy()
        found[Part.CONTENTION] += float((timeline.schedule.device_us - priced.schedule.device_us).sum())
        blamed = np.full(len(priced.op) + 1, Part.HOST)
        blamed[transfers.closed_by] = priced.step.program.of_each_op(
            lambda call: (call.collective and part_of(call)) or 0
        )[priced.transfers]
        ops, gaps, late = stalls_us(timeline)
        found += np.bincount(blamed[ops], gaps - late, len(Part))
        found[Part.HOST] += late.sum()
        found[Part.PIPELINE if self._stages[1:] else Part.HOST] += self.step_us - found.sum()
        return found
