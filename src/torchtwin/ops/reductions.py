"""Operators that combine elements: reductions, softmax, norms, scans, sorts and pooling."""

import math
import re
from collections.abc import Iterator
from functools import partial

from torchtwin.ops.calls import Call, TensorSpec
from torchtwin.ops.dtypes import item_bytes
from torchtwin.ops.elementwise import POINTWISE
from torchtwin.ops.entries import (
    UNPRICED,
    Equivalent,
    Family,
    Operator,
    Traffic,
    Wait,
    largest_input,
)
from torchtwin.ops.kernels import Access, StreamingKernel
from torchtwin.ops.steering import Control, counts_result, extent, holds, operand, whole
from torchtwin.ops.strides import contiguous_copy, is_contiguous, largest

_INTERPOLATES = re.compile(r"upsample_(bi|tri)?(linear|cubic)\dd$")
_BLOCK_THREADS = 1024


def _reduced_result(call: Call) -> int:
    source, axes = call.tensor("self"), call.integers("dim")
    if source is None or not source.shape or axes is None:
        return 0
    reduced = {axis % len(source.shape) for axis in axes}
    kept = math.prod(size for axis, size in enumerate(source.shape) if axis not in reduced)
    return kept * item_bytes(source.dtype)


def _reduction(call: Call, moved: Traffic) -> list[StreamingKernel]:
    source = largest(call.input_tensors)
    # Along the innermost dimension, each result takes a warp.
    axes = call.integers("dim") if source.shape and source.layout == "strided" else None
    is_inner = any(source.actual_strides[axis % len(source.shape)] == 1 for axis in axes or ())
    runs = _reduced_result(call) // item_bytes(source.dtype) * is_inner
    return [StreamingKernel(Access.REDUCTION, source.stored_elements, *moved, 2, runs=runs)]


_REDUCTION = Operator(Family.REDUCTION, result_bytes=_reduced_result, kernels=_reduction)
_REDUCTION.define("""sum nansum mean prod all any amax amin aminmax argmax argmin std var std_mean var_mean norm
    linalg_vector_norm linalg__powsum logsumexp count_nonzero trace dist _is_all_true _is_any_true
    batch_norm_stats batch_norm_backward_reduce mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy
    binary_cross_entropy_with_logits soft_margin_loss _aminmax native_norm hash_tensor batch_norm_update_stats
    batch_norm_gather_stats batch_norm_gather_stats_with_counts _sparse_sum _sparse_csr_sum _sparse_csr_prod""")
_REDUCTION.define("max min", variant=lambda call: POINTWISE if len(call.input_tensors) == 2 else None)
_REDUCTION.define("equal _nested_tensor_from_mask_left_aligned", waits_for=Wait.CONDITION)
_REDUCTION.define("bincount", waits_for=Wait.SHAPE, controls=counts_result("bins", "self"))
_REDUCTION.define("histc", equivalent=Equivalent("layers.histogram_of_integers", "the same on floats"))
_REDUCTION.define_matching("triton_(red|per)_", result_bytes=lambda _: 0)


def _gathered_first(tensors: list[TensorSpec]) -> list[StreamingKernel]:
    """Row-wise kernels take only contiguous tensors."""
    return [contiguous_copy(spec) for spec in tensors if spec.strides is not None and not is_contiguous(spec)]


def _softmax(call: Call, moved: Traffic) -> list[StreamingKernel]:
    tensors = call.input_tensors
    rows, backward = tensors[0], "backward" in call.name
    shape = max(rows.parts, default=rows.shape)
    width = shape[call.integer("dim", default=-1) % len(shape)] if shape else 1
    count = max(rows.numel // max(width, 1), 1)
    kernel = StreamingKernel(Access.SOFTMAX, rows.numel, *moved, walks=0.7 if backward else 1, blocks=count)
    if call.stem == "_softmax_backward_data" and len(tensors) > 1:
        # It first multiplies the gradient by the output, in a kernel of its own.
        product = StreamingKernel(Access.CONTIGUOUS, rows.numel, moved.read, rows.nbytes)
        return [product, kernel]
    return [*_gathered_first(tensors[:2]), kernel]


_SOFTMAX = Operator(Family.SOFTMAX, kernels=_softmax)
_SOFTMAX.define("softmax _safe_softmax log_softmax _masked_softmax _nested_tensor_softmax_with_shape")
for _name in ("_softmax", "_log_softmax"):
    _SOFTMAX.define(_name, equivalent=Equivalent(f"layers.{_name[1:]}", "a softmax with a cast"))
    _SOFTMAX.define(
        f"{_name}_backward_data",
        equivalent=Equivalent(f"layers.{_name[1:]}_backward", "the same with a cast"),
    )


def _normalization(call: Call, moved: Traffic) -> list[StreamingKernel]:
    tensors = call.input_tensors
    rows, backward = tensors[0], "backward" in call.name
    width = math.prod(call.integers("normalized_shape") or rows.shape[-1:])
    kernel = StreamingKernel(Access.NORM, rows.numel, *moved, blocks=max(rows.numel // max(width, 1), 1))
    # The gradients of the weight and bias take a second pass over both large tensors.
    second = [StreamingKernel(Access.REDUCTION, rows.numel, moved.read, 0)] if backward else []
    return [*_gathered_first(tensors[: 1 + backward]), kernel, *second]


def _batch_norm(call: Call, moved: Traffic) -> list[StreamingKernel]:
    """Statistics take a pass of their own, unless the running ones are used."""
    tensors = call.input_tensors
    flag = next((argument for argument in call.args if isinstance(argument, bool)), True)
    trains = "backward" in call.name or "group" in call.name or (flag and "_no_" not in call.name)
    source = tensors[0]
    by_channel = source.strides is None and len(source.shape) > 2 and "batch" in call.name
    if not trains:
        planes = math.prod(source.shape[:2]) * by_channel
        return [StreamingKernel(Access.BATCH_NORM, source.numel, *moved, walks=0.7, runs=planes)]
    kernel = StreamingKernel(
        Access.BATCH_NORM, source.numel, 2 * moved.read, moved.written, walks=2, launches=2
    )
    return [
        kernel._replace(access=Access.STATISTICS, blocks=max(source.shape[1], 1)) if by_channel else kernel
    ]


_NORM = Operator(Family.NORMALIZATION, kernels=_normalization)
_NORM.define(
    "native_layer_norm layer_norm rms_norm _fused_rms_norm _weight_norm_interface "
    "fused_add_rms_norm rmsnorm fused_add_rmsnorm"
)
# Apex's and Megatron-LM's, as traces show them.
for _way in ("", "Backward"):
    _NORM.define(f"FusedLayerNormAffineFunction{_way} FusedRMSNormAffineFunction{_way}")
    _SOFTMAX.define(f"ScaledSoftmax{_way} ScaledMaskedSoftmax{_way} ScaledUpperTriangMaskedSoftmax{_way}")
_SOFTMAX.define("scaled_masked_softmax_backward")
_NORM.define("native_group_norm native_group_norm_backward group_norm", kernels=_batch_norm)
_NORM.define(
    "_fused_rms_norm_backward",
    equivalent=Equivalent("layers.rms_norm_backward", "elementwise operators", "gpu"),
)

_BATCH_NORM = Operator(Family.BATCH_NORM, kernels=_batch_norm)
_BATCH_NORM.define("""native_batch_norm batch_norm _batch_norm_impl_index _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _batch_norm_with_update
    _batch_norm_no_update _batch_norm_with_update_functional quantized_batch_norm instance_norm""")
_BATCH_NORM.define(
    "cudnn_batch_norm", equivalent=Equivalent("layers.cudnn_batch_norm", "aten::native_batch_norm", "cuda")
)
_BATCH_NORM.define(
    "miopen_batch_norm", equivalent=Equivalent("layers.native_batch_norm", "aten::native_batch_norm", "rocm")
)
_BACKWARD = Equivalent("layers.batch_norm_backward", "aten::native_batch_norm_backward", "cuda")
_BATCH_NORM.define("cudnn_batch_norm_backward", equivalent=_BACKWARD)
_BATCH_NORM.define("miopen_batch_norm_backward", equivalent=_BACKWARD._replace(home="rocm"))


def _scan(call: Call, moved: Traffic) -> list[StreamingKernel]:
    return [StreamingKernel(Access.GATHER, call.input_tensors[0].stored_elements, *moved, launches=2)]


_SCAN = Operator(Family.SCAN, kernels=_scan)
_SCAN.define(
    "cumsum cumprod cummax cummin logcumsumexp _logcumsumexp _cummax_helper _cummin_helper nonzero_static"
)
_SCAN.define("nonzero", waits_for=Wait.SHAPE, controls=counts_result("mask", "self"))
_SCAN.define("masked_select", waits_for=Wait.SHAPE, controls=counts_result("mask", "mask"))


def _sort(call: Call, moved: Traffic, only_selects: bool = False) -> list[StreamingKernel]:
    """A radix sort moves keys and indices once for each byte of the key. Selection only reads."""
    keys = call.input_tensors[0]
    elements, passes = keys.stored_elements, item_bytes(keys.dtype)
    each = 0 if only_selects else moved.read + 8 * elements
    read, written = max(each, moved.read) * passes, max(each * passes, moved.written)
    return [StreamingKernel(Access.STRIDED, elements, read, written, walks=passes, launches=passes)]


def _runs(call: Call) -> Iterator[Control]:
    dim = call.argument("dim")
    yield Control(0, "runs", extent(call.outputs[0], dim or 0), sizes=() if dim is None else (whole(dim),))


_SORT, _selection = Operator(Family.SORT, kernels=_sort), partial(_sort, only_selects=True)
_SORT.define("sort argsort randperm coalesce mode")
_SORT.define("topk kthvalue median nanmedian", kernels=_selection)
_SORT.define("multinomial", kernels=_selection, controls=holds("probabilities", "self"))
_SORT.define("_coalesce", waits_for=Wait.LIBRARY)
_SORT.define("_unique _unique2", waits_for=Wait.SHAPE, controls=counts_result("distinct", "self"))
_SORT.define("unique_dim unique_consecutive", waits_for=Wait.SHAPE, controls=_runs)
UNPRICED.define("unique_dim_consecutive", waits_for=Wait.SHAPE, controls=_runs)


def _pooled_result(call: Call) -> int:
    source = call.tensor("self")
    if source is None or "backward" in call.name:
        return largest_input(call)
    if window := call.integers("kernel_size"):
        return source.dense_bytes // max(math.prod(call.integers("stride") or window), 1)
    if sizes := call.integers("output_size"):
        return math.prod(source.shape[: -len(sizes)]) * abs(math.prod(sizes)) * item_bytes(source.dtype)
    return largest_input(call)


def _pooling(call: Call, moved: Traffic) -> list[StreamingKernel]:
    tensors = call.input_tensors
    elements = largest(tensors + call.output_tensors).numel
    if _INTERPOLATES.match(call.base_name) and call.output_tensors and call.output_tensors[0].strides is None:
        # It has a thread for each pixel, which loops over the batch and the channels.
        shape = call.output_tensors[0].shape
        blocks = max(-(-math.prod(shape[2:]) // _BLOCK_THREADS), 1)
        elements = math.prod(shape[:2]) * blocks * _BLOCK_THREADS
        return [StreamingKernel(Access.STRIDED, elements, *moved, 10, 0.7, blocks)]
    if "backward" not in call.name:
        return [StreamingKernel(Access.STRIDED, elements, *moved, 10, 2 if "avg" in call.name else 0.8)]
    filling = StreamingKernel(Access.CONTIGUOUS, elements, 0, moved.written, 1)
    return [filling, StreamingKernel(Access.GATHER, elements, *moved, 10)]


def _pooled_positions(call: Call) -> Iterator[Control]:
    yield Control(operand(call, "indices"), "indices", math.prod(call.integers("output_size") or ()))


_POOLING = Operator(Family.POOLING, result_bytes=_pooled_result, kernels=_pooling)
_POOLING.define("max_unpool2d max_unpool3d", controls=_pooled_positions)
_POOLING.define_matching(r"(_|mkldnn_|quantized_)?(adaptive_|fractional_)?(max|avg)_(un)?pool|_?upsample_")
_POOLING.define_matching(r"(_|cudnn_)?(grid_sampler|affine_grid_generator)")
