"""A job's peak memory, and what else a GPU has to hold."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from torchtwin.errors import Notice
from torchtwin.estimator.largest_batch import find_batch
from torchtwin.estimator.peak_parts import peak_parts
from torchtwin.estimator.priced_step import unfused_attention
from torchtwin.estimator.requests import StepRequests
from torchtwin.estimator.reservation import fits_within, reserve
from torchtwin.estimator.storages import Storages
from torchtwin.estimator.workspaces import context_bytes, replaced_workspaces
from torchtwin.ops.math_attention import math_bytes
from torchtwin.results.estimate import PEAK_CAUSES, Batch, HostMemory, Memory, Peak
from torchtwin.twin import NONE, Ints, JobMemory, Phase, Program, Rank, Step, lifetimes, main_device
from torchtwin.twin.allocator_settings import AllocatorSettings

_NOTABLE_SHARE = 0.01


class Footprint(NamedTuple):
    """What one rank needs of its GPU. The fields go by their names in a result, and are None if sizes are unknown."""

    peak_memory_bytes: int | None = None
    reserved_memory_bytes: int | None = None
    step_peak_memory_bytes: int | None = None
    peak: Peak | None = None
    memory: Memory | None = None
    fits: bool | None = None
    batch: Batch | None = None
    host_memory: HostMemory | None = None


def with_workspaces(program: Program, live: Ints) -> Ints:
    return live + replaced_workspaces(program)


def _scores_at_peak(program: Program, job: JobMemory) -> int:
    """What the math backend would hold at the job's fullest other moment, where the capture saw a fused kernel."""
    saved, largest = 0, 0
    for call, count in program.counted_calls():
        if (shape := unfused_attention(call)) is None or shape.backward:
            continue
        if job.peak_cause in ("full_length", "growing"):
            queries = job.peak_length if shape.queries == shape.keys > 1 else shape.queries
            shape = shape._replace(queries=queries, keys=max(job.peak_length, shape.keys))
        elif job.peak_cause == "prefill":
            shape = shape._replace(queries=shape.keys)
        else:
            shape = shape._replace(batch=round(shape.batch * job.peak_scale))
        kept, scratch = math_bytes(shape)
        saved, largest = saved + kept * count, max(largest, kept + scratch)
    trains = job.peak_cause == "larger_batch" and Phase.BACKWARD in program.table.column("phase")
    return largest + saved * trains


def _measured_bytes(step: Step) -> int:
    """On a GPU, where it also counts workspaces."""
    return step.peak_memory_bytes if step.peak_memory_bytes and main_device(step.program) != "cpu" else 0


def job_peak(step: Step, own_bytes: int, rank: int, *, on_gpu: bool = True) -> tuple[int, Peak]:
    """From the peak of the step's own tensors."""
    job = step.job_memory or JobMemory()
    usual = max(own_bytes - job.host_bytes * on_gpu, 0) + job.untouched_bytes
    nbytes, cause = max(usual, _measured_bytes(step) * on_gpu), "step"
    scores = _scores_at_peak(step.program, job) if job.peak_bytes else 0
    if job.peak_bytes + scores > nbytes * (1 + _NOTABLE_SHARE):
        cause = job.peak_cause if job.peak_cause in PEAK_CAUSES else "other_step"
    elif job.untouched_bytes > _NOTABLE_SHARE * nbytes:
        cause = "untouched"
    nbytes = max(nbytes, job.peak_bytes + scores)
    most = (
        None if job.growth_bytes and job.most_bytes is None else max((job.most_bytes or 0) + scores, nbytes)
    )
    watched = job.steps_watched or None
    return nbytes, Peak(
        cause, rank, job.untouched_bytes, job.growth_bytes, most, watched, job.missed_evaluation
    )


def verdict(nbytes: int, peak: Peak, has_room: Callable[[int], bool]) -> bool | None:
    """None where the job fits so far, and may outgrow the device."""
    if not has_room(nbytes):
        return False
    return True if peak.most_bytes is not None and has_room(peak.most_bytes) else None


def footprint(
    step: StepRequests, settings: AllocatorSettings, rank: int, buffers: int, *, sizes_batch: bool = False
) -> Footprint:
    """`buffers` are NCCL's. Finding the largest batch takes several runs of the allocator."""
    priced, job = step.priced, step.priced.step.job_memory or JobMemory()
    own = int(step.live_bytes.max(initial=0))
    nbytes, peak = job_peak(priced.step, own, rank)
    if not nbytes or priced.memory_doubt or not len(step.program):
        return Footprint()
    capacity, context = priced.gpu.spec.memory_bytes, context_bytes(priced.gpu.spec)
    limit = min(capacity - context - buffers, int(capacity * settings.per_process_memory_fraction))
    # What the job holds beside the step's requests is of unknown sizes, so it is taken to waste nothing.
    asked = int(step.requests.live_bytes().max())
    beside = max(job.untouched_bytes - min(job.host_bytes, own), _measured_bytes(priced.step) - asked)
    found = reserve(step.requests, settings, limit - beside)
    reserved = max(found.peak_bytes + beside, nbytes)
    if nbytes > asked + beside:
        # Another moment is fuller. It wastes as much as the step does, until the cache has to be emptied.
        wasted = found.peak_bytes - own if peak.cause != "setup" else 0
        least = nbytes + found.stranded_bytes * (peak.cause != "setup")
        reserved = max(reserved, min(nbytes + wasted, max(limit, least)))
    fits = verdict(
        nbytes, peak, lambda each: max(reserved, each + found.stranded_bytes * (each > nbytes)) <= limit
    )

    storages = Storages(step.program, step.lives, job.input_shapes)
    parts = peak_parts(step, storages, nbytes, reserved)
    memory = Memory(
        capacity, context, reserved - nbytes, buffers, limit - reserved, found.retries, parts=parts
    )
    if not found.fits and not settings.expandable_segments and max(nbytes, asked + beside) <= limit:
        expanding = replace(settings, expandable_segments=True)
        memory.fits_with_expandable_segments = fits_within(step.requests, expanding, limit - beside)
    batch = (
        find_batch(step, storages, (nbytes - beside, peak), settings, limit - beside, fits)
        if sizes_batch
        else None
    )
    own = max(own - job.host_bytes, 0)
    return Footprint(nbytes, reserved, own or None, peak, memory, fits, batch, host_memory(job))


def host_memory(job: JobMemory) -> HostMemory | None:
    parts = job.process_bytes, job.host_tensor_bytes, job.workers_bytes
    return HostMemory(sum(parts), *parts) if job.process_bytes else None


def worst(footprints: Iterable[Footprint]) -> Footprint:
    """The fullest, with the smallest batch, the most RAM, and the growth of any that may outgrow its GPU."""
    known = [each for each in footprints if each.memory]
    fullest = min(
        known, key=lambda each: each.memory.headroom_bytes if each.memory else 0, default=Footprint()
    )
    batches, hosts = [each.batch for each in known if each.batch], [each.host_memory for each in known]
    fullest = fullest._replace(
        batch=min(batches, key=lambda each: -1 if each.largest is None else each.largest, default=None),
        host_memory=max(filter(None, hosts), key=lambda each: each.total_bytes, default=None),
    )
    for each in known:
        if fullest.fits and not each.fits and fullest.peak and each.peak:
            growth = {
                "growth_bytes_per_step": each.peak.growth_bytes_per_step,
                "most_bytes": each.peak.most_bytes,
            }
            return fullest._replace(fits=None, peak=replace(fullest.peak, **growth))
    return fullest


def rival_steps(ranks: Iterable[Rank], shown: Step) -> list[tuple[int, Step]]:
    """The steps that may need more memory than the one shown: the fullest, and the one that grows furthest."""
    steps = {(shown.program.fingerprint, shown.peak_memory_bytes, shown.job_memory): (NONE, shown)}
    for rank in ranks:
        for step in filter(lambda each: len(each.program), rank.steps):
            steps.setdefault(
                (step.program.fingerprint, step.peak_memory_bytes, step.job_memory), (rank.rank, step)
            )
    if len(steps) == 1:
        return []
    peaks = {
        (rank, step): job_peak(step, lifetimes(step.program).peak_bytes(main_device(step.program)), rank)
        for rank, step in steps.values()
    }
    fullest = max(peaks, key=lambda each: peaks[each][0])
    furthest = max(peaks, key=lambda each: (peaks[each][1].most_bytes is None, peaks[each][1].most_bytes))
    rivals = ((rank, step) for rank, step in dict.fromkeys((fullest, furthest)) if step is not shown)
    return [(rank, _for_memory_alone(step)) for rank, step in rivals]


def _for_memory_alone(step: Step) -> Step:
    """Kernels that the profiler lost are no reason to refuse it."""
    return dataclasses.replace(step, traced=replace(step.traced, lost=(), holes=())) if step.traced else step


def memory_notices(needed: Footprint) -> list[Notice]:
    """Why the verdict is open or may be too kind, and what the allocator has to do with it."""
    return _allocator_notices(needed.memory) + _verdict_notices(needed) if needed.memory else []


def _allocator_notices(memory: Memory) -> list[Notice]:
    remedy = "PYTORCH_ALLOC_CONF=expandable_segments:True"
    if memory.fits_with_expandable_segments:
        text = f"The tensors would fit, but the allocator's cache is too fragmented. With {remedy}, the job fits."
        return [Notice("fragmented", text)]
    text = (
        f"The job fits only because the allocator empties its cache in every step ({memory.allocator_retries:,}×). "
        f"That stalls the GPU, and is not in the time. Try a smaller batch, or {remedy} if it is not set."
    )
    return [Notice("allocator-retries", text)] * bool(memory.allocator_retries)


def _verdict_notices(needed: Footprint) -> list[Notice]:
    if (peak := needed.peak) is None or needed.fits is False:
        return []
    if needed.fits is None:
        end = (
            "where that ends cannot be read from the script. Give its loop a fixed length, as in `range(n)`, "
            "and run the largest request first"
            if peak.most_bytes is None
            else f"comes to {peak.most_bytes / 2**30:,.1f} GiB unless the script lets go of it before its end"
        )
        growth = f"Memory grows by {peak.growth_bytes_per_step:,} bytes a step"
        return [Notice("memory-grows", f"Whether the job fits is unknown. {growth}, and {end}.")]
    text = (
        "The script has code for an evaluation or other work without gradients, which did not run in the "
        f"{peak.steps_watched or 0:,} steps that were watched. To count its memory, make it run that early."
    )
    return [Notice("evaluation-not-seen", text)] * peak.missed_evaluation
