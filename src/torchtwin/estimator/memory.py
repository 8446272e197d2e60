"""A step's peak memory, and what else a GPU has to hold."""

from dataclasses import replace

import numpy as np

from torchtwin.estimator.workload import Workload
from torchtwin.hardware.gpus.spec import Spec
from torchtwin.results.estimate import Memory
from torchtwin.twin.columns import Ints
from torchtwin.twin.lifetimes import lifetimes

CONTEXT_BYTES = 1 << 30
"""The driver's reserve, the CUDA context and the libraries' workspaces."""
SLACK_SHARE = 0.05
"""What the caching allocator holds beyond its tensors."""
COMMUNICATOR_BYTES = 400 << 20
"""NCCL's buffers for one process group."""


def live_bytes(workload: Workload, spec: Spec) -> Ints:
    """Of the tensors on the GPU during each op."""
    draft, found = workload.draft, lifetimes(workload.step.program)
    if draft.resized:
        pairs = zip(found.storage.tolist(), found.nbytes.tolist(), strict=True)
        found = replace(found, nbytes=np.array([draft.resized.get(*pair) for pair in pairs], np.int64))
    live = found.live_bytes(workload.device)
    for op, nbytes in draft.scratch:
        live[op] += nbytes
    return live + workload.attention.added_bytes(workload.item, spec)


def peak_bytes(workload: Workload, spec: Spec) -> int | None:
    """None if the twin does not give the sizes of its tensors."""
    # A measurement on a GPU also counts workspaces, and tensors that the step never touches.
    measured = workload.step.peak_memory_bytes if workload.device != "cpu" else None
    return max(int(live_bytes(workload, spec).max(initial=0)), measured or 0) or None


def memory_on_gpu(tensor_bytes: int, process_groups: int, capacity_bytes: int) -> Memory:
    slack, buffers = round(tensor_bytes * SLACK_SHARE), process_groups * COMMUNICATOR_BYTES
    headroom = capacity_bytes - tensor_bytes - slack - buffers - CONTEXT_BYTES
    return Memory(capacity_bytes, CONTEXT_BYTES, slack, buffers, headroom)
