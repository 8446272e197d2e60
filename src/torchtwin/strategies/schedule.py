"""What each pipeline stage does in one step, in order.

The orders are those of GPipe (Huang et al., 2019) and Megatron-LM (Narayanan et al., 2021).
"""

from typing import Literal, NamedTuple

from torchtwin.strategies.layout import Schedule

# A stage waits for a send once this many later ones have begun, so that it can free the tensor.
SENDS_IN_FLIGHT = 4


class Pass(NamedTuple):
    is_forward: bool
    chunk: int
    micro_batch: int


class Action(NamedTuple):
    """A send does not block. A receive does, and comes just before the pass that reads it."""

    kind: Literal["forward", "backward", "send", "receive"]
    work: Pass  # of this stage: the pass itself, or the one whose input or output travels
    peer: int | None = None

    def lane(self, stage: int) -> int:
        """Messages between two stages keep their order within a lane, so each lane has its own group."""
        assert self.peer is not None
        onward = (self.kind == "send") == self.work.is_forward
        wraps = self.peer < stage if onward else self.peer > stage
        return 2 * wraps + (not self.work.is_forward)


def nth_pass(position: int, is_forward: bool, stages: int, interleave: int) -> Pass:
    """Micro-batches go through each chunk in rounds of one for every stage."""
    round_number, within = divmod(position, stages * interleave)
    chunk, offset = divmod(within, stages)
    return Pass(is_forward, chunk if is_forward else interleave - 1 - chunk, round_number * stages + offset)


def passes(
    schedule: Schedule, stages: int, stage: int, micro_batches: int, interleave: int = 1
) -> list[Pass]:
    total = micro_batches * interleave
    later_stages = stages - stage - 1
    if schedule == "gpipe" and stages > 1:
        warm_up = total
    elif interleave == 1:
        warm_up = later_stages
    else:
        warm_up = 2 * later_stages + (interleave - 1) * stages
    warm_up = min(warm_up, total)
    order = [nth_pass(position, True, stages, interleave) for position in range(warm_up)]
    for position in range(total):
        if warm_up + position < total:
            order.append(nth_pass(warm_up + position, True, stages, interleave))
        order.append(nth_pass(position, False, stages, interleave))
    return order


def actions(
    schedule: Schedule, stages: int, stage: int, micro_batches: int, interleave: int = 1
) -> list[Action]:
    found = []
    for work in passes(schedule, stages, stage, micro_batches, interleave):
        depth = work.chunk * stages + stage
        direction = 1 if work.is_forward else -1
        if 0 <= depth - direction < stages * interleave:
            found.append(Action("receive", work, (stage - direction) % stages))
        found.append(Action("forward" if work.is_forward else "backward", work))
        if 0 <= depth + direction < stages * interleave:
            found.append(Action("send", work, (stage + direction) % stages))
    return found
