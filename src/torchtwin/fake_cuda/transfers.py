"""Which operators move data between the host and the device, or make the host wait."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from torch import Tensor

from torchtwin.fake_cuda.operations import Operation
from torchtwin.fake_cuda.placement import index_of, is_pinned
from torchtwin.fake_cuda.shape_only import is_mask
from torchtwin.ops import Wait, operator_named
from torchtwin.torch_private.operators import schema_of


class Transfer(NamedTuple):
    kind: Literal["upload", "download", "sync"]
    nbytes: int = 0
    pinned: bool = False
    """Of the host's side."""
    non_blocking: bool = False
    operator: str = ""
    """Such as "aten::_to_copy", or a function such as "torch.cuda.synchronize"."""

    @property
    def blocks(self) -> bool:
        """Whether the host waits for all the work that is queued on the stream."""
        return not self.non_blocking or (self.kind == "download" and not self.pinned)


def transfers_in(operation: Operation) -> Iterator[Transfer]:
    name, args, operator = operation.name, operation.args, schema_of(operation.operator).name
    non_blocking = bool(operation.argument("non_blocking"))
    if name == "_to_copy":
        if _on_host(args[0]) != (operation.index is None) and not args[0].is_meta:
            kind: Literal["upload", "download"] = "upload" if _on_host(args[0]) else "download"
            pinned = is_pinned(args[0]) if kind == "upload" else non_blocking
            yield Transfer(kind, _bytes(args[0]), pinned, non_blocking, operator)
    elif name in ("copy_", "_foreach_copy_"):
        for target, source in [args[:2]] if name == "copy_" else zip(*args[:2], strict=True):
            if _on_host(source) != _on_host(target):
                kind, host = ("upload", source) if _on_host(source) else ("download", target)
                yield Transfer(kind, _bytes(target), is_pinned(host), non_blocking, operator)
    elif operation.index is None:
        return
    elif (wait := operator_named(operator).waits_for) is Wait.VALUE:
        yield Transfer("download", args[0].itemsize, operator=operator)
    elif wait in (Wait.CONDITION, Wait.SHAPE, Wait.LIBRARY) and operation.argument("output_size") is None:
        yield Transfer("sync", operator=operator)
    elif wait is Wait.INDICES:
        yield from _indexing(operation, operator)


def _indexing(operation: Operation, operator: str) -> Iterator[Transfer]:
    indices = [index for index in operation.args[1] if index is not None]
    value = operation.argument("values")
    # One mask and one number from the host make a masked_fill.
    fills = len(indices) == 1 and value is not None and _on_host(value) and value.numel() == 1
    for index in indices:
        if _on_host(index):
            yield Transfer("upload", _bytes(index), is_pinned(index), operator=operator)
        elif is_mask(index) and not fills:
            yield Transfer("sync", operator=operator)


def _on_host(tensor: Tensor) -> bool:
    return index_of(tensor) is None


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize
