"""The three shapes of kernel that every operator is lowered to. Every field is a number."""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from torchtwin.errors import TorchtwinError


class Filtering(IntEnum):
    """Which of cuDNN's kernels a GEMM is."""

    NONE = 0
    FORWARD = 1
    GRADIENT = 2
    GENERIC = 3


class GemmKernel(NamedTuple):
    """A GEMM, or a convolution run as one."""

    batch: int
    m: int
    n: int
    k: int
    item_bytes: float
    flops_per_cycle: float
    """What one SM can do at this precision."""
    tensor_cores: bool
    moved_bytes: float
    aligned: bool = True
    """Every row starts on a multiple of 16 bytes."""
    convolution: Filtering = Filtering.NONE
    winograd: float = 0.0
    """How much of the gain of Winograd's method it can have, from 0 to 1."""
    launches: int = 1
    """It runs this many times, one after another."""
    slowdown: float = 1.0
    memory_slowdown: float = 1.0
    """Of its arithmetic and of its loads, against cuBLAS's."""
    activity: float = 1.0
    """Scales the energy of its work on the chip."""
    packing: float = 1.0
    """The bytes that it loads, over those of its operands once they are widened."""


class AttentionKernel(NamedTuple):
    """Attention in one kernel."""

    batch: float
    heads: int
    kv_heads: int
    queries: int
    keys: int
    width: int
    """The multiply-adds that one score takes part in."""
    flops_per_cycle: float
    tensor_cores: bool
    moved_bytes: float
    causal: bool
    native: bool
    """Written for this chip's own tensor-core instructions."""
    score_work: float = 1.0
    """The work on each score, as a multiple of that of a plain softmax."""
    slowdown: float = 1.0
    launches: int = 1
    activity: float = 1.0


class Access(IntEnum):
    """How a streaming kernel walks its data."""

    CONTIGUOUS = 0
    STRIDED = 1
    GATHER = 2
    REDUCTION = 3
    NORM = 4
    SOFTMAX = 5
    BATCH_NORM = 6
    STATISTICS = 7
    JOIN = 8
    TRANSPOSE = 9
    DEPTHWISE = 10
    """cuDNN's tuned kernels, which keep a patch of channels-last pixels on the SM."""
    DIRECT = 11
    """A thread for each result, which loads every tap of its filter."""
    FALLBACK = 12
    """cuDNN's kernel for any filter at all."""
    FILTER_GRADIENT = 13
    HOST_LINK = 14
    PAGEABLE = 15
    """Over the link, from or to memory that is not pinned."""


class StreamingKernel(NamedTuple):
    """A kernel that does a little with each of many elements."""

    access: Access
    elements: float
    read: float
    written: float
    instructions: float = 4.0
    """For each element, beyond what its access takes."""
    walks: float = 1.0
    """How many times over each element pays for its access."""
    blocks: float = 1e9
    """The pieces that can run side by side. For a row-wise kernel, its rows."""
    launches: float = 1.0
    runs: float = 0.0
    """Stretches of elements that each take a block or a warp of their own, however short they are."""


KernelShape = GemmKernel | AttentionKernel | StreamingKernel


_PRECISIONS = {
    "float64": "fp64",
    "complex128": "fp64",
    "float16": "fp16",
    "bfloat16": "bf16",
    "int8": "int8",
    "uint8": "int8",
}


class Tf32(NamedTuple):
    """Where float32 may use tensor cores. The defaults are PyTorch's."""

    gemms: bool = False
    convolutions: bool = True


class Cuda(NamedTuple):
    """What libraries choose their kernels by."""

    rates: Mapping[str, float]
    """For each precision that the GPU has, the FLOPs that an SM does in a cycle."""
    tf32: Tf32 = Tf32()
    backend: str | None = None
    """For attention, in the place of that which the operator names."""


class MissingPrecisionError(TorchtwinError):
    """The target has no unit for a dtype that the step multiplies in."""

    def __init__(self, dtype: str, precision: str) -> None:
        super().__init__(f"the target has no {precision} arithmetic, which the step needs for {dtype}.")
        self.dtype, self.precision = dtype, precision


def unit_for(dtype: str, rates: Mapping[str, float], tf32: bool) -> tuple[float, bool]:
    """The FLOPs that an SM does in a cycle, and whether on its tensor cores."""
    precision = _PRECISIONS.get(dtype) or {"float8": "fp8", "float4": "fp4"}.get(dtype[:6], "fp32")
    if dtype == "float32" and tf32 and "tf32" in rates:
        precision = "tf32"
    if precision not in rates:
        raise MissingPrecisionError(dtype, precision)
    # A complex multiply-add is four real ones.
    share = 0.25 if dtype.startswith("complex") else 1
    return rates[precision] * share, precision not in ("fp32", "fp64") and rates[precision] > rates["fp32"]
