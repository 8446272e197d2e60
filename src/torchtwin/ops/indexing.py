"""Operators that read or write at given positions: gathers, scatters, embeddings and class losses."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from torchtwin.ops.calls import Call, TensorSpec
from torchtwin.ops.dtypes import MASKS, is_floating, item_bytes
from torchtwin.ops.entries import UNPRICED, Family, Operator, Traffic, Wait, total_bytes
from torchtwin.ops.kernels import Access, StreamingKernel
from torchtwin.ops.steering import Control, ControlKind, extent, holds, operand, spec_of, whole
from torchtwin.ops.strides import has_wide_rows, largest

_Picker = Callable[[Call, TensorSpec, list[TensorSpec]], int]
"""How many elements of a source some indices select."""


def _elements(call: Call, source: TensorSpec, indices: list[TensorSpec]) -> int:
    return indices[0].numel


def _slices(call: Call, source: TensorSpec, indices: list[TensorSpec]) -> int:
    return indices[0].numel * source.numel // max(source.shape[call.integer("dim") % len(source.shape)], 1)


def _broadcast_indices(call: Call, source: TensorSpec, indices: list[TensorSpec]) -> int:
    if any(index.dtype == "bool" for index in indices):
        return source.numel
    listed = call.argument("indices", "mask")
    axes = [axis for axis, item in enumerate(listed if isinstance(listed, tuple) else (listed,)) if item]
    kept = math.prod(size for axis, size in enumerate(source.shape) if axis not in axes)
    return max(index.numel for index in indices) * kept


def _picked_bytes(picks: _Picker, call: Call, indices: list[TensorSpec]) -> int:
    source = call.input_tensors[0]
    return (picks(call, source, indices) if indices and source.shape else source.numel) * item_bytes(
        source.dtype
    )


def _gathering(picks: _Picker, call: Call, reduces: bool = False) -> Traffic:
    """Only the rows that are asked for are read."""
    if not call.input_tensors:
        return Traffic(0, 0)
    indices, results = call.input_tensors[1:], total_bytes(call.output_tensors)
    picked = results if call.output_tensors and not reduces else _picked_bytes(picks, call, indices)
    return Traffic(picked + total_bytes(indices), results or picked)


def _scattering(picks: _Picker | None, call: Call) -> Traffic:
    """In place, only the rows that are named are touched. Otherwise the whole result is written first."""
    if not call.input_tensors:
        return Traffic(0, 0)
    first, *others = call.input_tensors
    indices = [spec for spec in others if not is_floating(spec.dtype)]
    touched = _picked_bytes(picks, call, indices) if picks else total_bytes(others[-1:])
    copied = 0 if call.is_in_place else total_bytes(call.output_tensors) or first.dense_bytes
    return Traffic(copied + total_bytes(others), copied + touched)


def _indexed(call: Call, moved: Traffic) -> list[StreamingKernel]:
    return [StreamingKernel(Access.GATHER, min(moved) / item_bytes(call.input_tensors[0].dtype), *moved)]


def _by_rows(call: Call, moved: Traffic) -> list[StreamingKernel]:
    """Since PyTorch 2.8 whole rows are copied 16 bytes at a time, with no address to work out for each element."""
    source, index = call.input_tensors[0], call.input_tensors[-1]
    on_first_axis = {
        "embedding": True,
        "index_select": call.argument("dim") == 0,
        "gather": call.argument("dim") == 0 and index.actual_strides[1:] == (0,),
        "index": call.argument("indices") == (index,) and index.dtype not in MASKS,
    }
    if on_first_axis.get(call.base_name) and has_wide_rows(source, source.shape[1:]):
        return [StreamingKernel(Access.CONTIGUOUS, moved.written / item_bytes(source.dtype), *moved, 2)]
    return (_advanced_indexing if call.base_name == "index" else _indexed)(call, moved)


def _advanced_indexing(call: Call, moved: Traffic) -> list[StreamingKernel]:
    source = call.input_tensors[0]
    if _is_masked_fill(call):
        return [StreamingKernel(Access.STRIDED, source.numel, source.nbytes, source.nbytes)]
    indices = call.tensors("indices")
    kernels = [StreamingKernel(Access.GATHER, min(moved) / item_bytes(source.dtype), *moved, walks=0.7)]
    for mask in (spec for spec in indices if spec.dtype in MASKS):  # They are counted, and then listed.
        kernels.append(StreamingKernel(Access.REDUCTION, 2 * mask.numel, 2 * mask.nbytes, 0, launches=4))
    if (
        call.argument("accumulate") is True and indices
    ):  # To add up repeats in order, it checks and sorts the indices.
        count = largest(indices).numel
        kernels.append(StreamingKernel(Access.STRIDED, count, 64 * count, 64 * count, walks=4, launches=10))
    return kernels


def _is_masked_fill(call: Call) -> bool:
    """Whether it puts one number at one mask, which PyTorch does without listing the positions."""
    indices, value = call.tensors("indices"), call.tensor("values")
    is_number = value is not None and value.numel == 1 and value.device == "cpu"
    return (
        is_number
        and len(indices) == 1
        and indices[0].dtype in MASKS
        and call.argument("accumulate") is not True
    )


def _indexing_waits(call: Call) -> bool:
    """A mask is first turned into positions, and indices on the host are first copied over."""
    source, indices = call.tensor("self"), call.tensors("indices")
    return not _is_masked_fill(call) and any(
        index.dtype in MASKS or (source is not None and index.device != source.device) for index in indices
    )


def _along_dim(call: Call) -> Iterator[Control]:
    table = spec_of(call, "self")
    yield Control(
        operand(call, "index"), "indices", extent(table, call.argument("dim")), table_bytes=table.nbytes
    )


def _flat(call: Call) -> Iterator[Control]:
    yield Control(operand(call, "index"), "indices", spec_of(call, "self").numel)


def _advanced(call: Call) -> Iterator[Control]:
    source, indices = spec_of(call, "self"), call.argument("indices")
    dim, at, indexed = 0, operand(call, "indices"), 1
    found = []
    for index in indices if isinstance(indices, tuple) else ():
        if not isinstance(index, TensorSpec):
            dim += 1
            continue
        is_mask = index.dtype in MASKS
        width = len(index.shape) if is_mask else 1
        size = None if is_mask else source.shape[dim]
        found.append(Control(at, "mask" if is_mask else "indices", size, table_bytes=source.nbytes))
        indexed *= math.prod(source.shape[dim : dim + width])
        dim, at = dim + width, at + 1
    puts, slice_size = "put" in call.name, source.numel // indexed if indexed else 0
    picked = call.argument("values") if puts else (call.outputs or (None,))[0]
    if len(found) == 1 and found[0].kind == "mask" and isinstance(picked, TensorSpec) and slice_size:
        is_whole = not puts or picked.numel > slice_size
        found[0] = found[0]._replace(size=picked.numel // slice_size if is_whole else None)
    yield from found


_GATHER = Operator(Family.GATHER, traffic=partial(_gathering, _elements), kernels=_indexed)
_GATHER.define("take_along_dim")
_GATHER.define("take", controls=_flat)
_GATHER.define("gather", kernels=_by_rows, controls=_along_dim)
_GATHER.define("index_select", traffic=partial(_gathering, _slices), kernels=_by_rows, controls=_along_dim)
_INDEX = replace(_GATHER, traffic=partial(_gathering, _broadcast_indices), controls=_advanced)
_INDEX.define("index", kernels=_by_rows, waits_for=Wait.INDICES, waits_if=_indexing_waits)
_INDEX.define("_unsafe_index")
UNPRICED.define("_unsafe_masked_index _unsafe_masked_index_put_accumulate")

_SCATTER = Operator(
    Family.SCATTER, traffic=partial(_scattering, _elements), kernels=_indexed, controls=_along_dim
)
_SCATTER.define("scatter scatter_add scatter_reduce")
_SCATTER.define("torchtitan::deterministic_scatter_add", "self index src", controls=None)
_SCATTER.define("put", controls=_flat)
_SCATTER.define("index_fill", traffic=partial(_scattering, _slices))
_SCATTER.define("index_add index_copy index_reduce", traffic=partial(_scattering, None))
_PUT = replace(
    _SCATTER, traffic=partial(_scattering, _broadcast_indices), kernels=_advanced_indexing, controls=_advanced
)
_PUT.define("index_put _index_put_impl", waits_for=Wait.INDICES, waits_if=_indexing_waits)
_PUT.define("_unsafe_index_put")
_PUT.define("masked_scatter", kernels=_indexed, controls=holds("mask", "mask"))
UNPRICED.define("masked_scatter_backward", controls=holds("mask", "mask"))


def _into_zeros(call: Call, moved: Traffic, launches: int = 1) -> list[StreamingKernel]:
    first = call.input_tensors[0]
    elements = moved.written / item_bytes(first.dtype)
    adding = StreamingKernel(Access.GATHER, min(first.numel, elements), moved.read, 0, launches=launches)
    return [StreamingKernel(Access.CONTIGUOUS, elements, 0, moved.written, 1), adding]


def _bags(call: Call, moved: Traffic, launches: int = 1) -> list[StreamingKernel]:
    elements = moved.read / item_bytes(call.input_tensors[0].dtype)
    return [StreamingKernel(Access.STRIDED, elements, *moved, launches=launches)]


def _table_gradient(call: Call) -> Traffic:
    if not call.input_tensors:
        return Traffic(0, 0)
    first, *others = call.input_tensors
    width = (first.shape[-1] if first.shape else 1) * item_bytes(first.dtype)
    touched, table = others[0].numel * width if others else 0, call.integer("num_weights") * width
    return Traffic(
        total_bytes(call.input_tensors) + touched, (total_bytes(call.output_tensors) or table) + touched
    )


def _rows(call: Call) -> Iterator[Control]:
    table = spec_of(call, "weight", "self")
    yield Control(operand(call, "indices"), "indices", table.shape[0], table_bytes=table.nbytes)
    if call.tensor("offsets"):
        kind: ControlKind = "bounds" if call.argument("include_last_offset") is True else "starts"
        yield Control(operand(call, "offsets"), kind, spec_of(call, "indices").numel)


def _gradient_rows(call: Call) -> Iterator[Control]:
    yield Control(operand(call, "indices"), "indices", whole(call.argument("num_weights")))
    if offsets := call.tensor("offsets"):
        kind: ControlKind = "bounds" if offsets.numel > extent(call.argument("grad"), 0) else "starts"
        yield Control(operand(call, "offsets"), kind, spec_of(call, "indices").numel)


_GATHER.define("embedding", traffic=partial(_gathering, _slices), kernels=_by_rows, controls=_rows)
UNPRICED.define("embedding_renorm", controls=_rows)
_BAG = replace(_GATHER, traffic=partial(_gathering, _slices, reduces=True), kernels=_bags)
_BAG.define("embedding_bag")
UNPRICED.define("_embedding_bag_per_sample_weights_backward")
_BAG.define("_embedding_bag _embedding_bag_forward_only", controls=_rows)

_SORTING_LAUNCHES = 8
_TABLE_GRADIENT = Operator(
    Family.SCATTER, traffic=_table_gradient, kernels=partial(_into_zeros, launches=_SORTING_LAUNCHES)
)
_TABLE_GRADIENT.define("embedding_backward")
_TABLE_GRADIENT.define("embedding_dense_backward", controls=_gradient_rows)
_BAG_GRADIENT = replace(_TABLE_GRADIENT, kernels=partial(_bags, launches=_SORTING_LAUNCHES))
_BAG_GRADIENT.define("_embedding_bag_sparse_backward")
_BAG_GRADIENT.define("_embedding_bag_backward _embedding_bag_dense_backward", controls=_gradient_rows)


def _classes(call: Call) -> Iterator[Control]:
    shape, ignored = spec_of(call, "self").shape, call.argument("ignore_index")
    count = shape[1] if len(shape) > 1 else extent(shape, 0)
    yield Control(
        operand(call, "target"), "indices", count, ignored=ignored if type(ignored) is int else None
    )


def _scores_gradient(call: Call) -> Traffic:
    scores, targets = call.input_tensors[1:2], call.input_tensors[2:]
    return Traffic(total_bytes(targets), total_bytes(call.output_tensors or scores))


_GATHER.define(
    "nll_loss_forward nll_loss2d_forward",
    traffic=partial(_gathering, _elements, reduces=True),
    controls=_classes,
)
_SCATTER.define(
    "nll_loss_backward nll_loss2d_backward", traffic=_scores_gradient, kernels=_into_zeros, controls=_classes
)
UNPRICED.define("multi_margin_loss multi_margin_loss_backward", controls=_classes)
