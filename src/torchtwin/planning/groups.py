"""The process groups of a layout, in the order in which its collectives number them."""

from enum import IntEnum

from torchtwin.planning.layout import Layout


class On(IntEnum):
    TENSOR = 0
    CONTEXT = 1
    EXPERTS = 2
    EXPERT_TENSOR = 3
    SHARDS = 4
    """The replicas that split a unit's state between them, or else all of them."""
    EXPERT_SHARDS = 5
    COPIES = 6
    """Those that hold the same shard."""
    EXPERT_COPIES = 7
    WORLD = 8
    TIED = 9
    LANES = 10
    """This and the next three are the pipeline's, so that sends in different directions do not queue."""


LANES = 4


def replica_counts(layout: Layout, of_experts: bool) -> tuple[int, int]:
    """How many replicas a unit's shards are spread over, and how many copies there are of each shard."""
    replicas = max(layout.stage_size // (layout.ep * layout.expert_tp if of_experts else layout.tp), 1)
    if layout.shard == "hybrid":
        copies = layout.dp * layout.cp // layout.shard_size
        copies = copies if replicas % copies == 0 else replicas
        return replicas // copies, copies
    return (1, replicas) if layout.shard == "none" and layout.trainer.always_sharded else (replicas, 1)


def groups_of(layout: Layout, rank: int) -> list[range]:
    def along(stride: int, size: int) -> range:
        first = rank - rank // stride % size * stride
        return range(first, first + size * stride, stride)

    tp, expert_tp, experts = layout.tp, layout.expert_tp, layout.expert_tp * layout.ep
    (shards, copies), (expert_shards, expert_copies) = (
        replica_counts(layout, each) for each in (False, True)
    )
    pipeline = along(layout.stage_size, layout.pp)
    return [
        along(1, tp),
        along(tp, layout.cp),
        along(expert_tp, layout.ep),
        along(1, expert_tp),
        along(tp, shards),
        along(experts, expert_shards),
        along(tp * shards, copies),
        along(experts * expert_shards, expert_copies),
        range(layout.world_size),
        pipeline[:: max(layout.pp - 1, 1)],
        *[pipeline] * LANES,
    ]
