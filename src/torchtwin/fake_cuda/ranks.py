"""One rank of a job whose collectives take no time. Ranks run one after another, never together."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from torchtwin.emulation import objects
from torchtwin.emulation.group import EmulatedGroup
from torchtwin.emulation.requests import Request, listed
from torchtwin.emulation.values import Values
from torchtwin.emulation.work import EmulatedWork
from torchtwin.fake_cuda.notices import Notices, Unsupported
from torchtwin.fake_cuda.operations import map_tensors
from torchtwin.fake_cuda.placement import (
    Knowledge,
    fills_its_storage,
    is_dense,
    knowledge_of,
    own_block,
    plain,
)
from torchtwin.fake_cuda.rank_setup import RankSetup, SentMessages
from torchtwin.ops import TensorSpec
from torchtwin.patches import Patches, returning
from torchtwin.torch_private import distributed, pipelining
from torchtwin.torch_private.modes import unseen
from torchtwin.twin import Group

_LARGEST_MOVED_BYTES = 2**22


class Listener(Protocol):
    def issued(self, group: dist.ProcessGroup, request: Request, ticket: object) -> None: ...

    def awaited(self, ticket: object) -> None: ...


class FakeRank:
    """From now until `patches` are undone, the process groups that this process makes are fake."""

    def __init__(self, setup: RankSetup, notices: Notices, patches: Patches) -> None:
        self.setup = setup
        self.listener: Listener | None = None
        self.groups: list[Group] = []
        """All that the script made, whether or not this rank is in them."""
        self.sent: SentMessages = {}
        self._received: Counter[str] = Counter()
        self._echoes: dict[object, bytes | None] = {}
        self._stage_outputs: list[TensorSpec] = []
        for owner in (dist, c10d):
            patches.set(owner, "is_nccl_available", returning(True))
        distributed.replace_groups(patches, self._make_group, setup.rank, setup.world_size)
        objects.stand_in_for_sources(patches, (*setup.earlier, setup.rank), notices.note)
        pipelining.watch_stage_outputs(patches, partial(setattr, self, "_stage_outputs"))
        pipelining.answer_for_absent_stages(
            patches, lambda rank: rank not in setup.earlier, self._inputs_from
        )
        patches.wrap(c10d, "_new_process_group_helper", self._listing_groups)

    def _listing_groups(self, make: Callable[..., Any]) -> Callable[..., Any]:
        def listing(size: int, position: int, ranks: list[int], *args: Any, **named: Any) -> Any:
            setup = self.setup
            if not dist.is_initialized() and (position, size) != (setup.rank, setup.world_size):
                raise Unsupported(
                    f"the script asks to be rank {position} of {size}, but is recorded as rank {setup.rank} of "
                    f"{setup.world_size}. Give --world-size {size}, and let the script read RANK."
                )
            name = named["group_name"] if "group_name" in named else args[2]
            self.groups.append(Group(tuple(ranks or range(size)), str(name), str(args[0])))
            return make(size, position, ranks, *args, **named)

        return listing

    def _make_group(self, position: int, ranks: tuple[int, ...], name: str) -> EmulatedGroup:
        values = Values(position, len(ranks), None)

        def issue(request: Request) -> dist.Work:
            ticket = object()
            if self.listener:
                self.listener.issued(group, request, ticket)
            unseen(partial(self._move, request, ranks, values))
            wait = partial(self._wait, ticket)
            return EmulatedWork(request, wait, returning(True), partial(_finished, request))

        group = EmulatedGroup(position, len(ranks), name, issue)
        return group

    def _wait(self, ticket: object) -> None:
        if self.listener:
            self.listener.awaited(ticket)

    def _move(self, request: Request, ranks: tuple[int, ...], values: Values) -> None:
        if self._post(request, ranks):
            return
        for part in request.parts:
            inputs, outputs = map(_plain_tensors, part[:2])
            knowledge = max(map(knowledge_of, inputs), default=Knowledge.INVENTED)
            is_small = all(is_dense(t) and t.numel() * t.itemsize <= _LARGEST_MOVED_BYTES for t in outputs)
            if knowledge is Knowledge.NONE or not is_small or _is_activation(request, outputs):
                knowledge = Knowledge.NONE
            else:
                source, target = map_tensors((part.input, part.output), _alias)
                aliases = part._replace(input=source, output=target)
                values.write(Request(request.kind, [aliases], request.peer, request.reduction))
            for tensor in outputs:
                if knowledge > knowledge_of(tensor) or fills_its_storage(tensor):
                    own_block(tensor).knowledge = knowledge

    def _post(self, request: Request, ranks: tuple[int, ...]) -> bool:
        """Small messages, such as pickled objects, are kept for the ranks that run later. True if one came."""
        if request.kind not in ("send", "recv", "broadcast"):
            return False
        tensor, own, peer = _plain_tensors(request.tensors())[0], self.setup.rank, ranks[request.peer or 0]
        is_sender = request.kind == "send" or (request.kind == "broadcast" and peer == own)
        receivers = ranks if request.kind == "broadcast" else peer if is_sender else own
        address = f"{own if is_sender else peer} to {receivers}"
        is_small = is_dense(tensor) and tensor.numel() * tensor.itemsize <= _LARGEST_MOVED_BYTES
        if is_sender:
            is_kept = is_small and knowledge_of(tensor) is Knowledge.EXACT and not tensor.is_floating_point()
            self.sent.setdefault(address, []).append(_bytes_of(tensor) if is_kept else None)
            if is_kept and request.kind == "send":
                self._echoes[tensor.dtype, tensor.shape] = self.sent[address][-1]
            return False
        messages, number = self.setup.messages.get(address, []), self._received[address]
        self._received[address] += 1
        # A rank that has not run yet is taken to answer as this one spoke, which settles a vote.
        echo = self._echoes.get((tensor.dtype, tensor.shape)) if request.kind == "recv" else None
        message = messages[number] if number < len(messages) else echo
        if not message or len(message) != tensor.numel() * tensor.itemsize:
            return False
        plain(tensor).copy_(torch.frombuffer(bytearray(message), dtype=tensor.dtype).view(tensor.shape))
        if fills_its_storage(tensor):
            own_block(tensor).knowledge = Knowledge.EXACT
        return True

    def _inputs_from(self, sender: int) -> list[TensorSpec]:
        """A stage that has not run yet is taken to give what this one gave."""
        if not self._stage_outputs:
            raise Unsupported(
                f"the stage on rank {self.setup.rank} asks rank {sender}, which has not run, for the shapes of "
                "its inputs. Give PipelineStage input_args and output_args."
            )
        return self._stage_outputs


def _finished(request: Request) -> "torch.futures.Future[Any]":
    future = torch.futures.Future[Any]()
    future.set_result(request.results())
    return future


def _plain_tensors(buffer: Any) -> list[Tensor]:
    """The result of a functional collective may be passed on still wrapped."""
    return [getattr(tensor, "elem", tensor) for tensor in listed(buffer)]


def _alias(tensor: Tensor) -> Tensor:
    return plain(_plain_tensors(tensor)[0]).data


def _is_activation(request: Request, outputs: list[Tensor]) -> bool:
    return request.kind in ("recv", "scatter") and any(
        t.is_floating_point() and t.numel() > 1 for t in outputs
    )


def _bytes_of(tensor: Tensor) -> bytes:
    return plain(tensor).reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
