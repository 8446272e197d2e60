"""Making tensors of a given layout, and views of memory that already exists."""

import math
from collections.abc import Sequence

import torch


def strides_or_contiguous(shape: Sequence[int], strides: Sequence[int] | None) -> Sequence[int]:
    return torch.empty(tuple(shape), device="meta").stride() if strides is None else strides


def alias(
    base: torch.Tensor, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int] | None, offset: int
) -> torch.Tensor:
    """Any view of the memory under `base`. Raises if it does not fit."""
    storage = base.untyped_storage()
    if base.dtype != dtype:
        base = torch.empty(0, dtype=dtype, device=base.device).set_(storage)
    return base.as_strided(shape, strides_or_contiguous(shape, strides), offset)


def without_broadcasts(tensor: torch.Tensor) -> torch.Tensor:
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    strides = tensor.stride()
    return tensor.permute(sorted(range(len(strides)), key=lambda dim: -strides[dim]))


def with_flags(tensor: torch.Tensor, conjugated: bool = False, negated: bool = False) -> torch.Tensor:
    tensor = tensor.conj() if conjugated else tensor
    return torch._neg_view(tensor) if negated else tensor


def unstrided(
    dtype: torch.dtype,
    shape: Sequence[int],
    device: torch.device,
    layout: torch.layout,
    nnz: int = 0,
    dense_dims: int = 0,
    block: Sequence[int] = (),
    coalesced: bool = False,
) -> torch.Tensor:
    """A sparse tensor with `nnz` entries spread evenly, or one in oneDNN's layout."""
    if layout == torch._mkldnn:  # type: ignore[attr-defined]
        return torch.full(tuple(shape), 0.01, dtype=dtype).to_mkldnn()
    split = len(shape) - dense_dims
    sparse_shape, dense_shape = list(shape[:split]), list(shape[split:])
    if layout == torch.sparse_coo:
        places = torch.arange(nnz) * math.prod(sparse_shape) // max(nnz, 1)
        indices = torch.stack(torch.unravel_index(places, sparse_shape)) if split else places[None][:0]
        values = _entries([nnz, *dense_shape], dtype)
        return torch.sparse_coo_tensor(
            indices, values, tuple(shape), device=device, is_coalesced=coalesced, check_invariants=True
        )
    batch = sparse_shape[:-2]
    major, minor = (size // side for size, side in zip(sparse_shape[-2:], block or (1, 1), strict=True))
    if layout in (torch.sparse_csc, torch.sparse_bsc):
        major, minor = minor, major
    places = torch.arange(nnz) * major * minor // max(nnz, 1)
    compressed = torch.searchsorted(places, torch.arange(major + 1) * minor)
    return torch.sparse_compressed_tensor(
        compressed.repeat(*batch, 1),
        (places % max(minor, 1)).repeat(*batch, 1),
        _entries([*batch, nnz, *block, *dense_shape], dtype),
        tuple(shape),
        layout=layout,
        device=device,
        check_invariants=True,
    )


def _entries(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.full(tuple(shape), 0.1 if dtype.is_floating_point else 1, dtype=dtype)
