"""One rank's part in a replay of them all, on `torch.distributed`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from msgspec.structs import replace

from torchtwin.agent import link
from torchtwin.errors import TorchtwinError, first_line
from torchtwin.replayer.cohort import group_table, step_index
from torchtwin.replayer.machine import choose_device
from torchtwin.replayer.options import ReplayOptions
from torchtwin.replayer.runtime.network import Network
from torchtwin.replayer.runtime.ranks import join, launched_as, leave
from torchtwin.replayer.single import replay_step
from torchtwin.results import ReplayResult
from torchtwin.results.replay import RankTime
from torchtwin.twin import Rank, Twin, main_device

Connect = Callable[[str], Any]


def replay_own_rank(twin: Twin, options: ReplayOptions) -> ReplayResult:
    """Every rank returns the result of them all."""
    with own_rank(twin, options) as (rank, own_options, connect):
        step = rank.steps[step_index(twin, rank, options.step)]
        try:
            result = replay_step(step, twin.environment, own_options, connect)
            results = _from_every_rank(result, len(twin.ranks))
        except (dist.DistError, RuntimeError) as error:
            raise TorchtwinError(
                f"rank {rank.rank} could not go on, perhaps because another died: {first_line(error)}"
            ) from error
    slowest = max(results, key=lambda each: each.step_ms)
    recorded = [each.recorded_step_ms for each in results if each.recorded_step_ms is not None]
    return replace(
        results[0],
        step_ms=slowest.step_ms,
        step_low_ms=slowest.step_low_ms,
        step_high_ms=slowest.step_high_ms,
        recorded_step_ms=max(recorded, default=None),
        peak_memory_bytes=max((each.peak_memory_bytes for each in results), key=lambda peak: peak or 0),
        rank=rank.rank,
        by_rank=[
            RankTime(number, each.step_ms, each.peak_memory_bytes) for number, each in enumerate(results)
        ],
        warnings=list(dict.fromkeys(warning for each in results for warning in each.warnings)),
    )


@contextmanager
def own_rank(twin: Twin, options: ReplayOptions) -> Iterator[tuple[Rank, ReplayOptions, Connect | None]]:
    """This process's rank, its options, and how it reaches the others, while it is in their process group."""
    launch = launched_as()
    if launch is None or twin.world_size == 1:
        yield twin.ranks[0], options, None
        return
    if launch.world_size != twin.world_size:
        raise TorchtwinError(f"the job had {twin.world_size} ranks, but {launch.world_size} were started.")
    groups, own = group_table(twin)
    device = join(launch, device_for(twin, options))
    try:
        yield (
            twin.rank(launch.rank),
            replace(options, device=device),
            lambda device: Network(groups, own[launch.rank], torch.device(device)),
        )
    finally:
        leave()


def device_for(twin: Twin, options: ReplayOptions) -> str:
    return choose_device(options.device, main_device(twin.ranks[0].typical_step.program))


def _from_every_rank(result: ReplayResult, ranks: int) -> list[ReplayResult]:
    """As bytes in tensors, because `all_gather_object` would unpickle what a peer sends."""
    data = torch.frombuffer(bytearray(link.encode(result)), dtype=torch.uint8)
    sizes = [torch.zeros(1, dtype=torch.long) for _ in range(ranks)]
    dist.all_gather(sizes, torch.tensor([len(data)]))
    longest = int(max(sizes))
    parts = [torch.empty(longest, dtype=torch.uint8) for _ in range(ranks)]
    dist.all_gather(parts, torch.nn.functional.pad(data, (0, longest - len(data))))
    pairs = zip(parts, sizes, strict=True)
    return [link.decode(part[:size].numpy().tobytes(), ReplayResult) for part, size in pairs]
