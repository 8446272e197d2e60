"""Stand-ins for kernels on quantized tensors: the same FLOPs and bytes, on PyTorch's own types."""

from typing import Any

import torch
from torch import Tensor

_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.int8, torch.uint8)
"""As `ops.quantized` numbers them."""


def stream(*args: Any, changed: Any, forms: Any) -> Any:
    """It reads its inputs, rewrites those that the operator changes, and writes its results."""
    tensors = {at: _plain(each) for at, each in enumerate(args) if isinstance(each, Tensor)}
    first = next(iter(tensors.values()))
    # A paged optimizer's state passes for the host's, but is on the GPU when it is used.
    tensors |= {
        at: torch.empty_like(t, device=first.device) for at, t in tensors.items() if t.device != first.device
    }
    largest = max(tensor.nbytes for tensor in tensors.values())
    for at, tensor in tensors.items():
        if tensor.nbytes * 32 > largest:  # Scales and code books would only add launches.
            tensor.neg_() if at in changed else tensor.amax()
    return _results(forms, first)


def multiply(rows: Tensor, weight: Tensor, *, widens: bool, forms: Any) -> Any:
    dtype, shape = _TYPES[forms[0][0]], forms[0][1:]
    left, width = rows.reshape(-1, rows.shape[-1]), shape[-1]
    packed = weight.contiguous().view(-1).view(torch.uint8)
    if rows.dtype == torch.int8:
        product = torch._int_mm(_at_least_17_rows(left), packed.view(torch.int8).view(width, -1).t())
    elif widens:
        scale = torch.full((), 2.0**-7 / left.shape[1], dtype=left.dtype)
        product = left @ (packed[:, None].expand(-1, 2) * scale).view(width, -1).t()
    else:  # The packed bytes pass for a narrower weight, which as many more rows meet.
        left = left.view(-1).view(torch.bfloat16) if left.itemsize == 1 else left
        groups = len(rows) if weight.dim() == 3 and rows.dim() == 3 else 1
        right = packed.view(left.dtype).view(groups, width, -1)
        product = left.reshape(groups, -1, right.shape[2]) @ right.mT
    result = product.view(-1)[: torch.Size(shape).numel()].view(shape).to(dtype)
    return (
        (result, *(rows.new_zeros(form[1:], dtype=_TYPES[form[0]]) for form in forms[1:]))
        if forms[1:]
        else result
    )


def scaled_product(left: Tensor, right: Tensor, offsets: Tensor | None, dtype: Any) -> Tensor:
    """Where the device has no kernel for eight or four bits."""
    left, right = _widened(left, -1), _widened(right, -2)
    if offsets is None and left.dim() == 2:
        return (left @ right).to(dtype or torch.bfloat16)
    return torch.ops.aten._grouped_mm(left, right, offsets).to(dtype or torch.bfloat16)  # type: ignore[no-any-return]


def _widened(tensor: Tensor, reduced: int) -> Tensor:
    if str(tensor.dtype).endswith("_x2"):
        return tensor.view(torch.uint8).repeat_interleave(2, reduced).bfloat16() / 256
    return tensor.bfloat16()


def _at_least_17_rows(matrix: Tensor) -> Tensor:
    return matrix if len(matrix) > 16 else matrix[:1].repeat(17, 1)


def _plain(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def _results(forms: Any, like: Tensor) -> Any:
    made = [
        like.new_full(shape, 2**-7 * _TYPES[kind].is_floating_point, dtype=_TYPES[kind])
        for kind, *shape in forms
    ]
    return made[0] if len(made) == 1 else made
