"""Simulating a twin's ranks together on a cluster.

- A host launches up to about 1,024 kernels ahead of its streams. Events, waits and synchronisation hold as
  recorded.
- A transfer starts when its last member reaches it and the one before it in its group has ended. A send needs its
  receive.
- Transfers that need the same link of a GPU share it. Switches are taken never to be the bottleneck.
- A collective that overlaps kernels, or has a stream of its own, slows them, and the slowest of the job's GPUs sets
  the pace. Neither is added to recorded kernel times.
- Each GPU settles at the clock that its power limit allows outside pipeline bubbles. Communication draws no power.
- Ranks that do the same at every moment are simulated once, so the cost grows with the stages and not with the
  GPUs.
"""

import copy
import hashlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from torchtwin import progress
from torchtwin.errors import Notice, TorchtwinError
from torchtwin.estimator import recorded
from torchtwin.estimator.activity import Activity
from torchtwin.estimator.channels import Member, Topology, topology
from torchtwin.estimator.fabric import Fabric, Traffic
from torchtwin.estimator.priced_step import PricedStep
from torchtwin.estimator.pricing import for_cuda, price, self_check
from torchtwin.estimator.ranks import ScheduledRank, schedule_rank, uses_of
from torchtwin.estimator.recreation import SelfCheck
from torchtwin.estimator.requests import StepRequests
from torchtwin.estimator.settings import Settings, check_settings
from torchtwin.estimator.simulator import DeadlockError, Timeline, simulate
from torchtwin.estimator.traffic import Messages, ports_of, traffic_on
from torchtwin.hardware.clusters import Cluster
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.files import load_target
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.hardware.network import Network
from torchtwin.results.step_view import MOST_OPS_DRAWN, MOST_RANKS_DRAWN, StepView, spread
from torchtwin.twin import Rank, Step, Twin

_LONG_PROGRAM = 50_000


@dataclass(frozen=True, eq=False)
class Machine:
    cluster: Cluster
    gpu: Gpu
    settings: Settings = field(default_factory=Settings)
    stragglers: Mapping[int, float] = field(default_factory=dict)
    """For some ranks, how many times as long their work takes."""


@dataclass(frozen=True, eq=False)
class Simulation:
    """Lists have an entry for each cohort."""

    job: "Job"
    traffic: list[Traffic]
    ranks: list[ScheduledRank]
    timelines: list[Timeline]

    @property
    def step_us(self) -> float:
        ran_us = max(each.ended_us for each in self.timelines) - max(each.began_us for each in self.timelines)
        return max(ran_us, *(rank.least_us for rank in self.ranks))

    def activity(self, cohort: int) -> Activity:
        return Activity(self.ranks[cohort], self.timelines[cohort], self.step_us)

    def power_w(self, cohort: int) -> float:
        """The mean over the step, of one of its devices."""
        rank = self.ranks[cohort]
        dynamic_uj = float(rank.point.costs.dynamic_uj @ rank.priced.weights)
        idle_w = float(self.job.machine.gpu.curve.idle_at(rank.point.clock_mhz))
        return idle_w + (dynamic_uj / self.step_us if self.step_us else 0.0)

    @property
    def mean_power_w(self) -> float:
        return float(np.average(list(map(self.power_w, range(len(self.ranks)))), weights=self.job.sizes))

    @property
    def energy_j(self) -> float:
        return self.mean_power_w * self.job.twin.world_size * self.step_us * 1e-6

    def as_twin(self, most_ops: int, most_ranks: int = 1 << 30) -> Twin:
        """With timings. It holds the first rank of as many cohorts as there is room for."""
        ops = max(len(rank.kernel_us) for rank in self.ranks)
        firsts = {
            cohort: self.job.topology.cohorts[cohort][0]
            for cohort in spread(len(self.ranks), min(most_ops // max(ops, 1), most_ranks))
        }
        ranks = (
            Rank(first.rank, (self.activity(cohort).as_step(),), first.groups)
            for cohort, first in firsts.items()
        )
        return replace(self.job.twin, ranks=tuple(ranks))

    def view(self) -> StepView:
        twin, priced = self.as_twin(MOST_OPS_DRAWN, MOST_RANKS_DRAWN), self.ranks[0].priced
        alike = {cohort[0].rank: [member.rank for member in cohort] for cohort in self.job.topology.cohorts}
        return StepView(
            twin,
            provenance="estimated",
            step_ms=self.step_us / 1000,
            gpu=priced.gpu,
            live_bytes=StepRequests(priced).live_bytes,
            alike=alike,
        )


class Job:
    """A twin on a machine. Only one rank is simulated of those that do the same at every moment."""

    def __init__(self, twin: Twin, machine: Machine) -> None:
        check_settings(machine.gpu, machine.settings)
        self.twin, self.machine = twin, machine
        steps, ports, identity = _steps(twin), cache(ports_of), cache(_identity)
        members = [
            Member(
                rank.rank,
                (identity(steps[rank.rank]), machine.stragglers.get(rank.rank, 1.0)),
                ports(steps[rank.rank].program),
                recorded.known_groups(rank, steps[rank.rank]),
            )
            for rank in twin.ranks
        ]
        self.topology: Topology = topology(members, machine.cluster, twin.world_size)
        self.ranks = [cohort[0].rank for cohort in self.topology.cohorts]
        self.sizes = [len(cohort) for cohort in self.topology.cohorts]
        priced: dict[Hashable, PricedStep] = {}
        ported = cache(lambda step: for_cuda(twin, step))
        for done, step in enumerate(steps[rank] for rank in self.ranks):
            if step.devices > 1:
                raise TorchtwinError(
                    f"one process of this job used {step.devices} GPUs, and a cluster has one for each rank. "
                    "Estimate it with --target alone."
                )
            if len(step.program) > _LONG_PROGRAM:
                progress.report("pricing the ranks that differ", done, len(self.ranks))
            if identity(step) not in priced:
                priced[identity(step)] = price(
                    ported(step), machine.gpu, machine.settings.host_us, networked=True
                )
        self.steps = [priced[identity(steps[rank])] for rank in self.ranks]
        self._ported = [ported(steps[rank]) for rank in self.ranks if len(steps[rank].kernels)]
        self._ports = [cohort[0].ports for cohort in self.topology.cohorts]
        self._messages = list(map(cache(Messages), self.steps, self._ports))

    def simulate(self) -> Simulation:
        return self._simulate(Network(self.machine.cluster), None)

    def with_batches_ready(self) -> "Job":
        job = copy.copy(self)
        job.steps = [priced.with_batches_ready() for priced in self.steps]
        return job

    def self_checks(self) -> list[SelfCheck]:
        """For each cohort. Traced ranks that communicate are simulated together, and others each alone."""
        if len(self._ported) < len(self.ranks):
            return [SelfCheck()] * len(self.ranks)
        if len(self.twin.ranks) == 1 or (together := self.recreate()) is None:
            return list(map(self_check, self._ported))
        cohorts = zip(together.job.topology.cohorts, together.timelines, strict=True)
        runs, checks = {member.rank: run for cohort, run in cohorts for member in cohort}, []
        for rank, step in zip(self.ranks, (priced.step for priced in self.steps), strict=True):
            # The run includes the time that the device needed for the step before, and the step's time does not.
            earlier_ms = recorded.span_us(step) / 1000 - (step_ms := step.step_ms or 0)
            checks.append(
                SelfCheck.of(step_ms, (runs[rank].ended_us - runs[rank].began_us) / 1000 - earlier_ms)
            )
        return checks

    def recreate(self) -> Simulation | None:
        """A traced step as it ran, on its own GPUs: each rank starts when it did, and each collective takes the
        least that any of its ranks recorded. None unless the trace has communication kernels."""
        steps, machine = [each.step for each in self.steps], self.machine
        source = catalog.board_called(self.twin.environment.device_name)
        if not source or self.twin.origin == "capture":
            return None
        if not all(step.step_ms and len(step.kernels) and recorded.transfer_us(step).any() for step in steps):
            return None
        gpu = catalog.gpu(source)
        if machine.gpu != gpu or machine.settings != Settings() or machine.stragglers:
            return Job(self.twin, Machine(machine.cluster, gpu)).recreate()
        clocks = [step.start_us or 0.0 for step in steps]
        offsets = [clock - min(clocks) for clock in clocks]
        # Hosts whose clocks disagree by more than a step say nothing of who began first.
        if max(offsets) > max(map(recorded.span_us, steps)):
            offsets = [0.0] * len(steps)
        firsts = map(recorded.first_free_us, steps)
        return self._simulate(None, [(at, at + first) for at, first in zip(offsets, firsts, strict=True)])

    def _simulate(self, network: Network | None, starts: list[tuple[float, float]] | None) -> Simulation:
        machine = self.machine
        traffic = [
            traffic_on(channel, self._messages, self.ranks, network) for channel in self.topology.channels
        ]
        uses = uses_of(traffic, len(self.steps))
        scheduled = [
            schedule_rank(
                step, own, machine.settings, machine.stragglers.get(rank, 1.0), self.twin.world_size
            )
            for step, own, rank in zip(self.steps, uses, self.ranks, strict=True)
        ]

        def run(ranks: list[ScheduledRank]) -> Simulation:
            schedules = {number: rank.schedule for number, rank in zip(self.ranks, ranks, strict=True)}
            return Simulation(
                self,
                traffic,
                ranks,
                simulate(schedules, Fabric(traffic, self._ports, machine.cluster), starts),
            )

        try:
            return run(scheduled)
        except DeadlockError:
            if self.twin.origin == "fake":
                raise
            # The job did run, so its library may have buffered the sends.
            simulated = run([rank.with_buffered_sends() for rank in scheduled])
            self.topology.notes.append(
                Notice(
                    "buffered-sends",
                    "Ranks would wait for each other's sends, so sends are taken to be buffered.",
                )
            )
            return simulated


def gpu_of(cluster: Cluster, target: str | None) -> Gpu:
    """The target that is named, or else the cluster's."""
    if not (name := target or cluster.target):
        raise TorchtwinError(
            f'{cluster.source} does not name its GPU. Add a line such as target = "h100-sxm" at its top, or '
            "give --target. `torchtwin targets` lists the names."
        )
    if not isinstance(device := load_target(name), Gpu):
        raise TorchtwinError(
            f"{device.name} is a CPU, and only clusters of GPUs are estimated. Name a GPU, or time the job "
            "on this machine's CPU with `torchtwin emulate`."
        )
    return device


def _steps(twin: Twin) -> dict[int, Step]:
    """The same step of every rank, or their collectives might not match."""
    index = twin.ranks[0].typical_index
    aligned = len({len(rank.steps) for rank in twin.ranks}) == 1
    return {rank.rank: rank.steps[index] if aligned else rank.typical_step for rank in twin.ranks}


def _identity(step: Step) -> bytes:
    digest = hashlib.sha256(
        step.program.fingerprint
        + repr((step.peak_memory_bytes, step.start_us, step.loading, step.job_memory)).encode()
    )
    host = () if step.host is None else (step.host.gap_us, step.host.duration_us)
    for column in (*host, step.kernels.duration_us, step.kernels.op):
        digest.update(column.tobytes())
    return digest.digest()
