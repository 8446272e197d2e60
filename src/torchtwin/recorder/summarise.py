"""Reducing a tensor's values to a coarse summary. Nothing here draws random numbers or changes a tensor."""

import math

import torch

from torchtwin.agent.torch_hooks import in_cuda_graph
from torchtwin.ops import ControlKind
from torchtwin.replayer.runtime.layouts import in_memory_order, without_broadcasts
from torchtwin.twin import FloatSummary, IntegerSummary, MaskSummary, SegmentSummary, Summary

_SAMPLE = 1 << 14
_MOST_INTEGERS = 1 << 22
_FEW = 64
"""Below this many elements the extremes of a tensor are close to being its values, so they are blurred more."""


def summarise(tensor: torch.Tensor, kind: ControlKind | None = None) -> Summary | None:
    if tensor.layout == torch.sparse_coo:
        tensor = tensor._values()
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or not has_values(tensor):
        return None
    tensor = without_broadcasts(tensor.detach())
    if kind == "mask":
        # The exact count, which the shapes that follow give away in any case.
        return MaskSummary(int(tensor.count_nonzero()) / tensor.numel())
    if kind in ("starts", "bounds", "ends", "lengths"):
        return _segments(tensor.flatten().double(), kind)
    if tensor.dtype == torch.bool:
        return _mask(tensor)
    if tensor.is_floating_point() or tensor.is_complex():
        return _floats(tensor)
    return _integers(tensor[:1] if kind == "coordinates" else tensor)


def has_values(tensor: torch.Tensor) -> bool:
    if tensor.is_cuda and in_cuda_graph():
        return False
    return tensor.numel() > 0 and tensor.untyped_storage().device.type != "meta" and tensor.data_ptr() != 0


def _sample(tensor: torch.Tensor, most: int) -> torch.Tensor:
    if tensor.numel() <= most:
        return tensor.flatten()
    step = tensor.numel() // most
    while math.gcd(step, tensor.numel()) > 1:  # or it would keep hitting the same columns
        step += 1
    return in_memory_order(tensor).reshape(-1)[::step]


def _floats(tensor: torch.Tensor) -> FloatSummary:
    sample = _sample(tensor, _SAMPLE).resolve_conj().resolve_neg().cpu()
    sample = sample.real if sample.is_complex() else sample
    lowest = torch.finfo(sample.dtype).min
    values = sample.double()
    masked = values <= max(lowest / 2, -1e4)
    is_tiny = values.abs() < torch.finfo(torch.float32).tiny
    body = values[values.isfinite() & ~masked & ~is_tiny]
    mean, spread = (float(body.mean()), float(body.std(correction=0))) if len(body) else (0.0, 0.0)
    # Large negative numbers beside others of their size are data, not a mask.
    if abs(mean) + spread > 1e3 or not math.isfinite(mean + spread):
        masked = values <= lowest / 2
    return FloatSummary(
        mean=_power_of_two(mean) if abs(mean) > spread / 4 else 0.0,
        spread=_power_of_two(spread) if spread > abs(mean) / 64 else 0.0,
        non_negative=not bool((body < 0).any()),
        at_most_one=not bool((body.abs() > 1).any()) and abs(mean) + spread > 1 / 8,
        zero_share=_share(values == 0),
        masked_share=_share(masked),
        denormal_share=_share(is_tiny & (values != 0)) if sample.dtype != torch.float64 else 0.0,
    )


def _integers(tensor: torch.Tensor) -> IntegerSummary:
    values = _sample(tensor, _MOST_INTEGERS).long()
    body = values[values >= 0]
    if not len(body):
        return IntegerSummary(negative_share=1.0)
    distinct, counts = body.unique(return_counts=True)
    commonest = counts.topk(math.ceil(len(counts) / 100)).values.sum()
    bits = 1 if len(distinct) < _FEW else 3
    return IntegerSummary(
        low=_leading_bits(int(distinct[0]), 1),
        high=_leading_bits(int(distinct[-1]), bits),
        distinct=len(distinct),
        top_share=round(int(commonest) / len(body) * 32) / 32,
        negative_share=_share(values < 0),
        ascending=len(body) > 2 and len(distinct) > 1 and bool((body[1:] >= body[:-1]).all()),
    )


def _mask(tensor: torch.Tensor) -> MaskSummary:
    is_matrix = tensor.dim() >= 2 and min(tensor.shape[-2:]) > 2
    causal = is_matrix and bool(tensor.any()) and not bool(tensor.triu(1).any())
    return MaskSummary(_share(_sample(tensor, _SAMPLE)), causal)


def _segments(values: torch.Tensor, kind: ControlKind) -> SegmentSummary:
    lengths = values if kind == "lengths" else values.diff(prepend=values[:1] * 0 if kind == "ends" else None)
    filled = lengths[lengths > 0]
    if not len(filled):
        return SegmentSummary()
    variation = float(filled.std(correction=0) / filled.mean())
    return SegmentSummary(_share(lengths == 0), round(variation * 8) / 8)


def _share(flags: torch.Tensor) -> float:
    """In sixteenths, with none and all kept exact."""
    count, total = int(flags.count_nonzero()), flags.numel()
    if count in (0, total):
        return count / total
    return min(max(round(count / total * 16) / 16, 1 / 64), 63 / 64)


def _power_of_two(value: float) -> float:
    if not value or not math.isfinite(value):
        return 0.0
    return math.copysign(2.0 ** min(round(math.log2(abs(value))), 1023), value)


def _leading_bits(value: int, bits: int) -> int:
    """Rounded down, so that a valid index stays valid."""
    dropped = max(value.bit_length() - bits, 0)
    return value >> dropped << dropped
