"""What can be asked of any call. Whatever a trace has lost of it counts as nothing."""

from collections.abc import Sequence

from torchtwin.ops.calls import Call
from torchtwin.ops.entries import IDLE_FAMILIES, Family, Traffic, geometry, operator_of
from torchtwin.ops.kernels import Access, Cuda, KernelShape, StreamingKernel
from torchtwin.ops.steering import Control

_MOST_BYTES = 2**60


def family(call: Call) -> Family:
    return Family.COMMUNICATION if call.collective is not None else operator_of(call).family


def is_view(call: Call) -> bool:
    """Whether its results only look at its input's memory in another way."""
    return family(call) is Family.VIEW


def flops(call: Call) -> int:
    """The arithmetic of GEMMs, convolutions and attention, as `torch.utils.flop_counter` counts it.

    One figure differs: PyTorch counts the weight gradient of a grouped convolution as if it had one group.
    """
    return shape.flops if (shape := geometry(call)) else 0


def traffic(call: Call) -> Traffic:
    if call.collective is not None:
        return Traffic(call.collective.input_bytes, call.collective.output_bytes)
    if (entry := operator_of(call)).family in IDLE_FAMILIES:
        return Traffic(0, 0)
    read, written = entry.traffic(call)
    # Sizes worked out from a stranger's arguments can be anything.
    return Traffic(min(max(read, 0), _MOST_BYTES), min(max(written, 0), _MOST_BYTES))


def moved_bytes(call: Call) -> int:
    """The bytes that it must read and write, each counted once."""
    return sum(traffic(call))


def kernels_of(call: Call, cuda: Cuda) -> Sequence[KernelShape]:
    """Those that CUDA's libraries launch for it."""
    entry = operator_of(call)
    if entry.family in IDLE_FAMILIES or call.collective is not None:
        return []
    if entry.geometry and (shape := geometry(call)):
        return shape.kernels(call, cuda)
    moved = traffic(call)
    if not call.input_tensors or not call.arguments_known:
        return [StreamingKernel(Access.CONTIGUOUS, moved.written / 4, *moved, entry.instructions or 2)]
    return entry.kernels(call, moved) if any(moved) else []


def makes_host_wait(call: Call) -> bool:
    entry = operator_of(call)
    return entry.waits_for is not None and entry.waits_if(call)


def controls(call: Call) -> list[Control]:
    rule = operator_of(call).controls
    try:
        return list(rule(call)) if rule else []
    except (LookupError, TypeError, ZeroDivisionError):  # a trace that lacks what the rule reads
        return []


def multiplies_in(call: Call) -> str:
    """The dtype of its largest operand. Bytes are a library's saved state or packed weights, never the arithmetic."""
    return max(call.input_tensors, key=lambda spec: (spec.dtype != "uint8", spec.numel)).dtype
