"""The recorded collectives, on `torch.distributed`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

Tensors = Sequence[torch.Tensor]
Works = list[Any]

_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")


class Network:
    """Every rank makes one with the same `all_groups`; `own` picks those that its step's numbers mean.

    Each collective takes a group's number, inputs and outputs, and returns what `wait` takes.
    """

    def __init__(self, all_groups: Sequence[Sequence[int]], own: Sequence[int], device: torch.device) -> None:
        made = [dist.new_group(list(ranks)) for ranks in all_groups]
        self._groups = [made[index] for index in own]
        self._members = [list(all_groups[index]) for index in own]
        self._rank, self._device = dist.get_rank(), device
        self._has_average = device.type == "cuda"

    def begin_step(self) -> None:
        """For a network that keeps accounts."""

    def end_step(self) -> None:
        pass

    def wait(self, works: Works) -> None:
        for work in works:
            work.wait()

    def all_reduce(self, group: int, inputs: Tensors, outputs: Tensors, reduction: str = "sum") -> Works:
        return [dist.all_reduce(each, self._op(reduction), self._groups[group], True) for each in inputs]

    def reduce(
        self, group: int, inputs: Tensors, outputs: Tensors, peer: int, reduction: str = "sum"
    ) -> Works:
        root, op = self._members[group][peer], self._op(reduction)
        return [dist.reduce(each, root, op, self._groups[group], True) for each in inputs]

    def broadcast(self, group: int, inputs: Tensors, outputs: Tensors, peer: int) -> Works:
        root = self._members[group][peer]
        return [dist.broadcast(each, root, self._groups[group], True) for each in outputs or inputs]

    def all_gather(self, group: int, inputs: Tensors, outputs: Tensors) -> Works:
        members = self._groups[group]
        if len(inputs) != len(outputs):
            lists = zip(self._lists(group, outputs), inputs, strict=True)
            return [dist.all_gather(parts, part, members, True) for parts, part in lists]
        pairs = zip(map(_flat, outputs), map(_flat, inputs), strict=True)
        return [_all_gather_single(whole, part, members, async_op=True) for whole, part in pairs]

    def reduce_scatter(self, group: int, inputs: Tensors, outputs: Tensors, reduction: str = "sum") -> Works:
        members, op = self._groups[group], self._op(reduction)
        if len(inputs) != len(outputs):
            lists = zip(outputs, self._lists(group, inputs), strict=True)
            return [dist.reduce_scatter(part, parts, op, members, True) for part, parts in lists]
        pairs = zip(map(_flat, outputs), map(_flat, inputs), strict=True)
        return [_reduce_scatter_single(part, whole, op, members, async_op=True) for part, whole in pairs]

    def all_to_all(
        self,
        group: int,
        inputs: Tensors,
        outputs: Tensors,
        input_splits: Sequence[int] = (),
        output_splits: Sequence[int] = (),
    ) -> Works:
        if len(inputs) > 1:
            return [dist.all_to_all(list(outputs), list(inputs), self._groups[group], True)]
        splits = (list(output_splits) or None, list(input_splits) or None)
        return [
            dist.all_to_all_single(_flat(outputs[0]), _flat(inputs[0]), *splits, self._groups[group], True)
        ]

    def gather(self, group: int, inputs: Tensors, outputs: Tensors, peer: int) -> Works:
        root = self._members[group][peer]
        parts = self._parts(group, outputs, inputs[0]) if root == self._rank else None
        return [dist.gather(inputs[0], parts, root, self._groups[group], True)]

    def scatter(self, group: int, inputs: Tensors, outputs: Tensors, peer: int) -> Works:
        root = self._members[group][peer]
        parts = self._parts(group, inputs, outputs[0]) if root == self._rank else None
        return [dist.scatter(outputs[0], parts, root, self._groups[group], True)]

    def send(self, group: int, inputs: Tensors, outputs: Tensors, peer: int) -> Works:
        return [dist.isend(each, self._members[group][peer], self._groups[group]) for each in inputs]

    def recv(self, group: int, inputs: Tensors, outputs: Tensors, peer: int | None = None) -> Works:
        source = None if peer is None else self._members[group][peer]
        return [dist.irecv(each, source, self._groups[group]) for each in outputs]

    def exchange(self, transfers: Sequence[tuple[str, int, Tensors, int]]) -> Works:
        """Sends and receives that were issued together. On NCCL they would block each other if apart."""
        functions = {"send": dist.isend, "recv": dist.irecv}
        batch = [
            dist.P2POp(functions[kind], tensor, self._members[group][peer], self._groups[group])
            for kind, group, tensors, peer in transfers
            for tensor in tensors
        ]
        return list(dist.batch_isend_irecv(batch))

    def barrier(self, group: int, inputs: Tensors, outputs: Tensors) -> Works:
        return [dist.barrier(self._groups[group], True)]

    def line_up(self) -> None:
        self.largest(0.0)

    def largest(self, value: float) -> float:
        """Among all ranks."""
        box = torch.tensor([value], device=self._device)
        dist.all_reduce(box, dist.ReduceOp.MAX)
        return max(value, float(box))

    def _op(self, reduction: str) -> Any:
        known = reduction in _REDUCTIONS and (reduction != "avg" or self._has_average)
        return getattr(dist.ReduceOp, reduction.upper() if known else "SUM")

    def _lists(self, group: int, tensors: Tensors) -> list[list[torch.Tensor]]:
        size = len(self._members[group])
        return [list(tensors[start : start + size]) for start in range(0, len(tensors), size)]

    def _parts(self, group: int, tensors: Tensors, like: torch.Tensor) -> list[torch.Tensor]:
        size = len(self._members[group])
        return list(tensors if len(tensors) == size else tensors[0].view(size, *like.shape))


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1)


# Renamed in PyTorch 2.13.
_all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
