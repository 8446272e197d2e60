"""The process groups of a layout, and the collectives on them. A group of one rank communicates nothing."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch.distributed as dist
from torch import Tensor

from torchtwin.strategies.layout import Layout

# Renamed in torch 2.13.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Pending:
    """A collective under way."""

    def __init__(self, result: Tensor, work: Any = None) -> None:
        self._result, self._work = result, work

    def wait(self) -> Tensor:
        if self._work is not None:
            self._work.wait()
            self._work = None
        return self._result


class Group:
    """Gathering and scattering are along the first dimension. With `overlap`, a call returns at once."""

    def __init__(self, handle: dist.ProcessGroup | None = None) -> None:
        self.handle = handle
        self.size = 1 if handle is None else dist.get_world_size(handle)
        self.index = 0 if handle is None else dist.get_rank(handle)

    def share(self, whole: Tensor) -> Tensor:
        if self.size == 1:
            return whole
        length = whole.shape[0] // self.size
        return whole.narrow(0, self.index * length, length)

    def all_reduce(self, tensor: Tensor, *, largest: bool = False, overlap: bool = False) -> Pending:
        if self.size == 1:
            return Pending(tensor)
        operation = dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM
        return Pending(tensor, dist.all_reduce(tensor, operation, self.handle, async_op=overlap))

    def all_gather(self, share: Tensor, into: Tensor | None = None, *, overlap: bool = False) -> Pending:
        if self.size == 1:
            return Pending(share)
        whole = share.new_empty(share.shape[0] * self.size, *share.shape[1:]) if into is None else into
        return Pending(whole, _all_gather(whole, share.contiguous(), group=self.handle, async_op=overlap))

    def reduce_scatter(self, whole: Tensor, into: Tensor | None = None, *, overlap: bool = False) -> Pending:
        if self.size == 1:
            return Pending(whole)
        share = whole.new_empty(whole.shape[0] // self.size, *whole.shape[1:]) if into is None else into
        return Pending(share, _reduce_scatter(share, whole.contiguous(), group=self.handle, async_op=overlap))


@dataclass(frozen=True)
class Groups:
    """Those that this rank belongs to."""

    tensor: Group = field(default_factory=Group)
    data: Group = field(default_factory=Group)
    world: Group = field(default_factory=Group)
    tied: Group = field(default_factory=Group)  # the first and last stage, which both hold the words
    lanes: tuple[Group, ...] = ()  # of the pipeline
    stage: int = 0


def join_groups(layout: Layout, tied: bool) -> Groups:
    """Every rank must call this, since each takes part in making every group."""
    if layout.world_size == 1:
        return Groups()
    tps, dps, pps = range(layout.tp), range(layout.dp), range(layout.pp)
    pipelines = [[layout.rank(tp=t, dp=d, pp=p) for p in pps] for d, t in product(dps, tps)]
    lanes = 0 if layout.pp == 1 else 2 if layout.interleave == 1 else 4
    return Groups(
        tensor=_own_group([layout.rank(tp=t, dp=d, pp=p) for t in tps] for p, d in product(pps, dps)),
        data=_own_group([layout.rank(tp=t, dp=d, pp=p) for d in dps] for p, t in product(pps, tps)),
        world=Group(dist.group.WORLD),
        tied=_own_group(sorted({ranks[0], ranks[-1]}) for ranks in pipelines if tied),
        lanes=tuple(_own_group(pipelines) for _ in range(lanes)),
        stage=dist.get_rank() // (layout.tp * layout.dp),
    )


def _own_group(partition: Iterable[list[int]]) -> Group:
    own = None
    for ranks in partition:
        if len(ranks) > 1:
            handle = dist.new_group(ranks)
            own = handle if dist.get_rank() in ranks else own
    return Group(own)
