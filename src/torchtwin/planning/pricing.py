"""A model on a cluster: each layout's twin, time and memory."""

from dataclasses import replace
from functools import cache

from msgspec import structs

from torchtwin.estimator import Job, Machine, Simulation
from torchtwin.hardware.network import Network
from torchtwin.models import Model
from torchtwin.planning.layout import Layout
from torchtwin.planning.memory import Needs, needs_of
from torchtwin.planning.passes.pieces import Pieces
from torchtwin.planning.passes.writer import Site
from torchtwin.planning.probe import Probe
from torchtwin.planning.stages import Stages
from torchtwin.planning.timing import Timing, time_step
from torchtwin.twin import Twin


def ranks_per_node(gpus: int, gpus_per_node: int) -> int:
    """torchrun starts as many on every node, so 256 ranks take 64 of each rack's 72 GPUs."""
    return next(count for count in range(min(gpus, gpus_per_node), 0, -1) if gpus % count == 0)


class Pricer:
    """Layouts that differ only in their pipeline and their replicas share their pieces and their probe."""

    def __init__(self, model: Model, machine: Machine, gpus: int) -> None:
        cluster = machine.cluster
        if gpus > cluster.gpus_per_node:
            cluster = structs.replace(cluster, gpus_per_node=ranks_per_node(gpus, cluster.gpus_per_node))
        self.model, self.machine, self.gpus = model, replace(machine, cluster=cluster), gpus
        self.network = Network(cluster)
        site = Site(cluster.gpus_per_node, transposes_fp8="fp4" not in machine.gpu.spec.flops_per_cycle)
        self._pieces = cache(lambda layout: Pieces(model, layout, site))
        self._probe = cache(lambda layout: Probe.of(self._pieces(layout), self._machine_for(layout), gpus))

    def pieces(self, layout: Layout) -> Pieces:
        return self._pieces(layout.of_one_pass())

    def probe(self, layout: Layout) -> Probe:
        return self._probe(layout.of_one_pass())

    def timing(self, layout: Layout) -> Timing:
        probe = self.probe(layout)
        stages = Stages(self.pieces(layout), layout, self.model.hidden, probe.lines)
        return time_step(stages, layout, probe, self._machine_for(layout), self.network)

    def needs(self, layout: Layout) -> Needs:
        return needs_of(self.pieces(layout), layout, self.model.hidden, self.machine.gpu)

    def twin(self, layout: Layout, micro_batches: int = 0) -> Twin:
        """With every op."""
        return Stages(self.pieces(layout), layout, self.model.hidden).twin(
            micro_batches or layout.micro_batches
        )

    def simulate(self, layout: Layout, micro_batches: int = 0) -> Simulation:
        return Job(self.twin(layout, micro_batches), self._machine_for(layout)).simulate()

    def _machine_for(self, layout: Layout) -> Machine:
        settings = self.machine.settings
        if settings.host_us is not None:
            return self.machine
        trainer = layout.trainer
        host_us = (layout.attention == "eager" and trainer.plain_host_us) or trainer.host_us
        host_us = 0.0 if layout.cuda_graphs else host_us or self.machine.gpu.tuning.host_us
        return replace(self.machine, settings=replace(settings, host_us=host_us))
