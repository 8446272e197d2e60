"""Which kernel `scaled_dot_product_attention` runs on CUDA, and how it prepares the arguments.

A twin is for any GPU, and PyTorch's order of backends depends on the GPU. Unless the script sets one, the twin
gets the first fused kernel that applies. The estimator then chooses again for each target.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchtwin.fake_cuda import flash
from torchtwin.fake_cuda.notices import Unsupported
from torchtwin.fake_cuda.placement import index_of
from torchtwin.ops import Attention, sdpa
from torchtwin.patches import Function, Patches
from torchtwin.torch_private.sdpa import backend_setting, jagged_sdpa

aten: Any = torch.ops.aten
_ALIGNMENT = 8
_RELEASE = sdpa.release_of(torch.__version__)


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
    def needs_grad(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self[:3])

    def suit(self, backend: sdpa.Backend) -> bool:
        if backend == "math":
            return True
        query, key, value = tensors = self[:3]
        mask, dimensions = self.attn_mask, 1 if self.enable_gqa else 2
        if (
            not all(
                t.dim() == 4 and t.stride(-1) == 1 and t.numel() and t.dtype == query.dtype for t in tensors
            )
            or not query.shape[:dimensions] == key.shape[:dimensions] == value.shape[:dimensions]
            or (backend == "cudnn" and mask is not None and mask.requires_grad)
        ):
            return False
        batch, heads, queries, width = query.shape
        sizes = (batch, heads, key.shape[1], queries, key.shape[2], width, value.shape[3])
        shape = Attention(
            *sizes, str(query.dtype).removeprefix("torch."), self.is_causal, mask is not None, self.dropout_p
        )
        return sdpa.accepts(backend, shape, _RELEASE)

    def bias(self) -> Tensor | None:
        mask = self.attn_mask
        if mask is None or mask.dtype != torch.bool:
            return mask
        return torch.where(
            mask, 0.0, torch.scalar_tensor(-math.inf, dtype=self.query.dtype, device=mask.device)
        )


def attention(call: Function, *args: Any, **kwargs: Any) -> Any:
    inputs = _Inputs(*args, **kwargs)
    if any(tensor.is_nested for tensor in inputs[:3]):
        raise Unsupported(
            "the fake device has no attention on strided nested tensors. Use layout=torch.jagged."
        )
    for backend in backend_setting(has_gpu=False).order(tuple(_KERNELS)):
        if inputs.suit(backend):
            return _KERNELS[backend](inputs)
    raise RuntimeError("No available kernel. Aborting execution.")


def answer_for_jagged(patches: Patches) -> None:
    """PyTorch chooses for jagged tensors in Python, but asks a C++ that knows of no GPU what each kernel takes."""

    def takes(backend: sdpa.Backend, params: Any, debug: bool = False) -> bool:
        query, key, value = params.query, params.key, params.value
        sizes = (1, query.size(1), key.size(1), 2, 2, query.size(-1), value.size(-1))
        shape = Attention(*sizes, str(query.dtype).removeprefix("torch."))
        is_allowed = backend in backend_setting(has_gpu=False).enabled and params.attn_mask is None
        return is_allowed and index_of(query) is not None and sdpa.accepts(backend, shape, _RELEASE)

    for backend in ("flash", "efficient"):
        patches.set(jagged_sdpa(), f"can_use_{backend}_attention", partial(takes, backend))


def _flash(inputs: _Inputs) -> Any:
    if flash.is_3_active():
        turned = [tensor.transpose(1, 2) for tensor in inputs[:3]]
        return flash.attend(flash.settings(3, inputs.is_causal), *turned)[0].transpose(1, 2)
    width = inputs.query.shape[-1]
    padding = -width % _ALIGNMENT
    padded = [pad(tensor, (0, padding)) if padding else tensor for tensor in inputs[:3]]
    scale = 1 / math.sqrt(width) if inputs.scale is None else inputs.scale
    fused = aten._scaled_dot_product_flash_attention.default
    result = fused(*padded, inputs.dropout_p, inputs.is_causal, scale=scale)[0]
    return result[..., :width] if padding else result


def _efficient(inputs: _Inputs) -> Any:
    if (bias := inputs.bias()) is not None:
        bias = _aligned(bias).expand(*inputs.query.shape[:3], inputs.key.shape[2])
    return _with_bias(aten._scaled_dot_product_efficient_attention.default, inputs, bias)


def _cudnn(inputs: _Inputs) -> Any:
    return _with_bias(aten._scaled_dot_product_cudnn_attention.default, inputs, inputs.bias())


def _spelled_out(inputs: _Inputs) -> Any:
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


_KERNELS: dict[sdpa.Backend, Function] = {
    "flash": _flash,
    "efficient": _efficient,
    "cudnn": _cudnn,
    "math": _spelled_out,
}
