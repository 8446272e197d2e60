"""The table of operators: what an entry holds, and how a call finds its own."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Protocol

from torchtwin.ops.calls import Argument, Call, TensorSpec, tensors_in
from torchtwin.ops.kernels import Access, Cuda, KernelShape, StreamingKernel
from torchtwin.ops.schemas import declare, overloads
from torchtwin.ops.steering import ControlRule


class Family(StrEnum):
    VIEW = "view"
    BOOKKEEPING = "bookkeeping"
    """Allocations and questions about a tensor, which touch none of its elements."""
    SYNCHRONIZATION = "synchronization"
    COMMUNICATION = "communication"
    GEMM = "gemm"
    CONVOLUTION = "convolution"
    ATTENTION = "attention"
    LINALG = "linalg"
    """Factorisations, solvers, distances and Fourier transforms."""
    NORMALIZATION = "normalization"
    BATCH_NORM = "batch_norm"
    SOFTMAX = "softmax"
    REDUCTION = "reduction"
    SCAN = "scan"
    SORT = "sort"
    POOLING = "pooling"
    ELEMENTWISE = "elementwise"
    FILL = "fill"
    FOREACH = "foreach"
    FUSED_OPTIMIZER = "fused_optimizer"
    GATHER = "gather"
    SCATTER = "scatter"
    COPY = "copy"
    TRITON = "triton"
    """A Triton kernel that multiplies no tiles."""
    CUSTOM = "custom"
    """It has no entry, but is known by the operators that it called."""
    OTHER = "other"


IDLE_FAMILIES = frozenset({Family.VIEW, Family.BOOKKEEPING, Family.SYNCHRONIZATION})
"""Those that launch no kernel."""
MULTIPLYING_FAMILIES = frozenset({Family.GEMM, Family.CONVOLUTION, Family.ATTENTION})


class Wait(StrEnum):
    VALUE = "value"
    CONDITION = "condition"
    SHAPE = "shape"
    """The size of a result, which depends on values."""
    INDICES = "indices"
    """The positions that a mask marks, or an index that is on the host."""
    COPY = "copy"
    LIBRARY = "library"
    """A count or a status that the operator reads for itself."""


class Traffic(NamedTuple):
    read: int
    written: int


class Geometry(Protocol):
    """The sizes of a GEMM, a convolution or an attention, whichever backend's operator it came as."""

    @property
    def flops(self) -> int:
        """Where its work depends on values that the twin lacks, the least."""

    @property
    def uncounted_flops(self) -> int:
        """The most that those values could add."""

    @property
    def result_bytes(self) -> int: ...

    def kernels(self, call: Call, cuda: Cuda) -> list[KernelShape]: ...


class Equivalent(NamedTuple):
    """What a replay runs where the operator is missing."""

    function: str
    """In `replayer.runtime.equivalents`. It takes the operator's own arguments."""
    runs_as: str
    home: Literal["cpu", "cuda", "rocm", "gpu", "fbgemm"] | None = None
    """Where the operator itself runs. None: wherever it does not fail."""
    arguments: Callable[[Call], tuple[str, dict[str, Argument]]] | None = None
    """For a function that serves several operators: the names of the arguments that it takes in the place of all
    of them, with "|" between synonyms or "*" for all, and keywords that are worked out from the call."""


def total_bytes(specs: list[TensorSpec]) -> int:
    return sum([spec.nbytes for spec in specs])


def largest_input(call: Call) -> int:
    return max((spec.dense_bytes for spec in call.input_tensors), default=0)


def destinations(call: Call) -> list[TensorSpec]:
    written = call.writes or ((0,) if call.is_in_place else ())
    return tensors_in(call.args[position] for position in written if position < len(call.args))


def geometry(call: Call) -> Geometry | None:
    if (rule := operator_of(call).geometry) is None:
        return None
    if "geometry" not in (known := call.__dict__):  # FLOPs, bytes and kernels all start from it.
        known["geometry"] = rule(call)
    shape: Geometry | None = known["geometry"]
    return shape


def written_bytes(call: Call) -> int:
    known = call.output_tensors or destinations(call)
    if known:
        return total_bytes(known)
    entry = operator_of(call)
    if entry.geometry is None:
        return entry.result_bytes(call)
    return shape.result_bytes if (shape := geometry(call)) else 0


def each_once(call: Call) -> Traffic:
    """It reads its inputs and writes its results."""
    read = total_bytes(call.input_tensors)
    if call.writes and "out" in (call.overload or ""):
        read -= total_bytes(destinations(call))
    return Traffic(read, written_bytes(call))


def by_bytes(call: Call, moved: Traffic) -> list[StreamingKernel]:
    return [StreamingKernel(Access.CONTIGUOUS, sum(moved) / 8, *moved, operator_of(call).instructions or 4)]


def always(call: Call) -> bool:
    return True


@dataclass(frozen=True)
class Operator:
    """All that is known of an operator. Its rules read a call's arguments by name, and must bear their loss.

    The defaults are those of an operator that multiplies nothing, is priced by its bytes, and is reported as not
    modelled.
    """

    family: Family = Family.OTHER
    geometry: Callable[[Call], Geometry | None] | None = None
    """It gives the FLOPs and the kernels of an operator that multiplies. None where the shapes are lost."""
    opaque: bool = False
    """It may do any work at all."""
    lengths: tuple[str, ...] = ()
    """The arguments that hold lengths or offsets, whose values its geometry needs."""
    only_total: bool = False
    """It needs only the last offset. The others would make every layer's call, and every rank's, a distinct one."""
    summed: bool = False
    """It needs only their sum."""
    traffic: Callable[[Call], Traffic] = each_once
    """The least that it must read and write."""
    result_bytes: Callable[[Call], int] = largest_input
    """For a trace that leaves the results out."""
    kernels: Callable[[Call, Traffic], list[StreamingKernel]] = by_bytes
    """Where it has no geometry."""
    instructions: int = 0
    """For one element, if there are many more than for an addition."""
    scratch_bytes: Callable[[Call], int] | None = None
    """What it allocates and frees again while it runs."""
    waits_for: Wait | None = None
    """What the host needs from the GPU before it can go on."""
    waits_if: Callable[[Call], bool] = always
    controls: ControlRule | None = None
    """The operands whose values steer it."""
    equivalent: Equivalent | None = None
    variant: Callable[[Call], "Operator | None"] | None = None
    """For a name that does quite different work with some arguments."""

    def define(self, names: str, arguments: str = "", **differences: Any) -> None:
        """Enter operators that are like this one. A name with no namespace stands for its in-place form too.

        `arguments` names those of an operator that ATen does not have.
        """
        _USUAL.setdefault(self.family, self)
        entry = replace(self, **differences) if differences else self
        for name in names.split():
            if TABLE.setdefault(name, entry) is not entry:
                raise ValueError(f"{name} has two entries")
            if arguments:
                declare(name, arguments)

    def define_matching(self, pattern: str, **differences: Any) -> None:
        """The same, for all names that begin like this and have no entry of their own.

        A pattern with no namespace is for PyTorch's own operators.
        """
        _PATTERNS.append((pattern, replace(self, **differences)))


UNPRICED = Operator()
UNKNOWN_OPERATOR = Operator(opaque=True)
LOOKED_INSIDE = "torchtwin::looked_inside"
TABLE: dict[str, Operator] = {}
_USUAL: dict[Family, Operator] = {}
_PATTERNS: list[tuple[str, Operator]] = []
_PLAIN_WORK = (Family.NORMALIZATION, Family.BATCH_NORM, Family.SOFTMAX, Family.ELEMENTWISE)
_PYTORCH = ("", "aten", "prims", "quantized", "_quantized", "mkldnn", "inductor", "fsdp")


def operator_of(call: Call) -> Operator:
    entry = operator_named(call.name)
    if call.inside and entry.opaque:
        return TABLE[LOOKED_INSIDE]
    return (entry.variant(call) or entry) if entry.variant else entry


@lru_cache(maxsize=4096)
def operator_named(name: str) -> Operator:
    namespace, _, base = name.rpartition("::")
    if namespace and (found := TABLE.get(name) or TABLE.get(f"{namespace}::*")):
        return found
    plain, is_pytorch = base.removesuffix("_"), namespace in _PYTORCH
    schemas = overloads(f"aten::{base}") + overloads(f"aten::{plain}")
    # A library's "gelu" does what ATen's does, though it need not take the same values. Its "linear" or "select"
    # could be anything.
    if (found := TABLE.get(base) or TABLE.get(plain)) and (
        is_pytorch or not schemas or found.family in _PLAIN_WORK
    ):
        return found if namespace == "aten" else replace(found, controls=None, equivalent=None)
    forward = TABLE.get(plain.removesuffix("_backward"), UNKNOWN_OPERATOR)
    if forward.family in _PLAIN_WORK:
        return _USUAL[forward.family]
    if is_pytorch and any(schema.pointwise for schema in schemas):
        return _USUAL[Family.ELEMENTWISE]
    for pattern, entry in _PATTERNS:
        if re.match(pattern, name) if "::" in pattern else is_pytorch and re.match(pattern, plain):
            return entry
    return UNKNOWN_OPERATOR
