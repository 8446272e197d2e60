"""The operator recorder, told of what the fake device and its process groups do out of its sight."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from torchtwin.emulation.requests import Request, listed
from torchtwin.fake_cuda.gpus import installed_gpus
from torchtwin.fake_cuda.kernels import Kernels
from torchtwin.fake_cuda.placement import Knowledge, is_dense, knowledge_of, plain
from torchtwin.fake_cuda.ranks import FakeRank
from torchtwin.ops import ControlKind
from torchtwin.recorder.operators import OperatorRecorder
from torchtwin.recorder.summarise import summarise
from torchtwin.torch_private.modes import no_dispatch, no_torch_function
from torchtwin.twin import Summary

_REDUCING = ("all_reduce", "reduce", "reduce_scatter")


class FakeRecorder(OperatorRecorder):
    """Make it after the fake device has been installed. It serves for real values too."""

    active: ClassVar[list["FakeRecorder"]] = []

    def __init__(self, rank: FakeRank | None = None) -> None:
        super().__init__()
        self.writer.summarise = _summarise_if_known
        self._rank = rank
        self.active.append(self)
        if rank is not None:
            rank.listener = self

    def stop(self, optimizers: Iterable[torch.optim.Optimizer] = ()) -> None:
        if self._rank is not None:
            self._rank.listener = None
        if self in self.active:
            self.active.remove(self)
        super().stop(optimizers)

    def issued(self, group: dist.ProcessGroup, request: Request, ticket: object) -> None:
        inputs, outputs = [t for part in request.parts for t in listed(part.input)], request.results()
        reduction = getattr(request.reduction, "op", request.reduction)
        details: dict[str, Any] = {
            "peer": request.peer,
            "reduction": reduction.name.lower() if request.kind in _REDUCING else None,
            "blocking": request.blocking,
        }
        if request.kind == "all_to_all":
            part = request.parts[0]
            for name, rows, tensors in (
                ("input", part.input_splits, inputs),
                ("output", part.output_splits, outputs),
            ):
                details[f"{name}_splits"] = tuple(count * math.prod(tensors[0].shape[1:]) for count in rows)
        with self.writer.lock, no_dispatch():
            entry = self.collectives.add(
                request.kind, group, _unwrapped(inputs), _unwrapped(outputs), **details
            )
            self.collectives.expect_wait(entry, ticket, _unwrapped(outputs))

    def awaited(self, ticket: object) -> None:
        self.collectives.wait_for_work(ticket)

    def _integers_in(self, tensor: Tensor) -> tuple[int, ...]:
        if knowledge_of(tensor) is not Knowledge.EXACT:
            return ()
        with no_dispatch(), no_torch_function():
            return super()._integers_in(plain(tensor))

    def _add_allocation(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        # All modes are off here, and without the device's no tensor can be made on it.
        with Kernels(installed_gpus(), real_values=True):
            super()._add_allocation(storage, nbytes)


def _unwrapped(tensors: list[Tensor]) -> list[Tensor]:
    return [getattr(tensor, "elem", tensor) for tensor in tensors]


def _summarise_if_known(tensor: Tensor, kind: ControlKind | None = None) -> Summary | None:
    if not is_dense(tensor) or knowledge_of(tensor) is Knowledge.NONE:
        return None
    with no_dispatch(), no_torch_function():
        return summarise(plain(tensor), kind)
