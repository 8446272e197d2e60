"""What collectives give back. An absent rank is taken to hold the same data as a real one."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from torchtwin.emulation.exchange import Exchange
from torchtwin.emulation.requests import Buffer, Part, Request, listed, piece

_LARGEST_SCALED = 2**14
"""Elements. Multiplying more on a CPU can take longer than the collective would on a cluster."""
_BELIEVABLE = 1e9


class Values:
    """For one group. `exchange` reaches its other real members, if it has any."""

    def __init__(self, position: int, members: int, exchange: Exchange | None) -> None:
        self._position, self._members, self._exchange = position, members, exchange
        self._real = exchange.positions if exchange else (position,)
        self._last_votes: dict[int | None, Tensor] = {}

    def write(self, request: Request) -> None:
        for part in request.parts:
            getattr(self, f"_{request.kind}")(part, request)

    def _all_reduce(self, part: Any, request: Request) -> None:
        self._sum(part.output, request.reduction)

    def _reduce(self, part: Any, request: Request) -> None:
        if request.peer == self._position:
            self._sum(part.output, request.reduction)
        elif self._exchange:
            self._exchange.all_reduce(part.input.clone(), request.reduction)

    def _reduce_scatter(self, part: Any, request: Request) -> None:
        for position in self._real:
            share = piece(part.input, position, self._members)
            if position == self._position:
                _tile(part.output, share)
                self._sum(part.output, request.reduction)
            elif self._exchange:
                self._exchange.all_reduce(share.clone(), request.reduction)

    def _all_gather(self, part: Any, request: Request) -> None:
        shares = self._exchange.all_gather(part.input) if self._exchange else {self._position: part.input}
        self._spread(part, shares)

    def _gather(self, part: Any, request: Request) -> None:
        shares = self._exchange.all_gather(part.input) if self._exchange else {self._position: part.input}
        if request.peer == self._position:
            self._spread(part, shares)

    def _all_to_all(self, part: Part, request: Request) -> None:
        shares = {at: piece(part.input, at, self._members, part.input_splits) for at in self._real}
        self._spread(part, self._exchange.all_to_all(shares) if self._exchange else shares)

    def _broadcast(self, part: Any, request: Request) -> None:
        root = request.peer if request.peer in self._real else self._real[0]
        if root != request.peer and part.output.is_floating_point() and part.output.element_size() > 1:
            # The script may have passed uninitialised memory.
            part.output.nan_to_num_(0.0, 0.0, 0.0).masked_fill_(part.output.abs() > _BELIEVABLE, 0)
        if self._exchange:
            self._exchange.broadcast(part.output, root)

    def _scatter(self, part: Any, request: Request) -> None:
        if request.peer not in self._real:
            _invent(part.output)
        elif self._exchange:
            is_root = request.peer == self._position
            shares = {at: part.input[at] if is_root else part.output.new_empty(0) for at in self._real}
            _tile(part.output, self._exchange.all_to_all(shares)[request.peer])
        else:
            _tile(part.output, part.input[self._position])

    def _send(self, part: Any, request: Request) -> None:
        if _is_vote(part.input):
            self._last_votes[request.peer] = part.input.clone()

    def _recv(self, part: Any, request: Request) -> None:
        # Pipeline stages agree on a mode by passing a number round, and an absent stage goes along with it.
        if _is_vote(part.output) and request.peer in self._last_votes:
            part.output.copy_(self._last_votes.pop(request.peer))
        else:
            _invent(part.output)

    def _sum(self, tensor: Tensor, reduction: Any) -> None:
        if self._exchange:
            self._exchange.all_reduce(tensor, reduction)
        real = len(self._real)
        if real == self._members or tensor.numel() > _LARGEST_SCALED or tensor.is_sparse:
            return
        if reduction != ReduceOp.SUM or tensor.dtype == torch.bool:
            return
        if not tensor.is_floating_point():
            tensor.copy_(tensor.long() * self._members // real)
        elif tensor.dim() < 2 and tensor.element_size() > 1:
            # Counts and losses add up. Activations would be multiplied again in every layer, and overflow.
            _scale_unless_infinite(tensor, self._members / real)

    def _spread(self, part: Part, shares: dict[int, Tensor]) -> None:
        _tile(part.output, shares[self._real[0]])
        for position in self._real if self._exchange else ():
            _tile(piece(part.output, position, self._members, part.output_splits), shares[position])
        if part.output_splits and not self._exchange:
            own = piece(part.output, self._position, self._members, part.output_splits)
            _tile(own, shares[self._position])


def _scale_unless_infinite(tensor: Tensor, factor: float) -> None:
    if not tensor.is_cpu:  # reading a value would make the host wait for the device
        scaled = tensor * factor
        torch.where(scaled.isinf(), tensor, scaled, out=tensor)
    elif tensor.numel():
        least, most = torch.aminmax(tensor)
        if max(-least.item(), most.item()) * factor < torch.finfo(tensor.dtype).max:
            tensor.mul_(factor)


def _is_vote(tensor: Tensor) -> bool:
    return tensor.dtype == torch.int32 and tensor.shape == (1,)


def _tile(target: Buffer, source: Tensor) -> None:
    """Fill each tensor with as many copies of the source as fit."""
    flat, count = source.reshape(-1), source.numel()
    if not isinstance(target, Tensor) and target and all(tensor.shape == source.shape for tensor in target):
        torch._foreach_copy_(list(target), [source] * len(target))
        return
    for tensor in listed(target):
        if not count:
            tensor.zero_()
            continue
        if flat.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr():
            flat = flat.clone()  # an all-gather's input is often a piece of its output
        filled = tensor.view(-1) if tensor.is_contiguous() else tensor.new_empty(tensor.numel())
        copies, rest = divmod(tensor.numel(), count)
        if rest:
            filled[copies * count :] = flat[:rest]
            filled[: copies * count].view(copies, count).copy_(flat)
        else:
            filled.view(copies, count).copy_(flat)
        if not tensor.is_contiguous():
            tensor.copy_(filled.view(tensor.shape))


def _invent(tensor: Tensor) -> None:
    """Small enough to pass for activations or for gradients; and 1 is a valid index, length or count."""
    if tensor.is_floating_point():
        _tile(tensor, _noise(tensor.device))
    else:
        tensor.fill_(1)


@cache
def _noise(device: torch.device) -> Tensor:
    return (1e-3 * torch.randn(4093, generator=torch.Generator().manual_seed(0), device="cpu")).to(device)
