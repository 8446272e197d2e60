"""Starting a replay of all the ranks of a twin."""

from collections import Counter

import torch
from msgspec.structs import replace

from torchtwin.errors import Notice, TorchtwinError
from torchtwin.replayer.cohort import check_together, step_index
from torchtwin.replayer.isolation import perform_apart
from torchtwin.replayer.machine import usable_cores
from torchtwin.replayer.memory import check_memory, free_host_bytes, memory_needed
from torchtwin.replayer.options import ReplayOptions, Task
from torchtwin.replayer.ranks import device_for
from torchtwin.replayer.runtime.ranks import launched_as
from torchtwin.results import ReplayResult
from torchtwin.twin import Twin, lifetimes

_FEWER_RANKS = "Replay one rank with --rank, emulate the others with --cluster, or run it under torchrun."


_PROCESS_BYTES = 300 << 20


def replay_together(twin: Twin, options: ReplayOptions) -> ReplayResult:
    """Under a launcher this process stands for one of the ranks. Otherwise it starts them all here."""
    check_together(twin, options.step)
    if launched_as():
        return perform_apart(twin, Task("together", options), ReplayResult)
    device = device_with_room(twin, options)
    task = Task("together", replace(options, device=device.partition(":")[0]))
    result = perform_apart(twin, task, ReplayResult, processes=len(twin.ranks))
    result.rank = 0
    if len(twin.ranks) * result.threads > usable_cores():
        result.warnings.append(
            Notice(
                "shared-cores", f"{len(twin.ranks)} ranks shared {usable_cores()} cores, which slows them."
            )
        )
    return result


def device_with_room(twin: Twin, options: ReplayOptions, copies: int = 1) -> str:
    """Raises if this machine cannot hold all the ranks, so many times over."""
    device = device_for(twin, options)
    if device == "cpu":
        programs = Counter(rank.steps[step_index(twin, rank, options.step)].program for rank in twin.ranks)
        needed = sum(n * (memory_needed(lifetimes(each)) + _PROCESS_BYTES) for each, n in programs.items())
        check_memory(
            copies * needed, free_host_bytes(), device, f"That is for {len(twin.ranks)} ranks. {_FEWER_RANKS}"
        )
    elif torch.cuda.device_count() < len(twin.ranks):
        found = f"this machine has {torch.cuda.device_count()}"
        raise TorchtwinError(f"{len(twin.ranks)} ranks need a GPU each, and {found}. {_FEWER_RANKS}")
    return device
