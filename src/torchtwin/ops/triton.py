"""Launches of Triton kernels, as `triton::NAME`. Each carries the work that was derived when it was recorded.

`read` has the distinct bytes of each input, then of each output, and last of any memory that is no argument.
`written` has the same without the inputs. `requested` counts a byte each time that it is loaded or stored.
`gemms` and `attention` are the kernels that would do the same products, in five numbers each.
"""

from dataclasses import replace
from typing import NamedTuple

from torchtwin.ops.calls import Call
from torchtwin.ops.dtypes import item_bytes
from torchtwin.ops.entries import UNKNOWN_OPERATOR, Equivalent, Family, Operator, Traffic
from torchtwin.ops.kernels import (
    Access,
    AttentionKernel,
    Cuda,
    GemmKernel,
    KernelShape,
    MissingPrecisionError,
    StreamingKernel,
    unit_for,
)

NAMESPACE, OVERLOAD = "triton", "launch"
SCHEMA = (
    "(Tensor[] inputs, Tensor(a!)[] outputs, int[] grid, int[] read, int[] written, int requested, int instructions,"
    " int flops, int uncounted_flops, int[] gemms, int[] attention, bool is_derived) -> ()"
)
UNBOUNDED = -1
PRECISIONS = ("float64", "float32", "tf32x3", "tf32", "bfloat16", "float16", "int8", "float8", "float4")
"""Twins hold their positions."""
HOST_OPERATORS = 3
"""A launch binds and specialises its arguments in Python, which is assumed to take as long as so many operators."""

_POSITIONS = {each.split()[-1]: at for at, each in enumerate(SCHEMA[1:].partition(") ->")[0].split(","))}
_DTYPES = {"tf32x3": "float32", "tf32": "float32", "float8": "float8_e4m3fn", "float4": "float4_e2m1fn_x2"}
_FEED_BYTES = 64
"""The most that an SM takes from the cache in a cycle, which is what holds small tiles back."""
_LARGEST = 2**62


def is_launch(call: Call) -> bool:
    return call.overload == OVERLOAD and call.name.startswith(f"{NAMESPACE}::")


def _numbers(call: Call, name: str) -> list[int]:
    """They may come from a stranger."""
    argument = call.args[_POSITIONS[name]]
    items = argument if isinstance(argument, tuple) else (argument,)
    return [min(max(item, 0), _LARGEST) if isinstance(item, int) else 0 for item in items]


def _total(call: Call, name: str) -> int:
    return sum(_numbers(call, name))


def _traffic(call: Call) -> Traffic:
    return Traffic(_total(call, "read"), _total(call, "written"))


def _shapes(call: Call, name: str) -> list[tuple[str, int, int, int, int]]:
    fives = zip(*[iter(_numbers(call, name))] * 5, strict=False)
    return [
        (PRECISIONS[at], a, b, c, d) for at, a, b, c, d in fives if at < len(PRECISIONS) and a * b * c * d
    ]


def _unit(precision: str, cuda: Cuda) -> tuple[float, bool, int]:
    """An SM's rate, whether on tensor cores, and the bytes of an element."""
    dtype = _DTYPES.get(precision, precision)
    try:
        rate, tensor_cores = unit_for(dtype, cuda.rates, precision.startswith("tf32"))
    except MissingPrecisionError:
        if precision != "float4":
            raise
        return _unit("bfloat16", cuda)  # Triton widens it
    return rate / (3 if precision == "tf32x3" and tensor_cores else 1), tensor_cores, item_bytes(dtype)


class Launch(NamedTuple):
    flops: int
    uncounted_flops: int
    result_bytes: int

    def kernels(self, call: Call, cuda: Cuda) -> list[KernelShape]:
        moved, gemms = sum(_traffic(call)), _shapes(call, "gemms")
        fed = max(_FEED_BYTES * self.flops / max(_total(call, "requested"), 1), 1)
        kernels: list[KernelShape] = []
        for precision, tiles, queries, keys, width in _shapes(call, "attention"):
            rate, tensor_cores, _ = _unit(precision, cuda)
            kernels.append(
                AttentionKernel(tiles, 1, 1, queries, keys, width, rate, tensor_cores, moved, False, False)
            )
        for precision, batch, m, n, k in gemms:
            rate, tensor_cores, item = _unit(precision, cuda)
            # The model pads a short side itself, and the padding takes nothing from the cache.
            rate = min(rate, fed * max(16 / min(m, n), 1))
            kernels.append(GemmKernel(batch, m, n, k, item, rate, tensor_cores, moved / len(gemms)))
        return kernels or [*_streaming(call, _traffic(call))]


def _streaming(call: Call, moved: Traffic) -> list[StreamingKernel]:
    """A byte that is asked for again comes from the cache, in about the time of an instruction."""
    elements, programs = max(sum(moved) / 4, 1), 1.0
    for side in _numbers(call, "grid")[:3]:
        programs *= max(side, 1)
    instructions = _total(call, "instructions") + max(_total(call, "requested") - sum(moved), 0)
    return [StreamingKernel(Access.CONTIGUOUS, elements, *moved, instructions / elements, blocks=programs)]


def _geometry(call: Call) -> Launch | None:
    if call.args[_POSITIONS["uncounted_flops"]] == UNBOUNDED:
        return None
    return Launch(_total(call, "flops"), _total(call, "uncounted_flops"), _total(call, "written"))


_LAUNCH = Operator(
    geometry=_geometry,
    traffic=_traffic,
    kernels=_streaming,
    equivalent=Equivalent("triton.launch", "PyTorch's operators with the same FLOPs and bytes"),
)
_OF_FAMILY = {each: replace(_LAUNCH, family=each) for each in (Family.GEMM, Family.ATTENTION, Family.TRITON)}
_NOT_DERIVED = replace(_LAUNCH, equivalent=None)


def _variant(call: Call) -> Operator | None:
    if not is_launch(call) or len(call.args) != len(_POSITIONS):
        return None
    if call.args[_POSITIONS["uncounted_flops"]]:
        return _NOT_DERIVED
    if not _total(call, "is_derived"):
        return _LAUNCH
    is_attention, is_gemm = (bool(_numbers(call, name)) for name in ("attention", "gemms"))
    return _OF_FAMILY[Family.ATTENTION if is_attention else Family.GEMM if is_gemm else Family.TRITON]


UNKNOWN_OPERATOR.define(f"{NAMESPACE}::*", variant=_variant)
