"""The estimate of all the ranks of a job on a cluster."""

from functools import partial

import numpy as np
from msgspec.structs import replace

from torchtwin.errors import Notice
from torchtwin.estimator.bands import bands_of
from torchtwin.estimator.fabric import KINDS
from torchtwin.estimator.job import Simulation
from torchtwin.estimator.likeness import likeness_together, with_doubt
from torchtwin.estimator.loading import loading_cost
from torchtwin.estimator.memory import Footprint, footprint, memory_notices, rival_steps, worst
from torchtwin.estimator.priced_step import PricedStep
from torchtwin.estimator.pricing import for_cuda, price
from torchtwin.estimator.recreation import SelfCheck
from torchtwin.estimator.requests import StepRequests
from torchtwin.estimator.unmodelled import knows_power, names_in, notices, on_ranks, unmodelled_in
from torchtwin.hardware.arithmetic import rated_flops
from torchtwin.hardware.nccl_buffers import buffer_bytes
from torchtwin.results import ClusterEstimateResult
from torchtwin.results.estimate_cluster import CollectiveCost, RankEstimate
from torchtwin.results.uncounted import NEGLIGIBLE, uncounted_in


def summarise(simulation: Simulation, batch: int | None) -> ClusterEstimateResult:
    job, step_s = simulation.job, simulation.step_us * 1e-6
    machine, world_size = job.machine, job.twin.world_size
    gpu, footprints = machine.gpu, _footprints(simulation)
    limit_w, began_us = (
        machine.settings.power_limit_w or gpu.spec.power_limit_w,
        max(r.began_us for r in simulation.timelines),
    )
    rows, watts = [], []
    for cohort, members in enumerate(job.topology.cohorts):
        activity = simulation.activity(cohort)
        compute, exposed, waiting, idle = (part / 1000 for part in activity.split)
        watts.append(activity.power_w(began_us, limit_w))
        rows.append(
            RankEstimate(
                ranks=[member.rank for member in members],
                compute_ms=compute,
                communication_ms=activity.communication_us / 1000,
                exposed_communication_ms=exposed,
                waiting_ms=waiting,
                idle_ms=idle,
                host_ms=float(activity.rank.schedule.host_us.sum()) / 1000,
                clock_mhz=activity.rank.point.clock_mhz,
                power_w=simulation.power_w(cohort),
                **footprints[cohort]._asdict(),
            )
        )
    checks = job.self_checks()
    for row, check in zip(rows, checks, strict=True):
        row.recorded_step_ms, row.recreated_step_ms, _ = check
    # Ranks that the twin lacks are taken to be like those that it has.
    weights = np.array(job.sizes) * world_size / sum(job.sizes)
    work_done = np.array([_arithmetic(priced) for priced in job.steps]).T @ weights
    fullest = Footprint() if any(priced.memory_doubt for priced in job.steps) else worst(footprints)
    drawn = [each or [row.power_w] * max(map(len, watts)) for each, row in zip(watts, rows, strict=True)]

    found = [
        (priced, unmodelled_in(job.twin, priced, point.costs.time_us[priced.item] * priced.scale))
        for priced, point in ((rank.priced, rank.point) for rank in simulation.ranks)
    ]
    kernels = [
        each.kernel_ms.applied_to(float(rank.point.costs.time_us @ rank.priced.weights) / 1000)
        for rank, (_, each) in zip(simulation.ranks, found, strict=True)
    ]
    kernel_ms, step_ms = on_ranks(kernels, step_s * 1000)
    doubtful, unmodelled = max(found, key=lambda pair: (pair[1].kernel_ms.applied_to(1).most, pair[1].share))
    share, is_timed = max(each.share for _, each in found), bool(step_ms.figure)
    uncounted = [uncounted_in(job.twin, priced.step) for priced in job.steps]
    is_counted = np.array([each.total for each in uncounted]) @ weights <= NEGLIGIBLE * work_done[0]
    doubts = notices(share, unmodelled.kernel_ms, step_ms, names_in(doubtful, unmodelled))
    doubts += [] if is_counted else [max(uncounted, key=lambda each: each.total).notice()]

    worst_check = max((check.self_check_error_percent or 0 for check in checks), key=abs)
    likeness = with_doubt(likeness_together(simulation), step_ms, worst_check)
    power_w = simulation.mean_power_w if knows_power(kernel_ms, step_ms) else None
    bands = bands_of(likeness, step_ms.figure, power_w, fullest.memory)

    def mean(field: str) -> float:
        return float(np.average([getattr(row, field) for row in rows], weights=weights))

    return ClusterEstimateResult(
        cluster=machine.cluster.source,
        target=gpu.name,
        devices=world_size,
        nodes=-(-world_size // machine.cluster.gpus_per_node),
        **step_ms.as_fields("step_ms"),
        **kernel_ms.as_fields("kernel_ms"),
        unmodelled_share=share,
        power_w=power_w,
        energy_j=None if power_w is None else simulation.energy_j,
        **fullest._asdict(),
        steps_per_s=1 / step_s if is_timed else None,
        samples_per_s=batch / step_s if batch and is_timed else None,
        flops=round(float(work_done[0])) if is_counted else None,
        min_flops=round(float(work_done[0])),
        flop_utilization=float(work_done[1]) / (world_size * step_s)
        if work_done[0] and is_counted and is_timed
        else None,
        compute_ms=mean("compute_ms"),
        exposed_communication_ms=mean("exposed_communication_ms"),
        waiting_ms=mean("waiting_ms"),
        idle_ms=mean("idle_ms"),
        loading=loading_cost(
            max(job.steps, key=lambda priced: max(priced.loading_us.sum(), priced.workers_us)),
            simulation.step_us,
            lambda: job.with_batches_ready().simulate().step_us if is_timed else None,
        ),
        cluster_power_over_time_w=np.round(weights @ np.array(drawn), 1).tolist() if power_w else [],
        bands=bands,
        basis=gpu.time.basis,
        scaled_from=job.steps[0].scaled_from,
        **checks[0]._asdict(),
        by_rank=rows,
        by_collective=_collectives(simulation),
        warnings=_warnings(simulation, rows, checks) + doubts + memory_notices(fullest),
    )


def _footprints(simulation: Simulation) -> list[Footprint]:
    """For each cohort, of the fullest of its steps. Cohorts that run the same steps share one."""
    job, known, found = simulation.job, dict[object, Footprint](), []
    ranks, settings = {rank.rank: rank for rank in job.twin.ranks}, job.twin.environment.allocator
    for priced, number, timeline in zip(job.steps, job.ranks, simulation.timelines, strict=True):
        rank = ranks[number]
        buffers = buffer_bytes(priced.step.program.calls, rank.groups, priced.gpu.name)
        if (key := (priced, rank.steps, buffers)) not in known:
            usual = rank.typical_step
            others = [usual, *(step for _, step in rival_steps([rank], usual))] if rank.steps[1:] else []
            rivals = (price(for_cuda(job.twin, each), priced.gpu, networked=True) for each in others)
            needs = partial(footprint, settings=settings, rank=number, buffers=buffers, sizes_batch=True)
            known[key] = worst(map(needs, [StepRequests(priced, timeline), *map(StepRequests, rivals)]))
        needed = known[key]
        found.append(needed._replace(peak=needed.peak and replace(needed.peak, rank=number)))
    return found


def _arithmetic(priced: PricedStep) -> tuple[float, float]:
    """Its FLOPs, and the seconds that they would take at the peak rate of each one's precision."""
    done, spec = priced.flops(), priced.gpu.spec
    return float(done.total()), sum(
        each / rated_flops(dtype, spec, tf32) for (dtype, tf32), each in done.items()
    )


def _collectives(simulation: Simulation) -> list[CollectiveCost]:
    """Averaged over the ranks, so that a pipeline's stages count once between them."""
    sizes, totals = simulation.job.sizes, dict[tuple[int, int, int], np.ndarray]()
    for traffic in simulation.traffic:
        channel, times = traffic.channel, traffic.times_us()
        share = sum(sizes[end.cohort] for end in channel.ends) / sum(sizes)
        for kind in np.unique(traffic.kind).tolist() if channel.layout.ranks > 1 else ():
            own, key = traffic.kind == kind, (kind, channel.layout.ranks, channel.layout.nodes)
            totals[key] = totals.get(key, 0) + share * np.array(
                [own.sum(), traffic.nbytes[own].sum(), times[own].sum()]
            )
    rows = [
        CollectiveCost(KINDS[kind], ranks, nodes, float(count), round(nbytes), float(time_us) / 1000)
        for (kind, ranks, nodes), (count, nbytes, time_us) in totals.items()
    ]
    return sorted(rows, key=lambda row: -row.time_ms)


def _warnings(simulation: Simulation, rows: list[RankEstimate], checks: list[SelfCheck]) -> list[Notice]:
    job, twin = simulation.job, simulation.job.twin
    warnings = [*twin.notes, *job.topology.notes, *job.steps[0].notes]
    warnings += {warning.code: warning for priced in job.steps[::-1] for warning in priced.warnings}.values()
    if len(twin.ranks) < twin.world_size:
        warnings.append(
            Notice(
                "missing-ranks",
                f"The input holds {len(twin.ranks):,} of the job's {twin.world_size:,} ranks. The others are taken to "
                "be like them and never to keep them waiting, which hides stragglers and pipeline bubbles.",
            )
        )
    if twin.world_size == 1:
        warnings.append(
            Notice(
                "one-rank",
                "The input is of a job of one rank, so the network plays no part. Record the job at its full size "
                "with `torchtwin capture --fake --world-size N`.",
            )
        )
    unsized = (
        row.peak_memory_bytes is None and not each.memory_doubt
        for row, each in zip(rows, job.steps, strict=True)
    )
    if any(unsized):
        warnings.append(Notice("no-shapes", "The input gives no tensor sizes, so its memory is unknown."))
    elif twin.dataflow_inferred and any(row.peak_memory_bytes for row in rows):
        warnings.append(
            Notice(
                "memory-guessed",
                "The input does not say how long tensors live, so peak memory is a guess from shapes.",
            )
        )
    warnings += max(checks, key=lambda check: abs(check.self_check_error_percent or 0)).warnings()
    return list(dict.fromkeys(warnings))
