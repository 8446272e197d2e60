"""A call: an operator with its exact arguments and results, apart from which tensors those were.

A step makes the same call many times, so programs keep each distinct call once.
"""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Literal

from msgspec import Struct, structs

from torchtwin.ops.dtypes import item_bytes
from torchtwin.ops.schemas import positions

MAX_DIMENSIONS = 64


class TensorSpec(Struct, frozen=True, tag="tensor", omit_defaults=True, cache_hash=True):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None
    """None for a contiguous tensor, and where the source does not say."""
    device: str = "cpu"
    """The rank's own accelerator has no index ("cuda"), so that like ranks make the same calls."""
    layout: str = "strided"
    nnz: int = 0
    """Stored entries of a sparse tensor."""
    dense_dims: int = 0
    block: tuple[int, ...] = ()
    coalesced: bool = False
    conjugated: bool = False
    negated: bool = False
    pinned: bool = False
    parts: tuple[tuple[int, ...], ...] = ()
    """The shape of each tensor in a nested one, whose own `shape` is the count of all their elements."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_sparse(self) -> bool:
        return self.layout.startswith("sparse")

    @property
    def actual_strides(self) -> tuple[int, ...]:
        return contiguous_strides(self.shape) if self.strides is None else self.strides

    @property
    def nbytes(self) -> int:
        """Bytes of the distinct elements: a broadcast dimension counts once."""
        if self.strides is None and self.layout == "strided":
            return math.prod(self.shape) * item_bytes(self.dtype)
        if self.is_sparse:
            sparse_dims = len(self.shape) - self.dense_dims
            entry = math.prod(self.shape[sparse_dims:]) * math.prod(self.block) * item_bytes(self.dtype)
            return self.nnz * (entry + 8 * sparse_dims)
        sizes = zip(self.shape, self.actual_strides, strict=True)
        return math.prod(size if stride else min(size, 1) for size, stride in sizes) * item_bytes(self.dtype)

    @property
    def dense_bytes(self) -> int:
        """Of a copy of it, in which broadcast elements are repeated."""
        return self.nbytes if self.is_sparse else self.numel * item_bytes(self.dtype)

    @property
    def stored_elements(self) -> int:
        return self.nbytes // item_bytes(self.dtype) if self.is_sparse else self.numel

    @property
    def span_bytes(self) -> int:
        """Bytes from the first element to the last: the smallest storage that can hold it."""
        if self.is_sparse or not self.numel:
            return self.nbytes
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.actual_strides, strict=True))
        return (last + 1) * item_bytes(self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Handle(Struct, frozen=True, tag="handle"):
    """A collective under way or a device event, to wait for. It has an identity, as a tensor does."""


class Symbol(Struct, frozen=True, tag="symbol"):
    """A named PyTorch constant, such as Symbol("dtype", "float32") or Symbol("device", "cuda")."""

    kind: Literal["dtype", "device", "layout", "memory_format", "qscheme"]
    name: str


class Complex(Struct, frozen=True, tag="complex"):
    real: float
    imag: float


class Unknown(Struct, frozen=True, tag="unknown", omit_defaults=True):
    """A value that the twin does not hold: a trace lost it, it is the user's data, or it is an object."""

    kind: str = ""


Atom = None | bool | int | float | str | TensorSpec | Handle | Symbol | Complex | Unknown
Argument = Atom | tuple[Atom | tuple[Atom, ...], ...]

CollectiveKind = Literal[
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "send",
    "recv",
    "barrier",
]


class Collective(Struct, frozen=True, omit_defaults=True):
    """Communication, in one form whichever API or trace it came from. See `collective_call`."""

    kind: CollectiveKind
    group: int
    """An index into the rank's `groups`."""
    input_bytes: int
    output_bytes: int
    peer: int | None = None
    """The root, or the other end of a send or receive, as a position in the group."""
    reduction: str | None = None
    """In lower case: "sum", "avg", "max" and so on."""
    input_splits: tuple[int, ...] = ()
    """For an uneven all-to-all, the elements that go to each member."""
    output_splits: tuple[int, ...] = ()
    blocking: bool = False
    """Later work waits for it at once. Otherwise a WAIT on its handle says when."""

    @property
    def message_bytes(self) -> int:
        """Its size as nccl-tests counts it: the larger of the two buffers."""
        return max(self.input_bytes, self.output_bytes)


class Instruction(Struct, frozen=True, omit_defaults=True):
    """What a loop does for one element. twin/document.py lists the operations."""

    operation: str
    operands: tuple[int, ...] = ()
    """Earlier instructions of the loop."""
    constants: tuple[bool | int | float | str, ...] = ()


class Loop(Struct, frozen=True):
    """A loop nest that a compiler generated. Those of one kernel are fused."""

    kernel: int
    sizes: tuple[int, ...]
    reduced: int
    """How many of the last sizes a reduction runs over."""
    body: tuple[Instruction, ...]


class Call(Struct, frozen=True, omit_defaults=True, dict=True):
    name: str
    """With its namespace and without its overload: "aten::add"."""
    overload: str | None = None
    """"" is the default overload. None where the source does not say."""
    args: tuple[Argument, ...] = ()
    """Every argument in the order of the operator's schema, keyword-only ones and defaults included."""
    outputs: tuple[Argument, ...] = ()
    """One for each result in the schema. Empty where the source does not say."""
    writes: tuple[int, ...] = ()
    """Positions in `args` that the operator changes in place."""
    collective: Collective | None = None
    arguments_known: bool = True
    """False for a trace that was taken without shapes."""
    lengths: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """For each tensor that holds the lengths or offsets of packed sequences: its position in `args`, and those."""
    inside: tuple["Call", ...] = ()
    """What an operator with no entry was seen to call, if that was all of its work."""
    loops: tuple[Loop, ...] = ()
    """The work of a kernel that `torch.compile` generated."""

    @property
    def base_name(self) -> str:
        return self.name.rpartition("::")[2]

    @property
    def is_in_place(self) -> bool:
        return self.name[-1:] == "_" and self.name[-2:] != "__"

    @property
    def stem(self) -> str:
        """The name that an operator shares with its in-place form: "add" for aten::add_."""
        return self.base_name[:-1] if self.is_in_place else self.base_name

    @property
    def runs_as(self) -> tuple["Call", ...]:
        return (self,)

    @property
    def input_operands(self) -> list[TensorSpec | Handle]:
        return operands_in(self.args)

    @property
    def output_operands(self) -> list[TensorSpec | Handle]:
        return operands_in(self.outputs)

    @cached_property
    def input_tensors(self) -> list[TensorSpec]:
        return tensors_in(self.args)

    @cached_property
    def output_tensors(self) -> list[TensorSpec]:
        return tensors_in(self.outputs)

    def position(self, *names: str) -> int:
        """That of the first of these arguments that the operator has, or else one past the end."""
        known = positions(self.name, self.overload)
        for name in names:
            if name in known:
                return known[name]
        return len(self.args)

    def argument(self, *names: str) -> Argument:
        """None if the call lacks it: traces lose arguments, and schemas grow between PyTorch releases."""
        position = self.position(*names)
        return self.args[position] if position < len(self.args) else None

    def tensor(self, *names: str) -> TensorSpec | None:
        argument = self.argument(*names)
        return argument if isinstance(argument, TensorSpec) else None

    def tensors(self, *names: str) -> list[TensorSpec]:
        """Those of one argument, be it a list or a single tensor."""
        return tensors_in((self.argument(*names),))

    def integer(self, *names: str, default: int = 0) -> int:
        argument = self.argument(*names)
        return argument if isinstance(argument, int) else default

    def integers(self, *names: str) -> tuple[int, ...] | None:
        """Sizes, axes or flags, at most one for each dimension. None unless every one of them is known."""
        argument = self.argument(*names)
        items = argument if isinstance(argument, tuple) else (argument,)
        known = tuple(item for item in items if isinstance(item, int))
        return known if known and len(known) == len(items) <= MAX_DIMENSIONS else None

    def lengths_in(self, *names: str) -> tuple[int, ...] | None:
        """What a tensor of lengths or offsets held, if the twin has that."""
        return dict(self.lengths).get(self.position(*names))

    def symbol(self, kind: str) -> str | None:
        """The first argument that names a dtype, a device or the like."""
        for item in self.args:
            if type(item) is Symbol and item.kind == kind:
                return item.name
        return None

    def with_arguments(self, **values: Argument) -> "Call":
        changed = {self.position(name): value for name, value in values.items()}
        return structs.replace(self, args=tuple(changed.get(at, each) for at, each in enumerate(self.args)))

    def operand_range(self, position: int) -> range:
        """Which of the call's operands belong to one argument."""
        start = len(operands_in(self.args[:position]))
        return range(start, start + len(operands_in(self.args[position : position + 1])))


class Replaced(Call, frozen=True, kw_only=True):
    """A call that a pass has found to run in another way. It keeps its operands, and so its data flow."""

    by: tuple[Call, ...]
    """Empty if its work is now part of another op's."""
    backend: str | None = None
    """For attention, in the place of that which the operator names."""
    workspace_bytes: int = 0

    @property
    def runs_as(self) -> tuple[Call, ...]:
        return self.by


# Synchronisation is spelled as calls too. The stream that each acts on is that of its op.
WAIT = Call("c10d::wait", "", (Handle(),))
RECORD_EVENT = Call("cuda::record_event", "", (), (Handle(),))
STREAM_WAIT_EVENT = Call("cuda::stream_wait_event", "", (Handle(),))
SYNCHRONIZE_EVENT = Call("cuda::synchronize_event", "", (Handle(),))
SYNCHRONIZE_STREAM = Call("cuda::synchronize_stream", "")
SYNCHRONIZE_DEVICE = Call("cuda::synchronize_device", "")
EMPTY_CACHE = Call("cuda::synchronize_device", "empty_cache")
"""Giving memory back to the driver waits for the device."""
RECORD_STREAM = "aten::record_stream"


def collective_call(
    collective: Collective, inputs: Iterable[TensorSpec] = (), outputs: Iterable[TensorSpec] = ()
) -> Call:
    """`c10d::KIND(inputs, outputs) -> handle`. One that works in place lists its tensors on both sides."""
    args = (tuple(inputs), tuple(outputs))
    return Call(f"c10d::{collective.kind}", "", args, (Handle(),), writes=(1,), collective=collective)


def tensor_spec(
    dtype: str, shape: Iterable[int], strides: Iterable[int] | None = None, device: str = "cpu"
) -> TensorSpec:
    """A dense tensor, with contiguous strides left out so that equal tensors compare equal."""
    shape = tuple(shape)
    given = None if strides is None else tuple(strides)
    return TensorSpec(dtype, shape, None if given == contiguous_strides(shape) else given, device)


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= max(size, 1)
    return tuple(reversed(strides))


def operands_in(arguments: Iterable[Argument]) -> list[TensorSpec | Handle]:
    """The tensors and handles among some arguments, in the order in which ops list their identities."""
    found: list[TensorSpec | Handle] = []
    for argument in arguments:
        if type(argument) is TensorSpec or type(argument) is Handle:
            found.append(argument)
        elif isinstance(argument, tuple):
            found += operands_in(argument)
    return found


def tensors_in(arguments: Iterable[Argument]) -> list[TensorSpec]:
    found = []
    for argument in arguments:
        if type(argument) is TensorSpec:
            found.append(argument)
        elif isinstance(argument, tuple):
            found += tensors_in(argument)
    return found


def map_atoms(arguments: tuple[Argument, ...], change: Callable[[Atom], Atom]) -> tuple[Argument, ...]:
    return tuple(map_atoms(item, change) if isinstance(item, tuple) else change(item) for item in arguments)  # type: ignore[misc]
