"""The largest batch that fits, from what grows with the recorded one."""

import math
from collections.abc import Callable

import numpy as np

from torchtwin.estimator.requests import StepRequests
from torchtwin.estimator.reservation import NEVER, fits_within
from torchtwin.estimator.storages import Storages
from torchtwin.ops import Attention, geometry
from torchtwin.results.estimate import PEAK_CAUSES, Batch, Peak
from torchtwin.twin import JobMemory, Program
from torchtwin.twin.allocator_settings import AllocatorSettings
from torchtwin.twin.job_memory import FOLLOW_THE_BATCH

_PRECISION = 0.01


class _UnknownError(Exception):
    """It says why."""


def find_batch(
    step: StepRequests,
    storages: Storages,
    job: tuple[int, Peak],
    settings: AllocatorSettings,
    room_bytes: int,
    fits: bool | None,
) -> Batch:
    """`room_bytes` is what the step's own requests may reserve, and `job` the peak that they would have to make."""
    batch = Batch()
    try:
        batch.recorded = _batch_of(step.program, step.priced.step.job_memory or JobMemory())
        batch.largest = _largest(step, storages, batch.recorded, job, settings, room_bytes, bool(fits))
    except _UnknownError as reason:
        batch.unknown_because = str(reason)
    return batch


def _batch_of(program: Program, job: JobMemory) -> int:
    """The first dimension of the model's input; or the second, if attention shows that the sequence comes first."""
    shapes = [shape for shape in job.input_shapes if shape]
    if not shapes:
        raise _UnknownError("the twin does not say what the model was called with")
    found = (geometry(call) for call, _ in program.counted_calls())
    attended = {(each.batch, each.queries) for each in found if isinstance(each, Attention)}
    for batch, length in attended if len(attended) == 1 else ():
        if any(shape[:2] in ((batch, length), (length, batch)) for shape in shapes):
            return batch
    # The data comes first as a rule. A table or a mask after it may well be larger.
    shape = next((each for each in shapes if len(each) > 1), shapes[0])
    if any(len(each) > 1 and shape[0] not in each[:2] and each[0] > 1 for each in shapes):
        raise _UnknownError("the model's inputs do not share a first dimension")
    if not shape[0]:
        raise _UnknownError("the recorded batch is empty")
    return shape[0]


def _largest(
    step: StepRequests,
    storages: Storages,
    batch: int,
    job: tuple[int, Peak],
    settings: AllocatorSettings,
    room_bytes: int,
    fits_now: bool,
) -> int:
    (job_bytes, peak), requests = job, step.requests
    if peak.growth_bytes_per_step or peak.cause not in ("step", "untouched", "setup", *FOLLOW_THE_BATCH):
        cause = (
            "memory still grows"
            if peak.growth_bytes_per_step
            else f"the peak is of {PEAK_CAUSES[peak.cause]}"
        )
        raise _UnknownError(cause)
    own = storages.grow_with(batch)[step.on_gpu]
    grows = np.append(own, requests.freed[len(own) :] != NEVER)
    fixed, growing = (requests.only(chosen).live_bytes() for chosen in (~grows, grows))
    if not growing.any():
        raise _UnknownError("nothing on the GPU grows with the batch")
    if peak.cause == "setup" and job_bytes > room_bytes:
        return 0
    seen = step.priced.step.job_memory or JobMemory()
    fullest = max(job_bytes * (peak.cause in FOLLOW_THE_BATCH), seen.batch_peak_bytes - seen.untouched_bytes)
    if fullest > (resident := fixed.min() - step.workspaces.live_bytes().min()):
        fixed, growing = np.append(fixed, fixed.min()), np.append(growing, fullest - resident)
    if fixed.max() > room_bytes:
        return 0
    most = int(((room_bytes - fixed)[growing > 0] * float(batch) / growing[growing > 0]).min())

    def fits(size: int) -> bool:
        nbytes = np.where(grows, np.ceil(requests.nbytes * float(size) / batch), requests.nbytes).astype(
            np.int64
        )
        return fits_within(requests._replace(nbytes=nbytes), settings, room_bytes)

    return _last(fits, batch, max(most, batch)) if fits_now else _last(fits, 0, min(most, batch - 1))


def _last(fits: Callable[[int], bool], low: int, high: int) -> int:
    """`low` fits. Fragmentation takes little as a rule, so the search strides down from the top."""
    stride = _PRECISION
    while high - low > _PRECISION * low:
        size = max(math.ceil(high * (1 - stride)), (low + high + 1) // 2)
        low, high = (size, high) if fits(size) else (low, size - 1)
        stride *= 2
    return low
