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
    contiguous _reinterpret_tensor _fw_primal _make_dual positive""")

_BOOKKEEPING = Operator(Family.BOOKKEEPING)
_BOOKKEEPING.define("""empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize resize_as
    resize_storage_bytes set set_data record_stream size stride numel dim sym_size sym_stride sym_numel
    sym_storage_offset is_contiguous is_same_size is_pinned is_coalesced _coalesced _nnz sparse_dim dense_dim
    result_type _has_compatible_shallow_copy_type _fused_sdp_choice _use_cudnn_ctc_loss
    _sparse_coo_tensor_unsafe _efficientzerotensor requires_grad _assert_tensor_metadata _record_function_enter
    _record_function_enter_new _record_function_exit _wrap_tensor_autograd pin_memory profiler::* prim::*""")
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
_WAIT.define("_local_scalar_dense item", waits_for=Wait.VALUE)
_WAIT.define("is_nonzero", waits_for=Wait.CONDITION)
