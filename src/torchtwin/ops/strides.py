"""How tensors lie in memory, which decides the kernel that PyTorch takes for them."""

import math

from torchtwin.ops.calls import TensorSpec, contiguous_strides, tensor_spec
from torchtwin.ops.dtypes import item_bytes
from torchtwin.ops.kernels import Access, StreamingKernel

UNCOALESCED = 2.0
"""The walks that such an element takes, as a multiple of those of any other strided one."""


def is_contiguous(spec: TensorSpec) -> bool:
    rows = zip(spec.shape, spec.actual_strides, contiguous_strides(spec.shape), strict=True)
    return all(size == 1 or stride == plain for size, stride, plain in rows)


def has_wide_rows(spec: TensorSpec, row: tuple[int, ...]) -> bool:
    return spec.strides is None and math.prod(row) * item_bytes(spec.dtype) % 16 == 0


def walk_alike(tensors: list[TensorSpec]) -> bool:
    """Whether one flat index serves them all, which lets PyTorch load several elements at a time."""
    first = tensors[0]
    if tensors.count(first) == len(tensors):
        return _is_dense(first)
    if all(spec.strides is None for spec in tensors):
        return len({spec.numel for spec in tensors}) == 1
    orders = {
        tuple(pair for pair in zip(spec.shape, spec.actual_strides, strict=True) if pair[0] > 1)
        for spec in tensors
    }
    return len(orders) == 1 and _is_dense(first)


def merged_dimensions(tensors: list[TensorSpec], largest: TensorSpec) -> int:
    """How many are left once neighbours that every tensor walks as one are merged."""
    # PyTorch walks in the order in which the result lies in memory, which follows that of the largest input.
    axes = [axis for axis in range(-1, -len(largest.shape) - 1, -1) if largest.shape[axis] > 1]
    if largest.strides is not None and all(spec.strides for spec in tensors if spec.shape == largest.shape):
        axes.sort(key=largest.strides.__getitem__)
    breaks: set[int] = set()
    for spec in tensors:
        if spec.strides is None and spec.shape == largest.shape:
            continue
        strides, expected = spec.actual_strides, None
        for axis in axes:
            stride = strides[axis] if -axis <= len(strides) and spec.shape[axis] > 1 else 0
            if expected is not None and expected != stride:
                breaks.add(axis)
            expected = stride * largest.shape[axis]
    return len(breaks) + 1


def _is_dense(spec: TensorSpec) -> bool:
    return spec.strides is None or (0 not in spec.strides and spec.span_bytes == spec.nbytes)


def largest(tensors: list[TensorSpec]) -> TensorSpec:
    return (
        tensors[0]
        if tensors.count(tensors[0]) == len(tensors)
        else max(tensors, key=lambda spec: spec.stored_elements)
    )


def contiguous_copy(spec: TensorSpec) -> StreamingKernel:
    """What `contiguous()` launches inside an operator."""
    access = Access.CONTIGUOUS if spec.strides is None else Access.STRIDED
    walks = UNCOALESCED if transposes(spec, tensor_spec(spec.dtype, spec.shape)) else 1
    return StreamingKernel(
        access, spec.numel, spec.nbytes, float(spec.numel) * item_bytes(spec.dtype), walks=walks
    )


def transposes(source: TensorSpec, result: TensorSpec) -> bool:
    """Whether neighbours in the result lie apart in the source, so that a warp's loads are not coalesced."""
    axes = zip(result.shape, result.actual_strides, source.actual_strides, strict=False)
    return source.shape == result.shape and any(size > 1 and to == 1 and of > 1 for size, to, of in axes)
