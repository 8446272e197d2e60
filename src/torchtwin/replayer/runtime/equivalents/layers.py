"""Normalisation, convolution and other layers for which cuDNN, MIOpen or CUDA has an operator of its own."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def cudnn_batch_norm(*args: Any) -> Any:
    return *aten.native_batch_norm(*args), args[0].new_empty(0, dtype=torch.uint8)


def native_batch_norm(*args: Any) -> Any:
    return aten.native_batch_norm(*args)


def batch_norm_backward(input: Tensor, grad: Tensor, *args: Any) -> Any:
    return aten.native_batch_norm_backward(grad, input, *args[:5], True, args[5], [True] * 3)


def cudnn_convolution(input: Tensor, weight: Tensor, *args: Any) -> Any:
    return biased_convolution(input, weight, None, *args)


def biased_convolution(input: Tensor, weight: Tensor, bias: Tensor | None, *args: Any) -> Any:
    padding, stride, dilation, groups = args[:4]
    return aten.convolution(input, weight, bias, stride, padding, dilation, False, [0] * len(stride), groups)


def old_convolution_backward(input: Tensor, grad: Tensor, weight: Tensor, *args: Any) -> Any:
    padding, stride, dilation, groups = args[:4]
    geometry = (stride, padding, dilation, False, [0] * len(stride), groups)
    return aten.convolution_backward(grad, input, weight, None, *geometry, [*args[-1], False])[:2]


def softmax(input: Tensor, dim: int, to_float: bool) -> Tensor:
    return input.softmax(dim, torch.float32 if to_float else None)


def log_softmax(input: Tensor, dim: int, to_float: bool) -> Tensor:
    return input.log_softmax(dim, torch.float32 if to_float else None)


def _with_cast(operator: Any, grad: Tensor, output: Tensor, dim: int, input_type: Any) -> Any:
    dtype = input_type.dtype if isinstance(input_type, Tensor) else input_type  # a tensor in old traces
    return operator(grad, output, dim, grad.dtype).to(dtype)


softmax_backward = partial(_with_cast, aten._softmax_backward_data)
log_softmax_backward = partial(_with_cast, aten._log_softmax_backward_data)


def fused_dropout(input: Tensor, kept: float, *_: Any) -> Any:
    output, mask = aten.native_dropout(input, 1 - kept, True)
    return output, mask.view(torch.uint8)


def rms_norm_backward(
    grad: Tensor, input: Tensor, shape: list[int], scale: Tensor, weight: Any, _: Any
) -> Any:
    dims = list(range(-len(shape), 0))
    normal, weighted = input * scale, grad if weight is None else grad * weight
    input_grad = (weighted - normal * (weighted * normal).mean(dims, keepdim=True)) * scale
    return input_grad.to(input.dtype), (grad * normal).reshape(-1, *shape).sum(0).to(input.dtype)


def pin_memory(tensor: Tensor, *_: Any) -> Tensor:
    return tensor.clone()


def histogram_of_integers(input: Tensor, *args: Any) -> Any:
    return aten.histc(input.double(), *args).to(input.dtype)
