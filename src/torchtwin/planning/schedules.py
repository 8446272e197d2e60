"""What each pipeline stage does in one step, in order.

The orders are those of GPipe (Huang et al., 2019), Megatron-LM (Narayanan et al., 2021) and ZB-H1 (Qi et al., 2024).
"""

from functools import lru_cache
from typing import NamedTuple

from torchtwin.planning.passes.pieces import Way
from torchtwin.strategies.schedule import nth_pass, passes


class Work(NamedTuple):
    way: Way
    chunk: int
    micro_batch: int


@lru_cache(maxsize=256)
def order(schedule: str, stages: int, stage: int, micro_batches: int, chunks: int) -> list[Work]:
    if schedule != "zero-bubble":
        found = passes("gpipe" if schedule == "gpipe" else "1f1b", stages, stage, micro_batches, chunks)
        return [Work(Way.FORWARD if forward else Way.BACKWARD, *rest) for forward, *rest in found]
    # A stage puts off as many weight gradients as there are stages before it, and does them in its last bubble.
    total = micro_batches * chunks
    warm_up, works = min(stages - stage - 1 + (chunks - 1) * stages, total), []
    for position in range(-warm_up, total + stage):
        for way, at in zip(Way, (position + warm_up, position, position - stage), strict=True):
            if 0 <= at < total:
                works.append(Work(way, *nth_pass(at, way is Way.FORWARD, stages, chunks)[1:]))
    return works
