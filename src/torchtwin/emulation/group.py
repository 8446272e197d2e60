"""The process group that a script gets in place of NCCL's or gloo's.

It has no backend behind it. So an operation that a later PyTorch adds raises, and cannot succeed untimed.
"""

# The methods take every form in which PyTorch calls them, which its own annotations do not all list.
# mypy: disable-error-code="override,assignment"

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchtwin.emulation.requests import Part, Request
from torchtwin.emulation.work import JoinedWork
from torchtwin.ops import CollectiveKind

Tensors = list[Tensor]


class EmulatedGroup(dist.ProcessGroup):
    """PyTorch calls these methods from Python and from C++, under the names of several releases."""

    def __init__(self, position: int, size: int, name: str, issue: Callable[[Request], dist.Work]) -> None:
        super().__init__(position, size)  # type: ignore[call-arg]
        self._name, self._description, self._submit = name, "", issue
        self._issued = 0
        self._coalesced: list[dist.Work] | None = None

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None, **named: Any) -> dist.Work:
        return self._call("all_reduce", _in_place(tensors), opts or named.get("op"))

    def reduce(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        return self._call("reduce", _in_place(tensors), opts)

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = None, **named: Any) -> dist.Work:
        return self._call("broadcast", _in_place(tensors), named.get("root", opts))

    def allgather(self, outputs: Any, inputs: Tensors | Tensor, opts: Any = None) -> dist.Work:
        pairs = [(inputs, outputs)] if isinstance(inputs, Tensor) else zip(inputs, outputs, strict=True)
        return self._call("all_gather", [self._checked(whole, share) for share, whole in pairs], opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self.allgather([output], [input], opts)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> dist.Work:
        return self.allgather([list(column) for column in zip(*outputs, strict=True)], inputs, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: Any, opts: Any = None) -> dist.Work:
        pairs = zip(inputs, outputs, strict=True)
        parts = [Part(*reversed(self._checked(whole, share)[:2])) for whole, share in pairs]
        return self._call("reduce_scatter", parts, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter([output], [input], opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any = None,
    ) -> dist.Work:
        # PyTorch's own groups take any sequence of integers, such as NumPy's or a tensor.
        input_splits, output_splits = (list(map(int, each)) for each in (input_splits, output_splits))
        for tensor, splits in ((input, input_splits), (output, output_splits)):
            rows = len(tensor)
            if (len(splits), sum(splits)) != (self.size(), rows) if splits else rows % self.size():
                raise ValueError(f"{rows} rows do not split {splits or 'evenly'} among {self.size()} ranks")
        return self._call("all_to_all", [Part(input, output, input_splits, output_splits)], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        self._check_count(outputs)
        self._check_count(inputs)
        return self._call("all_to_all", [Part(inputs, outputs)], opts)

    def gather(self, outputs: list[Any], inputs: Tensors, opts: Any = None) -> dist.Work:
        return self._call(
            "gather", [self._checked(outputs[0], inputs[0]) if outputs else Part(inputs[0], ())], opts
        )

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self.gather([output] if output.numel() else [], [input], opts)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> dist.Work:
        if inputs:
            self._check_count(inputs[0])
        return self._call("scatter", [Part(inputs[0] if inputs else (), outputs[0])], opts)

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> dist.Work:
        return self._issue(Request("send", [Part(tensors[0], ())], peer, tag=tag))

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> dist.Work:
        return self._issue(Request("recv", [Part((), tensors[0])], peer, tag=tag))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> dist.Work:
        return self.recv(tensors, (self.rank() - 1) % self.size(), tag)

    def barrier(self, opts: Any = None, **_: Any) -> dist.Work:
        return self._call("barrier", [], opts)

    def monitored_barrier(self, *_: Any, **__: Any) -> None:
        self.barrier().wait()

    allreduce_coalesced = allreduce
    _allgather_base = all_gather_single
    all_gather_single_coalesced = allgather_into_tensor_coalesced = allgather
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = reduce_scatter
    gather_into_tensor = gather_single
    alltoall_base = all_to_all_single

    def _start_coalescing(self, device: torch.device) -> None:
        """Operations are still issued one by one, and the work at the end stands for them all."""
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        works, self._coalesced = self._coalesced or [], None
        return JoinedWork(works)

    def _get_sequence_number_for_group(self) -> int:
        return self._issued

    def _get_backend(self, device: torch.device) -> "_NoBackend":
        return _NoBackend()

    def getBackendName(self) -> str:
        # Under the name of a real backend, DDP would look for that backend.
        return "torchtwin"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), *([torch.device("cuda")] if torch.cuda.is_available() else [])]

    def _issue(self, request: Request) -> dist.Work:
        work = self._submit(request)
        self._issued += 1
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _call(self, kind: CollectiveKind, parts: list[Part], opts: Any) -> dist.Work:
        root = opts if isinstance(opts, int) else getattr(opts, "rootRank", None)
        if root is None and kind in ("broadcast", "reduce", "gather", "scatter"):
            root = 0
        is_reduction = isinstance(opts, dist.ReduceOp | dist.ReduceOp.RedOpType)
        reduction = opts if is_reduction else getattr(opts, "reduceOp", dist.ReduceOp.SUM)
        return self._issue(Request(kind, parts, root, reduction, not getattr(opts, "asyncOp", True)))

    def _checked(self, whole: Tensor | Tensors, share: Tensor) -> Part:
        """What the real backends would refuse, so that a script written for another world size fails here too."""
        if not isinstance(whole, Tensor):
            self._check_count(whole)
        elif whole.numel() != share.numel() * self.size():
            raise ValueError(
                f"a tensor of {whole.numel()} elements is not {self.size()} ranks' shares of {share.numel()}"
            )
        return Part(share, whole)

    def _check_count(self, tensors: Tensors) -> None:
        if len(tensors) != self.size():
            raise ValueError(f"a list of {len(tensors)} tensors was given for a group of {self.size()} ranks")


class _NoBackend:
    """For code that asks what a group's backend can do before it goes round the group."""

    supports_coalescing = supports_splitting = supports_shrinking = supports_time_estimate = False

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False


def _in_place(tensors: Tensors | Tensor) -> list[Part]:
    return [Part(tensor, tensor) for tensor in ([tensors] if isinstance(tensors, Tensor) else tensors)]
