"""Which held-out cases a job is like."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from torchtwin.estimator.bands import OWN_GPU, Factors, Likeness
from torchtwin.estimator.fabric import KINDS, Traffic
from torchtwin.estimator.job import Simulation
from torchtwin.estimator.power import OperatingPoint
from torchtwin.estimator.priced_step import PricedStep
from torchtwin.estimator.settings import Settings
from torchtwin.estimator.unmodelled import Bounded
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.hardware.network import Network
from torchtwin.hardware.network_bands import time_band
from torchtwin.ops import Family

_CONVOLUTIONAL = 0.15
"""Of the kernel time."""
_HOST_BOUND = 0.9
"""Of the step."""
_AT_THE_LIMIT = 0.95


def likeness_alone(priced: PricedStep, point: OperatingPoint, settings: Settings) -> Likeness:
    gpu, times_us = priced.gpu, point.costs.time_us * priced.weights
    host_share = max(float(priced.schedule.host_us.sum()), priced.workers_us) / (point.step_us or 1)
    kernel_share = min(float(times_us.sum()) / (point.step_us or 1), host_share)
    convolving = times_us[:-1] @ np.array(
        [label.family is Family.CONVOLUTION for label in priced.labels], float
    )
    work = "convolutional" if convolving > _CONVOLUTIONAL * times_us.sum() else "dense"
    is_own = priced.scaled_from == gpu.name
    if priced.scaled_from:
        kinds = [
            OWN_GPU if is_own and not (settings.clock_mhz or settings.power_limit_w) else "scaled from a GPU"
        ]
    elif any(scope.kind == "compiled" for scope in priced.step.program.scopes):
        kinds = [f"{work}, compiled"]
    else:
        kinds = [f"dense, {_generation(gpu)}" if work == "dense" else work]
    if work == "convolutional" and not priced.scaled_from and not _ran_convolutions(gpu):
        kinds.insert(0, f"dense, {_generation(gpu)}")
    kinds += ["a spec sheet"] * (gpu.time.basis == "spec sheet" and not is_own)
    is_known_host = _host_was_timed(priced) or settings.host_us is not None or gpu.time.basis == "calibrated"
    limit_w, power_w = settings.power_limit_w or gpu.spec.power_limit_w, point.power_w or 1
    if power_w > _AT_THE_LIMIT * limit_w * gpu.tuning.sustained_share:
        power_kind = "power, at the limit"
    else:
        power_kind = f"power, {'a spec sheet' if gpu.power.basis == 'spec sheet' else _generation(gpu)}"
    return Likeness(
        tuple(kinds),
        f"bound by {'a known' if is_known_host else 'an unknown'} host",
        power_kind,
        device_share=kernel_share * 0.999 if host_share >= _HOST_BOUND else 1.0,
        host_share=host_share,
        idle_share=min(float(gpu.curve.idle_at(point.clock_mhz)) / power_w, 1),
        limit_share=limit_w / power_w,
        unprofiled_share=priced.unprofiled_share,
    )


def likeness_together(simulation: Simulation) -> Likeness:
    """That of its busiest rank, with what the network adds."""
    machine, step_us = simulation.job.machine, simulation.step_us
    busiest = max(simulation.ranks, key=lambda rank: max(rank.kernel_us.sum(), rank.schedule.host_us.sum()))
    point = busiest.point._replace(step_us=step_us, power_w=simulation.mean_power_w)
    alone = likeness_alone(busiest.priced, point, machine.settings)
    if not len(busiest.priced.transfers) or simulation.job.twin.world_size == 1:
        return alone
    if not busiest.priced.scaled_from:
        alone = as_in_a_cluster(alone, machine.gpu, _host_was_timed(busiest.priced))
    own = [simulation.traffic[number] for number in np.unique(busiest.transfers.channel).tolist()]
    exposed_us = max(step_us - float(busiest.kernel_us.sum()), 0)
    return replace(alone, network=network_factors(Network(machine.cluster), own, exposed_us, step_us))


def as_in_a_cluster(alone: Likeness, gpu: Gpu, host_was_timed: bool) -> Likeness:
    own = f"a cluster, {_generation(gpu)}"
    others = (kind for kind in alone.device_kinds if kind not in (own, f"dense, {_generation(gpu)}"))
    # Frameworks for clusters differ so much in their Python that one figure for an operator says little.
    host_kind = alone.host_kind if host_was_timed else "bound by an unknown host"
    return replace(alone, device_kinds=(*others, own), host_kind=host_kind)


def network_factors(
    network: Network, traffic: Iterable[Traffic], exposed_us: float, step_us: float
) -> Factors:
    """What the error of one rank's collectives would do to its step."""
    totals_us = np.zeros(3)
    for each in traffic:
        times_us = each.times_us()
        costliest = int(np.bincount(each.cost, times_us)[each.cost].argmax())
        message = KINDS[each.kind[costliest]], int(each.nbytes[costliest]), each.channel.layout
        totals_us += times_us.sum() * np.array([1, *time_band(network, *message)])
    if not totals_us[0]:
        return Factors()
    low, high = (1 + min(exposed_us, totals_us[0]) / step_us * (totals_us[1:] / totals_us[0] - 1)).tolist()
    # Transfers that compute hides come into view once they outlast the step.
    return Factors(low, max(high, float(totals_us[2] / max(totals_us[0], step_us))))


def with_doubt(likeness: Likeness, step_ms: Bounded, self_check_percent: float | None) -> Likeness:
    least, _, most, _ = step_ms.applied_to(1) if step_ms.figure else (1.0, 1.0, 1.0, 1.0)
    truth = 1 / max(1 + (self_check_percent or 0) / 100, 1e-3)
    return replace(likeness, doubt=Factors(least, most).times(Factors() | Factors(truth, truth)))


def _ran_convolutions(gpu: Gpu) -> bool:
    """On other GPUs, their narrow band says nothing of how far whole steps of that generation are off."""
    return any(source.startswith(("timm", "EnergAIzer")) for source in gpu.time.sources)


def _host_was_timed(priced: PricedStep) -> bool:
    loading_us = max(float(priced.loading_us.sum()), priced.workers_us)
    return priced.step.host is not None or 2 * loading_us > float(priced.schedule.host_us.sum())


def _generation(gpu: Gpu) -> str:
    """Newer GPUs run closer to their power limits, and their constants come from single kernels alone."""
    architecture = catalog.chips()[gpu.spec.chip].architectures[0]
    is_new = architecture >= "gfx940" if architecture.startswith("gfx") else float(architecture) >= 9
    return "Hopper or later" if is_new else "before Hopper"
