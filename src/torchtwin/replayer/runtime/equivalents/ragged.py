"""Attention over packed sequences, a window, a KV cache or a block mask, as dense attention of the same cost.

Every query meets as many keys as the mean one did. Tensors are read as rows of memory, so nothing is copied, and
the host never waits for a length.
"""

import math
from typing import Any

import torch
from torch import Tensor

from . import attention

aten = torch.ops.aten


def attend(q: Tensor, k: Tensor, v: Tensor, *, heads_first: bool, **sizes: Any) -> Any:
    """`sizes` are those of `_batches`, and whether the kernel is `causal` and `native` to the chip."""
    inputs, scale = _batches((q, k, v), heads_first, sizes["keys"]), 1 / q.shape[-1]
    if _runs_flash(*inputs):
        if sizes["native"] and torch.cuda.get_device_capability()[0] >= 9:
            out = aten._scaled_dot_product_cudnn_attention(
                *inputs, None, True, 0.0, sizes["causal"], scale=scale
            )
        else:
            out = aten._scaled_dot_product_flash_attention(*inputs, 0.0, sizes["causal"], scale=scale)
    else:
        out = attention.flash(inputs[0], inputs[1], inputs[2], 0, sizes["causal"], scale=scale)
    order = q.shape[:-1] if heads_first else (*q.shape[:-3], q.shape[-2], q.shape[-3])
    sums = q.new_ones(order, dtype=torch.float32)
    return _laid_out(out[0], q, v.shape[-1], heads_first), sums, *[sums] * heads_first


def attend_backward(grad: Tensor, *tensors: Any, heads_first: bool, **sizes: Any) -> Any:
    """The tensors are the query, key, value and output, and then any that take the gradients."""
    q, k, v, out, dout = _batches((*tensors[:4], grad), heads_first, sizes["keys"])
    sums = q.new_full(q.shape[:3], math.log(k.shape[2]), dtype=torch.float32)
    seed, causal, scale = torch.zeros((), dtype=torch.long), sizes["causal"], 1 / q.shape[-1]
    packing = (None, None, q.shape[2], k.shape[2], 0.0, causal)
    if not _runs_flash(q, k, v):
        grads = attention.flash_backward(dout, q, k, v, out, sums, *packing, scale=scale)
    elif sizes["native"] and torch.cuda.get_device_capability()[0] >= 9:
        seed = q.new_zeros((), dtype=torch.long)
        run = aten._scaled_dot_product_cudnn_attention_backward
        grads = run(dout, q, k, v, out, sums[..., None], seed, seed, None, *packing, scale=scale)
    else:
        state, run = q.new_empty(2, dtype=torch.uint64), aten._scaled_dot_product_flash_attention_backward
        grads = run(dout, q, k, v, out, sums, *packing, state, state[0], scale=scale)
    grads = [
        _laid_out(made, own, own.shape[-1], heads_first) for made, own in zip(grads, tensors[:3], strict=True)
    ]
    for destination, made in zip(tensors[4:], grads, strict=False):
        if destination is not None:
            destination.copy_(made)
    return grads


def _runs_flash(q: Tensor, k: Tensor, v: Tensor) -> bool:
    suits = q.is_cuda and q.itemsize == 2 and q.shape[-1] == v.shape[-1] <= 256 and not q.shape[-1] % 8
    return suits and torch.cuda.get_device_capability()[0] >= 8


def _batches(tensors: tuple[Tensor, ...], heads_first: bool, keys: int) -> list[Tensor]:
    """As [sequences, heads, positions, size]. The second and third have `keys` positions."""
    heads = [each.shape[1 if heads_first else -2] for each in tensors]
    rows = [each.shape[:-1].numel() // count for each, count in zip(tensors, heads, strict=True)]
    keys = min(keys, rows[1])
    sequences = min(-(-rows[1] // keys), rows[0])
    batches = []
    for at, tensor in enumerate(tensors):
        length, width = keys if at in (1, 2) else -(-rows[at] // sequences), tensor.shape[-1]
        step, row = (rows[at] - length) // max(sequences - 1, 1), heads[at] * width
        dense = tensor.bfloat16() if tensor.itemsize == 1 else tensor
        dense = dense.contiguous() if 0 in dense.stride() else dense
        batches.append(dense.as_strided((sequences, heads[at], length, width), (step * row, width, row, 1)))
    return batches


def _laid_out(result: Tensor, model: Tensor, width: int, keeps_order: bool) -> Tensor:
    """Its memory in the shape of the model. flex_attention keeps the order of the model's dimensions."""
    order = sorted(range(model.dim() - 1), key=lambda dim: -model.stride()[dim] * keeps_order)
    form = torch.empty_permuted((*model.shape[:-1], width), [*order, model.dim() - 1], device="meta")
    if result.numel() < form.numel():
        return result.new_zeros(form.numel()).as_strided(form.shape, form.stride())
    return result.as_strided(form.shape, form.stride())


def rotary(x: Tensor, in_place: bool) -> Tensor:
    return x.neg_() if in_place else x.neg()


def block_mask(like: Tensor, *, shape: list[int], block: int) -> Any:
    """One comparison for each pair, a slice at a time, since the compiled kernel never holds them."""
    rows, columns = (
        math.prod(shape[:-1]) * block // 128,
        torch.arange(128 * shape[-1], device=like.device).byte(),
    )
    for start in range(0, rows, 1024):
        (columns >= columns.new_ones(min(rows - start, 1024), 1)).any(0)
    return [like.new_ones(shape, dtype=torch.int8) for _ in range(2)]
