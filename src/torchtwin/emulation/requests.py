"""A collective as the script asked for it, in one form for all of torch.distributed's spellings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from torchtwin.ops import CollectiveKind

Buffer = Tensor | Sequence[Tensor]
"""Where it has a piece for each member: a list of them, or one tensor that holds them in order."""


class Part(NamedTuple):
    """A coalesced collective has several. One that works in place has the same tensor on both sides."""

    input: Buffer
    output: Buffer
    input_splits: Sequence[int] = ()
    """Rows for each member, where they are uneven."""
    output_splits: Sequence[int] = ()


@dataclass(slots=True)
class Request:
    kind: CollectiveKind
    parts: list[Part]
    peer: int | None = None
    """The root or the other end, as a position in the group."""
    reduction: Any = None
    blocking: bool = False
    tag: int = 0

    def tensors(self) -> list[Tensor]:
        return [tensor for part in self.parts for buffer in part[:2] for tensor in listed(buffer)]

    def results(self) -> list[Tensor]:
        return [tensor for part in self.parts for tensor in listed(part.output)]

    def message_bytes(self, members: int) -> int:
        """As nccl-tests counts it."""
        if self.kind in ("gather", "scatter"):
            return members * sum(_bytes(p.input if self.kind == "gather" else p.output) for p in self.parts)
        return sum(max(_bytes(part.input), _bytes(part.output)) for part in self.parts)


def listed(buffer: Buffer) -> Sequence[Tensor]:
    return (buffer,) if isinstance(buffer, Tensor) else buffer


def piece(buffer: Buffer, position: int, members: int, splits: Sequence[int] = ()) -> Tensor:
    """One member's piece."""
    if not isinstance(buffer, Tensor):
        return buffer[position]
    if splits:
        return buffer.narrow(0, sum(splits[:position]), splits[position])
    if buffer.dim() and buffer.shape[0] % members == 0:
        rows = buffer.shape[0] // members
        return buffer.narrow(0, position * rows, rows)
    return buffer.view(members, -1)[position]


def _bytes(buffer: Buffer) -> int:
    if not isinstance(buffer, Tensor):
        return sum(map(_bytes, buffer))
    if buffer.is_sparse:
        return _bytes(buffer._values()) + _bytes(buffer._indices())
    return buffer.numel() * buffer.element_size()
