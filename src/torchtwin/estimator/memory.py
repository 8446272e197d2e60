"""A step's peak memory, and what else a GPU has to hold."""

from collections import defaultdict

import numpy as np

from torchtwin.errors import TorchtwinError
from torchtwin.estimator.priced_step import PricedStep, unfused_attention
from torchtwin.ops import Attention, Replaced
from torchtwin.ops.math_attention import math_bytes
from torchtwin.results.estimate import Memory
from torchtwin.twin import NONE, Ints, lifetimes
from torchtwin.twin.limits import MAX_TENSOR_BYTES

CONTEXT_BYTES = 1 << 30
"""The driver's reserve, the CUDA context and the libraries' workspaces."""
SLACK_SHARE = 0.05
"""What the caching allocator holds beyond its tensors."""
COMMUNICATOR_BYTES = 400 << 20
"""NCCL's buffers for one process group."""


def live_bytes(priced: PricedStep) -> Ints:
    """Of the tensors on the GPU during each op."""
    program = priced.step.program
    live = lifetimes(program).live_bytes(priced.device)
    if replaced := {number: call for number, call in enumerate(program.calls) if type(call) is Replaced}:
        live += program.of_each_op(lambda call: call.workspace_bytes if type(call) is Replaced else 0)
        unfused = {number: shape for number, call in replaced.items() if (shape := unfused_attention(call))}
        _add_scores(live, np.where(priced.on_gpu, program.table.column("call"), NONE), unfused)
    return live


def _add_scores(live: Ints, calls: Ints, unfused: dict[int, Attention]) -> None:
    """What the math backend holds, beyond a fused kernel's tensors."""
    forwards: dict[Attention, list[int]] = defaultdict(list)
    for op in np.flatnonzero(np.isin(calls, list(unfused))).tolist():
        saved, scratch = math_bytes(shape := unfused[int(calls[op])])
        if saved + scratch > MAX_TENSOR_BYTES:
            raise TorchtwinError(
                "an attention's scores come to over 1 PiB, which no job has. Record it again."
            )
        live[op] += saved + scratch
        if not shape.backward:
            forwards[shape].append(op)
        elif waiting := forwards[shape._replace(backward=False)]:
            live[waiting.pop() + 1 : op] += saved


def peak_bytes(priced: PricedStep, live: Ints) -> int | None:
    """None if the twin does not give the sizes of its tensors."""
    # A measurement on a GPU also counts workspaces, and tensors that the step never touches.
    measured = priced.step.peak_memory_bytes if priced.device != "cpu" else None
    return max(int(live.max(initial=0)), measured or 0) or None


def memory_on_gpu(tensor_bytes: int, process_groups: int, capacity_bytes: int) -> Memory:
    slack, buffers = round(tensor_bytes * SLACK_SHARE), process_groups * COMMUNICATOR_BYTES
    headroom = capacity_bytes - tensor_bytes - slack - buffers - CONTEXT_BYTES
    return Memory(capacity_bytes, CONTEXT_BYTES, slack, buffers, headroom)
