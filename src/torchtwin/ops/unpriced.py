"""Operators with no model of their cost, of which something else is known. They are priced by their bytes."""

from collections.abc import Iterator

from torchtwin.ops.calls import Call
from torchtwin.ops.entries import UNKNOWN_OPERATOR, Equivalent, Wait
from torchtwin.ops.steering import Control, extent, holds, operand, spec_of, whole

UNKNOWN_OPERATOR.define("allclose", waits_for=Wait.CONDITION)
UNKNOWN_OPERATOR.define("_linalg_check_errors _to_sparse", waits_for=Wait.LIBRARY)
UNKNOWN_OPERATOR.define(
    "linalg_cholesky_ex cholesky linalg_inv_ex _linalg_solve_ex cholesky_inverse linalg_lu_factor_ex",
    controls=holds("positive_definite", "self"),
)
UNKNOWN_OPERATOR.define(
    "_pack_padded_sequence",
    equivalent=Equivalent("recurrent.pack", "the same, with the lengths on the host", "cpu"),
)


def _labels(call: Call) -> Iterator[Control]:
    yield Control(operand(call, "targets"), "indices", extent(call.argument("log_probs"), -1))


def _segments(call: Call) -> Iterator[Control]:
    by_lengths = call.argument("lengths") is not None
    name = "lengths" if by_lengths else "offsets"
    if len(spec_of(call, name).shape) == 1:
        yield Control(
            operand(call, name), "lengths" if by_lengths else "bounds", extent(call.argument("data"), 0)
        )


UNKNOWN_OPERATOR.define("_ctc_loss _ctc_loss_backward", controls=_labels)
UNKNOWN_OPERATOR.define("segment_reduce _segment_reduce_backward", controls=_segments)


def _lookups(call: Call) -> Iterator[Control]:
    rows, nbytes = whole(call.argument("rows")), spec_of(call, "weights").nbytes
    yield Control(operand(call, "indices"), "indices", rows, table_bytes=nbytes)
    yield Control(operand(call, "offsets"), "bounds", spec_of(call, "indices").numel)


def _checked(call: Call) -> Iterator[Control]:
    yield Control(operand(call, "rows"), "lengths", spec_of(call, "rows").numel)  # one row in each table
    yield Control(operand(call, "indices"), "indices", 1)
    yield Control(operand(call, "offsets"), "bounds", spec_of(call, "indices").numel)


def _permuted(call: Call) -> Iterator[Control]:
    yield Control(operand(call, "order"), "indices", extent(call.argument("lengths"), 0))
    yield Control(operand(call, "lengths"), "lengths", spec_of(call, "values").numel)


LOOKUP, LOOKUP_BACKWARD = "torchtwin::table_lookup", "torchtwin::table_lookup_backward"
"""FBGEMM's many table lookups, in the one form that `passes.with_plain_lookups` gives them."""
_LOOKUP = "FBGEMM's lookup if installed, else embedding_bag, on tables of equal size"
UNKNOWN_OPERATOR.define(
    LOOKUP,
    "weights indices offsets scales state tables rows",
    controls=_lookups,
    equivalent=Equivalent("embeddings.lookup", _LOOKUP),
)
UNKNOWN_OPERATOR.define(
    LOOKUP_BACKWARD,
    "grad weights indices offsets state tables rows",
    controls=_lookups,
    equivalent=Equivalent("embeddings.lookup_backward", f"the backward pass of {_LOOKUP}"),
)
UNKNOWN_OPERATOR.define(
    "fbgemm::bounds_check_indices",
    "rows indices offsets",
    controls=_checked,
    equivalent=Equivalent("embeddings.bounds_check", "aten::aminmax", "fbgemm"),
)
UNKNOWN_OPERATOR.define(
    "fbgemm::permute_1D_sparse_data fbgemm::permute_2D_sparse_data",
    "order lengths values",
    controls=_permuted,
    equivalent=Equivalent("embeddings.permute_sparse_data", "aten::index_select", "fbgemm"),
)
UNKNOWN_OPERATOR.define(
    "fbgemm::asynchronous_complete_cumsum",
    equivalent=Equivalent("embeddings.complete_cumsum", "aten::cumsum", "fbgemm"),
)
UNKNOWN_OPERATOR.define(
    "fbgemm::asynchronous_inclusive_cumsum fbgemm::asynchronous_exclusive_cumsum",
    equivalent=Equivalent("embeddings.cumsum", "aten::cumsum", "fbgemm"),
)
UNKNOWN_OPERATOR.define(
    "fbgemm::permute_pooled_embs fbgemm::permute_pooled_embs_auto_grad",
    equivalent=Equivalent("embeddings.permute_pooled", "aten::clone"),
)
