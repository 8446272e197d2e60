"""Fused attention. Each device has its own operators, and each of those runs here as the local one."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

aten = torch.ops.aten
_ALIGNMENT = 32


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float | None) -> Any:
    """The output, and a log-sum-exp for each query."""
    width, (q, k, v) = v.shape[-1], _alike(q, k, v)
    if q.is_cpu:
        run = aten._scaled_dot_product_flash_attention_for_cpu
        output, sums = run(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)
    else:
        run = aten._scaled_dot_product_efficient_attention
        output, sums = run(q, k, v, _aligned(bias, q, k), True, 0.0, causal, scale=scale)[:2]
    return output[..., :width], sums[..., : q.shape[2]]


def _attend_backward(
    grad: Tensor,
    inputs: tuple[Tensor, ...],
    sums: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float | None,
) -> list[Tensor]:
    """`inputs` are the query, key, value and output."""
    q, k, v, output, grad = _alike(*inputs, grad)
    sums = sums.reshape(*q.shape[:2], -1)[..., : q.shape[2]]
    if q.is_cpu:
        run = aten._scaled_dot_product_flash_attention_for_cpu_backward
        grads = run(grad, q, k, v, output, sums, 0.0, causal, attn_mask=bias, scale=scale)
    else:
        seed, wanted = torch.zeros((), dtype=torch.long), [True, True, True, False]
        run = aten._scaled_dot_product_efficient_attention_backward
        saved = (_aligned(bias, q, k), output, _padded(sums), seed, seed)
        grads = run(grad, q, k, v, *saved, 0.0, wanted, causal, scale=scale)
    return [each[:, : own.shape[1], :, : own.shape[3]] for each, own in zip(grads, inputs[:3], strict=False)]


def _alike(*tensors: Tensor) -> list[Tensor]:
    """With as many heads as the query, and one width, which not every kernel does without."""
    heads, width = tensors[0].shape[1], max(tensor.shape[-1] for tensor in tensors)
    width += 0 if tensors[0].is_cpu else -width % 8
    grown = [t if t.shape[1] == heads else t.repeat_interleave(heads // t.shape[1], 1) for t in tensors]
    return [t if t.shape[-1] == width else pad(t, (0, width - t.shape[-1])) for t in grown]


def _aligned(bias: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    return None if bias is None else _padded(bias)[..., : bias.shape[-1]].expand(*q.shape[:3], k.shape[2])


def _padded(tensor: Tensor) -> Tensor:
    return pad(tensor, (0, -tensor.shape[-1] % _ALIGNMENT))


def for_cpu(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    _: float = 0,
    causal: bool = False,
    attn_mask: Any = None,
    scale: Any = None,
) -> Any:
    return _attend(q, k, v, attn_mask, causal, scale)


def for_cpu_backward(grad: Tensor, *args: Any, attn_mask: Any = None, scale: Any = None) -> Any:
    return _attend_backward(grad, args[:4], args[4], attn_mask, args[6], scale)


def flash(
    q: Tensor, k: Tensor, v: Tensor, _: float = 0, causal: bool = False, *__: Any, scale: Any = None
) -> Any:
    return *_attend(q, k, v, None, causal, scale), *[None] * 7


def flash_backward(grad: Tensor, *args: Any, scale: Any = None) -> Any:
    return _attend_backward(grad, args[:4], args[4], None, args[10], scale)


def efficient(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *args: Any, scale: Any = None) -> Any:
    output, sums = _attend(q, k, v, bias, args[2:3] == (True,), scale)
    return output, _padded(sums), None, None


def efficient_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *args: Any, scale: Any = None) -> Any:
    bias, output, sums = args[:3]
    return *_attend_backward(grad, (q, k, v, output), sums, bias, args[7:8] == (True,), scale), None


def cudnn(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *args: Any, scale: Any = None) -> Any:
    output, sums = _attend(q, k, v, bias, args[2:3] == (True,), scale)
    return output, sums[..., None], *[None] * 7


def cudnn_backward(grad: Tensor, *args: Any, scale: Any = None) -> Any:
    return _attend_backward(grad, args[:4], args[4], args[7], args[13], scale)
