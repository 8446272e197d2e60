"""Which fused kernel `scaled_dot_product_attention` runs on CUDA, and how it prepares the arguments."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

aten: Any = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_ALIGNMENT = 8


def attention(
    call: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Flash attention if it can, then the memory-efficient kernel, then cuDNN's, and else plain operators."""
    switches: Any = torch.backends.cuda
    tensors, width = (query, key, value), query.shape[-1]
    fusable = all(
        t.dim() == 4 and t.stride(-1) == 1 and t.numel() and t.dtype == query.dtype for t in tensors
    )
    same_heads = fusable and query.shape[:2] == key.shape[:2] == value.shape[:2]
    in_half = (same_heads or (fusable and enable_gqa)) and query.dtype in _HALVES and width <= 256
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    is_square = not causal or query.shape[-2] == key.shape[-2]
    if switches.flash_sdp_enabled() and in_half and mask is None and is_square and value.shape[-1] == width:
        padding = -width % _ALIGNMENT
        padded = [pad(tensor, (0, padding)) if padding else tensor for tensor in tensors]
        scale = 1 / math.sqrt(width) if scale is None else scale
        result = aten._scaled_dot_product_flash_attention.default(*padded, dropout, causal, scale=scale)[0]
        return result[..., :width] if padding else result
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, torch.scalar_tensor(-math.inf, dtype=query.dtype, device=mask.device))
    step = 16 // query.itemsize
    is_aligned = query.dtype in (*_HALVES, torch.float32) and not (width % step or value.shape[-1] % step)
    if switches.mem_efficient_sdp_enabled() and same_heads and is_aligned:
        bias = None if mask is None else _aligned(mask).expand(*query.shape[:3], key.shape[2])
        fused = aten._scaled_dot_product_efficient_attention.default
        return fused(*tensors, bias, needs_grad, dropout, causal, scale=scale)[0]
    if switches.cudnn_sdp_enabled() and in_half and is_aligned:
        fused = aten._scaled_dot_product_cudnn_attention.default
        return fused(*tensors, mask, needs_grad, dropout, causal, scale=scale)[0]
    if not switches.math_sdp_enabled():
        raise RuntimeError("No available kernel. Aborting execution.")
    spelled_out = aten._scaled_dot_product_attention_math.default
    return spelled_out(*tensors, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)[0]


def _aligned(mask: Tensor) -> Tensor:
    if mask.stride(-1) == 1 and not any(stride % _ALIGNMENT for stride in mask.stride()[:-1]):
        return mask
    length = mask.shape[-1]
    return pad(mask, (0, _ALIGNMENT - length % _ALIGNMENT))[..., :length]
