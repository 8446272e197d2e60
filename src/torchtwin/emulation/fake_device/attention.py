"""Which kernel `scaled_dot_product_attention` runs on CUDA, and how it prepares the arguments.

The conditions follow ATen's sdp_utils.cpp. Hopper and Blackwell try cuDNN first, but a twin is for any GPU.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

from torchtwin.agent.patches import Function

aten: Any = torch.ops.aten
_C: Any = torch._C
_switches: Any = torch.backends.cuda
_HALVES = (torch.float16, torch.bfloat16)
_ALIGNMENT = 8
_EFFICIENT_SHARES_HEADS = torch.__version__ >= "2.14.0.dev"


class _Inputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def widths(self) -> tuple[int, int]:
        return self.query.shape[-1], self.value.shape[-1]

    @property
    def needs_grad(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self[:3])

    def can_fuse(self, *dtypes: torch.dtype, shares_heads: bool = True) -> bool:
        query, key, value = tensors = self[:3]
        if not all(
            t.dim() == 4 and t.stride(-1) == 1 and t.numel() and t.dtype == query.dtype for t in tensors
        ):
            return False
        dimensions = 1 if self.enable_gqa and shares_heads else 2
        return (
            query.dtype in dtypes
            and query.shape[:dimensions] == key.shape[:dimensions] == value.shape[:dimensions]
        )

    def bias(self) -> Tensor | None:
        mask = self.attn_mask
        if mask is None or mask.dtype != torch.bool:
            return mask
        return torch.where(
            mask, 0.0, torch.scalar_tensor(-math.inf, dtype=self.query.dtype, device=mask.device)
        )


def attention(call: Function, *args: Any, **kwargs: Any) -> Any:
    inputs = _Inputs(*args, **kwargs)
    order = _C._get_sdp_priority_order()
    for backend in _KERNELS if order == _UNSET_ORDER else map(SDPBackend, order):
        if backend in _KERNELS and (result := _KERNELS[backend](inputs)) is not None:
            return result
    raise RuntimeError("No available kernel. Aborting execution.")


def _flash(inputs: _Inputs) -> Any:
    width, value_width = inputs.widths
    if not (_switches.flash_sdp_enabled() and inputs.can_fuse(*_HALVES) and inputs.attn_mask is None):
        return None
    if not width == value_width <= 256 or (inputs.is_causal and inputs.query.shape[2] != inputs.key.shape[2]):
        return None
    padding = -width % _ALIGNMENT
    padded = [pad(tensor, (0, padding)) if padding else tensor for tensor in inputs[:3]]
    scale = 1 / math.sqrt(width) if inputs.scale is None else inputs.scale
    fused = aten._scaled_dot_product_flash_attention.default
    result = fused(*padded, inputs.dropout_p, inputs.is_causal, scale=scale)[0]
    return result[..., :width] if padding else result


def _efficient(inputs: _Inputs) -> Any:
    can_fuse = inputs.can_fuse(*_HALVES, torch.float32, shares_heads=_EFFICIENT_SHARES_HEADS)
    is_aligned = not any(width * inputs.query.itemsize % 16 for width in inputs.widths)
    if not (_switches.mem_efficient_sdp_enabled() and can_fuse and is_aligned):
        return None
    if (bias := inputs.bias()) is not None:
        bias = _aligned(bias).expand(*inputs.query.shape[:3], inputs.key.shape[2])
    return _with_bias(aten._scaled_dot_product_efficient_attention.default, inputs, bias)


def _cudnn(inputs: _Inputs) -> Any:
    fits = all(width <= 128 and not width % _ALIGNMENT for width in inputs.widths) or inputs.widths == (
        192,
        128,
    )
    if not (_switches.cudnn_sdp_enabled() and inputs.can_fuse(*_HALVES) and fits and inputs.key.shape[2] > 1):
        return None
    if inputs.attn_mask is not None and inputs.attn_mask.requires_grad:
        return None
    return _with_bias(aten._scaled_dot_product_cudnn_attention.default, inputs, inputs.bias())


def _spelled_out(inputs: _Inputs) -> Any:
    if not _switches.math_sdp_enabled():
        return None
    arguments = (*inputs[:3], inputs.bias(), inputs.dropout_p, inputs.is_causal)
    plain = aten._scaled_dot_product_attention_math.default
    return plain(*arguments, scale=inputs.scale, enable_gqa=inputs.enable_gqa)[0]


def _with_bias(fused: Function, inputs: _Inputs, bias: Tensor | None) -> Any:
    return fused(
        *inputs[:3], bias, inputs.needs_grad, inputs.dropout_p, inputs.is_causal, scale=inputs.scale
    )[0]


def _aligned(mask: Tensor) -> Tensor:
    if mask.stride(-1) == 1 and not any(stride % _ALIGNMENT for stride in mask.stride()[:-1]):
        return mask
    length = mask.shape[-1]
    return pad(mask, (0, _ALIGNMENT - length % _ALIGNMENT))[..., :length]


# In the order in which they are tried, unless `sdpa_kernel` sets one. Each gives None where it does not apply.
_KERNELS = {
    SDPBackend.FLASH_ATTENTION: _flash,
    SDPBackend.EFFICIENT_ATTENTION: _efficient,
    SDPBackend.CUDNN_ATTENTION: _cudnn,
    SDPBackend.MATH: _spelled_out,
}
_UNSET_ORDER = _C._get_sdp_priority_order()
