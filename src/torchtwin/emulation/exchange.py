"""Real data between the real members of one group, over gloo on this machine."""

import queue
import threading
from collections.abc import Callable, Hashable
from datetime import timedelta
from typing import Any, NamedTuple

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from torchtwin.errors import TorchtwinError
from torchtwin.torch_private import distributed

_HEADER_BYTES = 256
_PIECES_TAG = 2**30


class Header(NamedTuple):
    """Sent before the data, because gloo aborts or hangs where ranks disagree."""

    call: str
    issued: float
    """By `perf_counter`, which the processes of a machine share."""


class Exchange:
    """Its operations block, so they run on threads of their own, one for each lane: see `run`."""

    def __init__(
        self, store: distributed.Store, ranks: dict[int, int], position: int, timeout_s: float
    ) -> None:
        """`ranks` gives the global rank at each real position of the group."""
        self.positions = tuple(sorted(ranks))
        self._ranks, self._position = ranks, position
        self._timeout = timedelta(seconds=timeout_s)
        self._gloo = distributed.local_gloo(store, self._index(position), len(ranks), self._timeout)
        self._lanes: dict[Hashable, queue.SimpleQueue[Callable[[], None]]] = {}

    def run(self, lane: Hashable, job: Callable[[], None]) -> None:
        if lane not in self._lanes:
            self._lanes[lane] = queue.SimpleQueue()
            threading.Thread(target=_serve, args=(self._lanes[lane],), daemon=True).start()
        self._lanes[lane].put(job)

    def meet(self, header: Header) -> float:
        """Wait for the other real members to make the same call, and say when the last one did."""
        theirs = [torch.empty(_HEADER_BYTES, dtype=torch.uint8) for _ in self.positions]
        self._gloo.allgather([theirs], [_encode(header)]).wait()
        return self._agreed(dict(zip(self.positions, map(_decode, theirs), strict=True)))

    def meet_peer(self, header: Header, peer: int, tag: int, *, sending: bool) -> float:
        theirs = torch.empty(_HEADER_BYTES, dtype=torch.uint8)
        # Each direction of each tag has a pair of channels, one for either end's header.
        out, back = (3 * tag + 1, 3 * tag + 2) if sending else (3 * tag + 2, 3 * tag + 1)
        self._finish(self._post("send", _encode(header), peer, out), self._post("recv", theirs, peer, back))
        return self._agreed({self._position: header, peer: _decode(theirs)})

    def transfer(self, tensor: Tensor, peer: int, tag: int, *, sending: bool) -> None:
        staged = tensor.cpu().contiguous()
        self._finish(self._post("send" if sending else "recv", staged, peer, 3 * tag))
        if not sending:
            tensor.copy_(staged)

    def all_reduce(self, tensor: Tensor, reduction: Any) -> None:
        staged = tensor.cpu() if tensor.is_sparse else tensor.cpu().contiguous()
        options: Any = dist.AllreduceOptions()
        averaging = reduction == dist.ReduceOp.AVG
        summing = averaging or reduction == dist.ReduceOp.PREMUL_SUM
        options.reduceOp = dist.ReduceOp.SUM if summing else reduction
        self._gloo.allreduce([staged], options).wait()
        if summing:
            staged = staged / len(self.positions)
        if staged is not tensor:
            tensor.copy_(staged)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        staged = _as_bytes(tensor)
        options = dist.BroadcastOptions()
        options.rootRank = self._index(root)
        self._gloo.broadcast([staged], options).wait()
        if tensor.numel():
            tensor.copy_(staged.view(tensor.dtype).view(tensor.shape))

    def all_gather(self, tensor: Tensor) -> dict[int, Tensor]:
        return self.all_to_all(dict.fromkeys(self.positions, tensor))

    def all_to_all(self, shares: dict[int, Tensor]) -> dict[int, Tensor]:
        """What each real member had for this one. The pieces may differ in size."""
        own = shares[self._position]
        others = [position for position in self.positions if position != self._position]
        sizes = self._swap({at: torch.tensor([shares[at].nbytes]) for at in others}, dict.fromkeys(others, 8))
        expected = {position: int(size.view(torch.int64)) for position, size in sizes.items()}
        received = self._swap({position: shares[position] for position in others}, expected)
        pieces = {
            at: data.view(own.dtype) if len(data) else own.new_empty(0) for at, data in received.items()
        }
        return {self._position: own.clone(), **{at: data.to(own.device) for at, data in pieces.items()}}

    def _swap(self, outgoing: dict[int, Tensor], incoming_bytes: dict[int, int]) -> dict[int, Tensor]:
        incoming = {at: torch.empty(nbytes, dtype=torch.uint8) for at, nbytes in incoming_bytes.items()}
        self._finish(
            *(self._post("send", _as_bytes(data), at, _PIECES_TAG) for at, data in outgoing.items()),
            *(self._post("recv", data, at, _PIECES_TAG) for at, data in incoming.items()),
        )
        return incoming

    def _post(self, direction: str, tensor: Tensor, peer: int, tag: int) -> Any:
        return getattr(self._gloo, direction)([tensor], self._index(peer), tag % 2**31)

    def _finish(self, *works: Any) -> None:
        for work in works:
            work.wait(self._timeout)

    def _index(self, position: int) -> int:
        return self.positions.index(position)

    def _agreed(self, headers: dict[int, Header]) -> float:
        if len({header.call for header in headers.values()}) > 1:
            calls = (f"rank {self._ranks[at]} called {headers[at].call}" for at in sorted(headers))
            raise TorchtwinError(
                f"mismatched collectives: {', but '.join(calls)}. The ranks of a group must make the same "
                "calls in the same order."
            )
        return max(header.issued for header in headers.values())


def _serve(jobs: "queue.SimpleQueue[Callable[[], None]]") -> None:
    while True:
        jobs.get()()


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.cpu().contiguous().view(-1)
    return flat.view(torch.uint8) if flat.numel() else torch.empty(0, dtype=torch.uint8)


def _encode(header: Header) -> Tensor:
    text = msgspec.json.encode(header._replace(call=header.call[:200])).ljust(_HEADER_BYTES)
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


def _decode(tensor: Tensor) -> Header:
    return msgspec.json.decode(tensor.numpy().tobytes(), type=Header)
