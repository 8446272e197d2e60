"""Operators that launch no kernel: views, allocations, questions about a tensor, and waits."""

import math
from collections.abc import Iterator

from torchtwin.ops.calls import Call
from torchtwin.ops.entries import Equivalent, Family, Operator, Wait
from torchtwin.ops.steering import Control, extent, operand, spec_of, whole

Operator(Family.VIEW).define("""view _unsafe_view view_as reshape reshape_as _reshape_alias alias detach lift
    lift_fresh t transpose permute swapaxes swapdims movedim moveaxis adjoint mT mH numpy_T matrix_H expand
    expand_as broadcast_to broadcast_tensors squeeze unsqueeze flatten unflatten ravel select slice narrow
    as_strided diagonal unfold split split_with_sizes unsafe_split unsafe_split_with_sizes chunk unsafe_chunk
    unbind tensor_split hsplit vsplit dsplit real imag view_as_real view_as_complex _conj conj _neg_view
    resolve_conj resolve_neg values _values indices _indices crow_indices col_indices ccol_indices row_indices
    contiguous _reinterpret_tensor _fw_primal _make_dual positive _lazy_clone slice_inverse _mkldnn_reshape
    _nested_get_values _nested_view_from_buffer _nested_view_from_jagged _sparse_broadcast_to""")

_BOOKKEEPING = Operator(Family.BOOKKEEPING)
_BOOKKEEPING.define("""empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize resize_as
    resize_storage_bytes set set_data shallow_copy_data record_stream size stride numel dim sym_size sym_stride
    sym_numel
    sym_storage_offset is_contiguous is_same_size is_pinned is_coalesced _coalesced _nnz sparse_dim dense_dim
    result_type _has_compatible_shallow_copy_type _fused_sdp_choice _use_cudnn_ctc_loss
    _sparse_coo_tensor_unsafe _efficientzerotensor requires_grad _assert_tensor_metadata _record_function_enter
    _record_function_enter_new _record_function_exit _wrap_tensor_autograd pin_memory profiler::* prim::*""")
_BOOKKEEPING.define("""_assert_scalar _functional_assert_scalar sym_constrain_range sym_constrain_range_for_size
    _functional_sym_constrain_range _functional_sym_constrain_range_for_size _make_dep_token _print _dimI _dimV
    _has_same_storage_numel is_set_to _resize_output _use_miopen_ctc_loss _empty_affine_quantized
    _empty_per_channel_affine_quantized empty_quantized q_scale q_zero_point q_per_channel_axis q_per_channel_scales
    q_per_channel_zero_points qscheme from_file _nested_get_jagged_dummy _nested_get_lengths _nested_get_max_seqlen
    _nested_get_min_seqlen _nested_get_offsets _nested_get_ragged_idx _nested_tensor_size _nested_tensor_strides
    _nested_tensor_storage_offsets _nested_compute_contiguous_strides_offsets _sparse_compressed_tensor_with_dims
    _sparse_coo_tensor_with_dims sparse_compressed_tensor sparse_coo_tensor sparse_resize sparse_resize_and_clear
    resize_as_sparse inductor::_alloc_from_pool""")
_BOOKKEEPING.define("torchtwin::fused_away")
_BOOKKEEPING.define("_pin_memory", equivalent=Equivalent("layers.pin_memory", "aten::clone"))


def _coordinates(call: Call) -> Iterator[Control]:
    sizes = tuple(extent(call.argument("size"), dim) for dim in range(whole(call.argument("sparse_dim"))))
    values = spec_of(call, "values")
    row_bytes = values.nbytes // max(extent(values, 0), 1)
    yield Control(
        operand(call, "indices"), "coordinates", sizes=sizes, table_bytes=math.prod(sizes) * row_bytes
    )


_BOOKKEEPING.define("_sparse_coo_tensor_with_dims_and_tensors", controls=_coordinates)

_WAIT = Operator(Family.SYNCHRONIZATION)
_WAIT.define("wait_tensor c10d::wait cuda::*")
_WAIT.define("cuda::graph_launch", opaque=True)
_WAIT.define("_local_scalar_dense item", waits_for=Wait.VALUE)
_WAIT.define("is_nonzero", waits_for=Wait.CONDITION)
