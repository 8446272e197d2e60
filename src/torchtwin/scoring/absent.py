"""Runs among ranks that this machine lacks: emulated around one real rank, or estimated from a fake capture."""

from dataclasses import replace

from torchtwin.agent import DEFAULT_SKIP
from torchtwin.agent.script import Script
from torchtwin.emulation import settings
from torchtwin.emulation.session import run_ranks
from torchtwin.errors import Notice, ScriptError, TorchtwinError
from torchtwin.estimator import Job, Machine, gpu_of, summarise
from torchtwin.hardware.arithmetic import rated_flops
from torchtwin.hardware.clusters import Cluster
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.recorder.fake.command import capture_on_fake_device
from torchtwin.recorder.protocol import CaptureSettings
from torchtwin.results import ClusterEstimateResult
from torchtwin.scoring import formulas
from torchtwin.scoring.runs import Outcome, Run
from torchtwin.scoring.suite import Suite
from torchtwin.scoring.work import Work, work_of
from torchtwin.twin import Twin


def estimate_run(script: Script, run: Run, suite: Suite, cluster: Cluster) -> tuple[Outcome, Twin]:
    gpu, twin = gpu_of(cluster, None), _fake_twin(script, run)
    estimate, work = estimate_twin(twin, cluster, gpu), work_of(twin)
    if estimate.step_ms is None:
        raise TorchtwinError(next(each for each in estimate.warnings if each.code == "unmodelled-work"))
    work.peak_memory_bytes = estimate.peak_memory_bytes
    low, high = (estimate.bands.step_low_ms, estimate.bands.step_high_ms) if estimate.bands else (None, None)
    outcome = Outcome(
        step_ms=[estimate.step_ms],
        step_band_ms=(low, high) if low and high else None,
        work=work,
        device=gpu.name,
        peak_flops=dense_peak(twin, work, gpu),
        price_per_hour=gpu.price_per_hour,
        fits=estimate.fits,
        exposed_share=(estimate.exposed_communication_ms + estimate.waiting_ms) / estimate.step_ms,
        load_balance=formulas.load_balance([row.compute_ms for row in estimate.by_rank for _ in row.ranks]),
        energy_j=estimate.energy_j,
        notes=[warning for warning in estimate.warnings if warning.code != "one-rank"],
    )
    return outcome, twin


def estimate_twin(twin: Twin, cluster: Cluster, gpu: Gpu) -> ClusterEstimateResult:
    if not len(twin.rank().typical_step.program):
        raise TorchtwinError("its step holds no operators, so there is nothing to estimate.")
    return summarise(Job(twin, Machine(cluster, gpu)).simulate(), None)


def dense_peak(twin: Twin, work: Work, gpu: Gpu) -> float | None:
    tf32 = twin.tf32(twin.rank().typical_step).gemms
    return rated_flops(work.dtype, gpu.spec, tf32) if work.dtype else None


def emulate_run(script: Script, run: Run, suite: Suite, cluster: Cluster) -> tuple[Outcome, Twin | None]:
    """The times are rank 0's. What all the ranks do comes from a fake capture."""
    outcome, twin = (
        Outcome(
            notes=[
                Notice("power-unmeasured", "energy and load balance are unknown, since only one rank runs.")
            ]
        ),
        None,
    )
    try:
        twin = _fake_twin(script, run)
        outcome.work = work_of(twin)
    except TorchtwinError as error:
        outcome.notes.append(
            Notice(
                "fake-device-failed",
                f"FLOPs, memory and traffic are unknown, since a fake capture failed: {error}",
            )
        )
    if outcome.work and outcome.work.pipeline_bubble_share:
        raise TorchtwinError(
            "a pipeline's step depends on the stages that emulation leaves out. List it under estimated_ranks."
        )
    world = settings.World(cluster=cluster, size=run.ranks)
    (report,) = run_ranks(script, settings.Run([world], suite.steps, suite.timeout_s))
    if not (splits := report.steps):
        raise ScriptError(report.shortage)
    outcome.step_ms = [1000 * split.total for split in splits]
    outcome.exposed_share = sum(split.exposed for split in splits) / sum(split.total for split in splits)
    outcome.notes += report.notes
    return outcome, twin


def _fake_twin(script: Script, run: Run) -> Twin:
    """Of the first steps after the warm-up, which are the ones that a real run times."""
    early = replace(script, skip=DEFAULT_SKIP)
    return capture_on_fake_device(early, CaptureSettings(), run.ranks if run.distributed else None).twin
