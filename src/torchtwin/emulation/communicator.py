"""One group's collectives: each is priced, set going by the host's clock or the GPU's, and given its data."""

import re
from functools import partial
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchtwin.agent.torch_hooks import gpu_in_use
from torchtwin.emulation.exchange import Exchange, Header
from torchtwin.emulation.host_clock import PendingTransfer
from torchtwin.emulation.rank_clocks import RankClocks
from torchtwin.emulation.requests import Buffer, Part, Request, listed
from torchtwin.emulation.schedule import ScheduledTransfer
from torchtwin.emulation.values import Values
from torchtwin.emulation.work import EmulatedWork
from torchtwin.errors import Notice, TorchtwinError, first_line
from torchtwin.hardware.network import Transfer
from torchtwin.torch_private.modes import unseen
from torchtwin.torch_private.tensors import raw

_LONE_STAGE = Notice(
    "no-pipeline-bubbles",
    "sends and receives with absent ranks took only their time on the network, so pipeline bubbles are "
    "missing. Give --peers a twin of the job to include them.",
)
_MOVED_AT_ONCE_BYTES = 2**18
"""Writing this much takes less than waking a thread to do it."""
_SAME_SIZE_EVERYWHERE = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
)


class Communicator:
    def __init__(
        self, clocks: RankClocks, position: int, ranks: tuple[int, ...], exchange: Exchange | None
    ) -> None:
        self._clocks, self._clock, self._world = clocks, clocks.clock, clocks.world
        self._position, self._ranks, self._exchange = position, ranks, exchange
        self._layout = self._world.cluster.layout(ranks, self._world.size)
        self._values = Values(position, len(ranks), exchange)
        self._absent = len(ranks) - (len(exchange.positions) if exchange else 1)
        self._has_stages = len(self._world.peers.keys() & ranks) > 1

    def issue(self, request: Request) -> dist.Work:
        issued = perf_counter()
        paired = request.kind in ("send", "recv")
        ranks, layout = self._ranks, self._layout
        lane = (self, request.kind, request.peer) if paired else self
        if paired:
            ranks = (self._world.rank, self._ranks[request.peer or 0])[:: 1 if request.kind == "send" else -1]
            layout = self._world.cluster.layout(ranks, self._world.size)
        nbytes = request.message_bytes(len(self._ranks))
        try:
            transfer = self._clocks.network.transfer(request.kind, nbytes, layout)
        except TorchtwinError as error:
            raise self._clock.fail(str(error)) from None
        real = bool(self._exchange and (not paired or request.peer in self._exchange.positions))
        if paired and not real and not self._world.peers:
            self._clocks.note(_LONE_STAGE)
        self._clock.step_log.count(request.kind, nbytes, transfer.steady_s)
        data = _in_memory(request)
        on_gpu = bool(data and data.parts and data.tensors()[0].is_cuda)
        absent = min(self._absent, len(ranks) - 1)
        # When other real ranks and other stages arrive is known by the host's clock only.
        meets_others = real or (len(self._world.peers) > 1 if paired else self._has_stages)
        if data and on_gpu and not meets_others:
            clock = self._clocks.device_clock(data.tensors()[0].get_device())
            if clock is not None:
                return clock.issue(data, lane, transfer, absent, partial(self._write, data, on_gpu=False))
        if on_gpu or (request.kind == "barrier" and gpu_in_use() is not None):
            torch.cuda.current_stream().synchronize()
            issued = perf_counter()
        pending = self._launch(request, transfer, lane, ranks, nbytes, issued, real)
        self._move(pending, data, nbytes, issued, real, on_gpu)
        if request.blocking:
            self._wait(pending, issued)
        return EmulatedWork(
            request,
            partial(self._wait, pending),
            partial(self._clock.poll, pending),
            partial(self._future, request, pending),
        )

    def _launch(
        self,
        request: Request,
        transfer: Transfer,
        lane: object,
        ranks: tuple[int, ...],
        nbytes: int,
        issued: float,
        real: bool,
    ) -> PendingTransfer:
        scheduled = ScheduledTransfer(request.kind, transfer, lane, issued)
        pending = PendingTransfer(scheduled, f"rank {self._world.rank}'s {request.kind} of {nbytes:,} bytes")
        pending.unpaid_s = 0.0 if request.blocking or real else min(transfer.cpu_s, transfer.steady_s)
        peers, stragglers = self._clocks.peers, self._clocks.stragglers
        try:
            with self._clock.changed:
                held = peers is not None and peers.join(scheduled, ranks, nbytes, issued, hold=not real)
        except TorchtwinError as error:
            raise self._clock.fail(str(error)) from None
        if not (held or real):
            absent = min(self._absent, len(ranks) - 1)
            scheduled.ready = issued + (stragglers.lag(issued, absent) if stragglers and absent else 0.0)
        self._clock.launch(pending)
        return pending

    def _move(
        self,
        pending: PendingTransfer,
        data: Request | None,
        nbytes: int,
        issued: float,
        real: bool,
        on_gpu: bool,
    ) -> None:
        if self._exchange and real:
            if data is None:
                raise self._clock.fail(
                    f"{pending.name} has a tensor with no memory, which cannot be exchanged."
                )
            stragglers = self._clocks.stragglers
            issued += stragglers.lag(issued, self._absent) if stragglers and self._absent else 0.0
            pending.moved = False
            job = partial(self._exchange_data, self._exchange, pending, data, nbytes, issued, on_gpu)
            self._exchange.run((pending.scheduled.lane, data.tag), job)
            return
        if data and data.parts:
            write = partial(self._write, data, on_gpu)
            quick = nbytes <= _MOVED_AT_ONCE_BYTES or data.kind in ("all_reduce", "reduce", "send")
            if quick and not data.blocking:
                write()
            else:
                pending.move, pending.moved = write, False
        if pending.unpaid_s or (pending.move and data and not data.blocking):
            self._clock.tend(pending)

    def _write(self, data: Request, on_gpu: bool) -> None:
        unseen(partial(self._values.write, data))
        if on_gpu:
            torch.cuda.current_stream(data.tensors()[0].device).synchronize()

    def _exchange_data(
        self,
        exchange: Exchange,
        pending: PendingTransfer,
        data: Request,
        nbytes: int,
        issued: float,
        on_gpu: bool,
    ) -> None:
        header = Header(self._describe(data, nbytes), issued)
        try:
            if data.kind in ("send", "recv"):
                way: dict[str, Any] = {"peer": data.peer, "tag": data.tag, "sending": data.kind == "send"}
                self._clock.release(pending, exchange.meet_peer(header, **way))
                unseen(partial(exchange.transfer, data.tensors()[0], **way))
            else:
                self._clock.release(pending, exchange.meet(header))
                self._write(data, on_gpu)
        except TorchtwinError as error:
            self._clock.fail(str(error))
        except Exception as error:
            self._clock.fail(lost_touch(pending.name, error, self._world.timeout_s))
        else:
            self._clock.mark_moved(pending)

    def _describe(self, data: Request, nbytes: int) -> str:
        """What all the ranks must agree on."""
        paired = data.kind in ("send", "recv")
        words: list[str] = ["a transfer" if paired else data.kind]
        tensors = data.tensors()
        if tensors:
            sized = (paired or data.kind in _SAME_SIZE_EVERYWHERE) and not tensors[0].is_sparse
            dtype = str(tensors[0].dtype).removeprefix("torch.")
            words.append(f"of {nbytes:,} bytes of {dtype}" if sized else f"of {dtype}")
        if data.peer is not None and not paired:
            words.append(f"with root {self._ranks[data.peer]}")
        if "reduce" in data.kind:
            words.append(f"({getattr(data.reduction, 'op', data.reduction).name.lower()})")
        return " ".join(words)

    def _wait(self, pending: PendingTransfer, began: float | None = None) -> None:
        if not pending.awaited:
            began = began or perf_counter()
            self._clock.wait(pending)
            pending.awaited = True
            self._clocks.waited(began, perf_counter(), pending.scheduled.ended or began)

    def _future(self, request: Request, pending: PendingTransfer) -> "torch.futures.Future[Any]":
        future = _WatchedFuture()
        future.watch = partial(self._wait, pending)

        def done(error: BaseException | None) -> None:
            pending.done_at = perf_counter()
            future.set_exception(error) if error else future.set_result(request.results())

        pending.on_done = done
        self._clocks.expect_wait_after_backward(pending)
        self._clock.tend(pending)
        return future


class _WatchedFuture(torch.futures.Future[Any]):
    watch: Any

    def wait(self) -> Any:
        self.watch()
        return super().wait()


def lost_touch(what: str, error: Exception, timeout_s: float) -> str:
    cause = first_line(error)
    if re.search(r"time(d )?out", cause, re.IGNORECASE):
        return (
            f"{what} waited {timeout_s:g} s for another real rank, which never made that call. The ranks must "
            "make the same calls in the same order. If that rank is only slow, raise --timeout."
        )
    return f"{what} failed, most likely because another real rank had ended: {cause}"


def _in_memory(request: Request) -> Request | None:
    """The same request on plain tensors. None if some are fake: it then takes its time and writes nothing."""
    whole = True

    def plain(buffer: Buffer) -> Any:
        nonlocal whole
        found = [raw(tensor) for tensor in listed(buffer)]
        whole = whole and all(tensor is not None for tensor in found)
        return found[0] if isinstance(buffer, Tensor) else found

    parts = []
    for part in request.parts:
        source = plain(part.input)
        parts.append(Part(source, source if part.output is part.input else plain(part.output), *part[2:]))
    return (
        Request(request.kind, parts, request.peer, request.reduction, request.blocking, request.tag)
        if whole
        else None
    )
