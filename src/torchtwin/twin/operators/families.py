"""The family of kernel that an operator runs. Products, convolutions and attention have their own tables."""

import re
from enum import StrEnum
from functools import lru_cache

from torchtwin.twin.calls import Call
from torchtwin.twin.operators.attention import ATTENTION_SCHEMAS
from torchtwin.twin.operators.convolutions import CONVOLUTION_SCHEMAS, LEGACY_BACKWARD
from torchtwin.twin.operators.products import PRODUCT_READERS


class Family(StrEnum):
    VIEW = "view"
    BOOKKEEPING = "bookkeeping"
    """Allocations and questions about a tensor, which touch none of its elements."""
    SYNCHRONIZATION = "synchronization"
    COMMUNICATION = "communication"
    GEMM = "gemm"
    CONVOLUTION = "convolution"
    ATTENTION = "attention"
    NORMALIZATION = "normalization"
    BATCH_NORM = "batch_norm"
    SOFTMAX = "softmax"
    REDUCTION = "reduction"
    SCAN = "scan"
    SORT = "sort"
    POOLING = "pooling"
    ELEMENTWISE = "elementwise"
    FILL = "fill"
    FOREACH = "foreach"
    FUSED_OPTIMIZER = "fused_optimizer"
    GATHER = "gather"
    SCATTER = "scatter"
    COPY = "copy"
    OTHER = "other"


IDLE_FAMILIES = frozenset({Family.VIEW, Family.BOOKKEEPING, Family.SYNCHRONIZATION})
"""Those that launch no kernel."""

# In-place forms and those that end in _backward take the family of the plain name, unless they are listed.
_NAMES = {
    Family.VIEW: """view _unsafe_view view_as reshape reshape_as _reshape_alias alias detach lift lift_fresh t
        transpose permute swapaxes swapdims movedim moveaxis adjoint mT mH numpy_T matrix_H expand expand_as
        broadcast_to broadcast_tensors squeeze unsqueeze flatten unflatten ravel select slice narrow
        as_strided diagonal unfold split split_with_sizes unsafe_split unsafe_split_with_sizes chunk
        unsafe_chunk unbind tensor_split hsplit vsplit dsplit real imag view_as_real view_as_complex _conj
        conj _neg_view resolve_conj resolve_neg values _values indices _indices crow_indices col_indices
        ccol_indices row_indices contiguous to type_as _reinterpret_tensor _fw_primal _make_dual positive""",
    Family.BOOKKEEPING: """empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize
        resize_as resize_storage_bytes set set_data record_stream size stride numel dim sym_size sym_stride
        sym_numel sym_storage_offset is_contiguous is_same_size is_pinned is_coalesced _coalesced _nnz
        sparse_dim dense_dim result_type _has_compatible_shallow_copy_type _fused_sdp_choice
        _use_cudnn_ctc_loss _sparse_coo_tensor_with_dims_and_tensors _sparse_coo_tensor_unsafe
        _efficientzerotensor requires_grad _assert_tensor_metadata _record_function_enter
        _record_function_enter_new _record_function_exit _wrap_tensor_autograd _pin_memory pin_memory""",
    Family.SYNCHRONIZATION: "_local_scalar_dense item is_nonzero wait_tensor",
    Family.NORMALIZATION: """native_layer_norm layer_norm native_group_norm group_norm rms_norm
        _fused_rms_norm _weight_norm_interface fused_add_rms_norm rmsnorm fused_add_rmsnorm""",
    Family.BATCH_NORM: """native_batch_norm batch_norm _batch_norm_impl_index cudnn_batch_norm
        miopen_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional
        _native_batch_norm_legit_no_training _batch_norm_with_update _batch_norm_no_update instance_norm""",
    Family.SOFTMAX: """_softmax softmax _safe_softmax _log_softmax log_softmax _masked_softmax
        _softmax_backward_data _log_softmax_backward_data""",
    Family.REDUCTION: """sum nansum mean prod all any amax amin aminmax argmax argmin max min std var std_mean
        var_mean norm linalg_vector_norm linalg__powsum logsumexp count_nonzero equal trace dist _is_all_true
        _is_any_true histc bincount batch_norm_stats batch_norm_backward_reduce mse_loss l1_loss
        smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits""",
    Family.SCAN: "cumsum cumprod cummax cummin logcumsumexp nonzero masked_select",
    Family.SORT: """sort argsort topk kthvalue median randperm multinomial _unique _unique2 unique_dim
        unique_consecutive _coalesce coalesce""",
    Family.ELEMENTWISE: """abs acos acosh add addcdiv addcmul addr angle asin asinh atan atan2 atanh
        bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor __and__ __or__
        __xor__ __lshift__ __rshift__ ceil celu clamp clamp_max clamp_min clip conj_physical copysign cos cosh
        deg2rad digamma div elu eq erf erfc erfinv exp exp2 expm1 float_power floor floor_divide fmax fmin
        fmod frac ge gelu glu gt hardshrink hardsigmoid hardswish hardtanh heaviside hypot isfinite isinf
        isnan isneginf isposinf isin ldexp le leaky_relu lerp lgamma log log10 log1p log2 logaddexp logaddexp2
        logical_and logical_not logical_or logical_xor logit log_sigmoid log_sigmoid_forward lt masked_fill
        maximum minimum mish mul nan_to_num ne neg nextafter pow prelu _prelu_kernel rad2deg reciprocal relu
        relu6 remainder round rrelu_with_noise rsqrt rsub selu sgn sigmoid sign signbit silu sin sinc sinh
        softplus softshrink sqrt square sub tan tanh threshold true_divide trunc where xlogy tril triu complex
        polar native_dropout _fused_dropout dropout _masked_scale mse_loss_backward smooth_l1_loss_backward
        huber_loss_backward binary_cross_entropy_backward batch_norm_elemt batch_norm_backward_elemt
        _thnn_fused_lstm_cell _thnn_fused_gru_cell _thnn_fused_lstm_cell_backward_impl _amp_update_scale
        bucketize searchsorted silu_and_mul gelu_and_mul""",
    Family.FILL: """fill zero zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full
        scalar_tensor arange linspace eye rand rand_like randn randn_like randint randint_like normal uniform
        bernoulli random exponential""",
    Family.FOREACH: "_amp_foreach_non_finite_check_and_unscale",
    Family.FUSED_OPTIMIZER: "_fused_adam _fused_adamw _fused_sgd _fused_adagrad",
    Family.GATHER: """embedding index index_select gather take take_along_dim _unsafe_index embedding_bag
        _embedding_bag _embedding_bag_forward_only nll_loss_forward nll_loss2d_forward""",
    Family.SCATTER: """scatter scatter_add scatter_reduce index_put _index_put_impl _unsafe_index_put
        index_add index_copy index_fill index_reduce put masked_scatter embedding_backward
        embedding_dense_backward _embedding_bag_backward _embedding_bag_dense_backward
        _embedding_bag_sparse_backward nll_loss_backward nll_loss2d_backward""",
    Family.COPY: """copy _to_copy clone _copy_from lift_fresh_copy cat _cat concat stack _chunk_cat
        split_with_sizes_copy repeat repeat_interleave flip roll constant_pad_nd slice_scatter select_scatter
        as_strided_scatter diagonal_scatter diag_embed slice_backward select_backward diagonal_backward
        unfold_backward as_strided_backward pixel_shuffle pixel_unshuffle channel_shuffle im2col col2im""",
}
_FAMILIES = {
    **{name: family for family, names in _NAMES.items() for name in names.split()},
    **dict.fromkeys(PRODUCT_READERS, Family.GEMM),
    **dict.fromkeys([*CONVOLUTION_SCHEMAS, LEGACY_BACKWARD], Family.CONVOLUTION),
    **dict.fromkeys(ATTENTION_SCHEMAS, Family.ATTENTION),
}
_PATTERNS = (
    (r"_foreach_", Family.FOREACH),
    (r"_?(adaptive_|fractional_)?(max|avg)_(un)?pool|_?upsample_|grid_sampler", Family.POOLING),
    (r"special_|triton_poi_", Family.ELEMENTWISE),
    (r"triton_(red|per)_", Family.REDUCTION),
    (r"(reflection|replication)_pad|\w+_copy$", Family.COPY),
)
_NAMESPACES = {"cuda": Family.SYNCHRONIZATION, "profiler": Family.BOOKKEEPING, "prim": Family.BOOKKEEPING}


def family(call: Call) -> Family:
    if call.collective is not None:
        return Family.COMMUNICATION
    found = _family_of_name(call.name)
    if found is Family.VIEW and call.base_name in ("to", "type_as") and _converts(call):
        return Family.COPY
    if found is Family.REDUCTION and call.base_name in ("max", "min") and len(call.input_tensors) == 2:
        return Family.ELEMENTWISE
    return found


@lru_cache(maxsize=4096)
def _family_of_name(name: str) -> Family:
    namespace, _, base = name.rpartition("::")
    if name == "c10d::wait":
        return Family.SYNCHRONIZATION
    plain = base.removesuffix("_")
    found = _NAMESPACES.get(namespace) or _FAMILIES.get(base) or _FAMILIES.get(plain)
    if found is not None:
        return found
    forward = _FAMILIES.get(plain.removesuffix("_backward"))
    if forward in (Family.NORMALIZATION, Family.BATCH_NORM, Family.SOFTMAX, Family.ELEMENTWISE):
        return forward
    return next((family for pattern, family in _PATTERNS if re.match(pattern, plain)), Family.OTHER)


def _converts(call: Call) -> bool:
    pairs = zip(call.input_tensors[:1], call.output_tensors, strict=False)
    return any((before.dtype, before.device) != (after.dtype, after.device) for before, after in pairs)
