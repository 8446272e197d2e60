"""Operators that move elements: between devices, between dtypes, or into another arrangement."""

import math
from dataclasses import replace
from functools import partial

from msgspec import structs

from torchtwin.ops.calls import Call
from torchtwin.ops.dtypes import item_bytes
from torchtwin.ops.elementwise import pointwise_kernels
from torchtwin.ops.entries import Family, Operator, Traffic, Wait, destinations, total_bytes, written_bytes
from torchtwin.ops.kernels import Access, StreamingKernel
from torchtwin.ops.steering import counts_result
from torchtwin.ops.strides import has_wide_rows


def crosses_host_link(call: Call) -> bool:
    """Whether it copies between the host's memory and a device's."""
    if call.stem not in ("copy", "_to_copy", "to", "_copy_from"):
        return False
    devices = {spec.device for spec in call.input_tensors + call.output_tensors}
    devices.add((call.symbol("device") or next(iter(devices), "")).partition(":")[0])
    return "cpu" in devices and len(devices) > 1


def _blocks(call: Call) -> bool:
    """A copy that is not `non_blocking` waits for its stream, in either direction."""
    return crosses_host_link(call) and not any(each is True for each in call.args)


def _copied_result(call: Call) -> int:
    dtype = call.symbol("dtype")
    return sum(spec.numel * item_bytes(dtype or spec.dtype) for spec in call.input_tensors)


def _repeated_result(call: Call) -> int:
    return _copied_result(call) * abs(math.prod(call.integers("repeats") or ()))


def _whole_gradient(call: Call) -> int:
    sizes, tensors = call.integers("input_sizes"), call.input_tensors
    return abs(math.prod(sizes)) * item_bytes(tensors[0].dtype) if sizes and tensors else _copied_result(call)


def _overwriting(call: Call) -> Traffic:
    return Traffic(total_bytes(call.input_tensors) - total_bytes(destinations(call)), written_bytes(call))


def _transfer(call: Call, moved: Traffic) -> list[StreamingKernel]:
    if not crosses_host_link(call):
        return pointwise_kernels(call, moved)
    pinned = any(spec.pinned for spec in call.input_tensors + call.output_tensors)
    return [StreamingKernel(Access.HOST_LINK if pinned else Access.PAGEABLE, 0, moved.read, 0)]


def _rearranging(call: Call, moved: Traffic, joins: bool = False) -> list[StreamingKernel]:
    tensors = call.input_tensors
    elements, walks = (
        moved.written / item_bytes(tensors[0].dtype),
        1.3 if any(spec.strides for spec in tensors) else 0.7,
    )
    is_wide = joins and all(has_wide_rows(spec, spec.shape[-1:]) for spec in tensors)
    access = Access.CONTIGUOUS if is_wide else Access.STRIDED
    if joins and not is_wide and call.integer("dim") == 1 and len(tensors[0].shape) > 3:
        access, walks = Access.JOIN, 1
    return [StreamingKernel(access, elements, *moved, walks=walks, launches=-(-len(tensors) // 64))]


def _padding(call: Call, moved: Traffic) -> list[StreamingKernel]:
    """The result is filled, then a part is copied in."""
    part, elements = call.input_tensors[-1], moved.written / item_bytes(call.input_tensors[0].dtype)
    filling = StreamingKernel(Access.CONTIGUOUS, elements, moved.read - part.nbytes, moved.written)
    return [filling, StreamingKernel(Access.STRIDED, part.stored_elements, part.nbytes, part.nbytes)]


def _counts_repeats(call: Call) -> bool:
    """A tensor of counts is summed, unless `output_size` gives its sum."""
    counts_first = call.overload == "Tensor" or (len(call.args) <= 2 and len(call.input_tensors) < 2)
    known = structs.replace(call, overload="Tensor" if counts_first else "self_Tensor")
    return (counts_first or known.tensor("repeats") is not None) and known.integer(
        "output_size", default=-1
    ) < 0


_COPY = Operator(Family.COPY, result_bytes=_copied_result, kernels=_rearranging)
_COPY.define(
    "_cat concat _chunk_cat flip roll diag_embed pixel_shuffle pixel_unshuffle channel_shuffle im2col col2im"
)
_COPY.define("""block_diag rot90 native_channel_shuffle lu_unpack to_mkldnn _mkldnn_transpose _cudnn_rnn_flatten_weight
    mkldnn_reorder_conv2d_weight mkldnn_reorder_conv3d_weight _convert_weight_to_int4pack
    _convert_weight_to_int4pack_for_cpu _dyn_quant_pack_4bit_weight _copy_from_and_resize copy_sparse_to_sparse
    _nested_from_padded _nested_from_padded_and_nested_example _nested_from_padded_tensor _nested_tensor_from_mask
    _nested_tensor_from_tensor_list _nested_select_backward _nested_sum_backward to_padded_tensor
    _jagged_to_padded_dense_forward _padded_dense_to_jagged_forward""")
_COPY.define("cat stack _stack", kernels=partial(_rearranging, joins=True))
_COPY.define("repeat", result_bytes=_repeated_result)
_COPY.define(
    "repeat_interleave",
    waits_for=Wait.SHAPE,
    waits_if=_counts_repeats,
    controls=counts_result("lengths", "self"),
)
_COPY.define("clone lift_fresh_copy", kernels=pointwise_kernels)
_COPY.define("slice_backward select_backward", result_bytes=_whole_gradient, kernels=_padding)
_COPY.define(
    """constant_pad_nd slice_scatter select_scatter as_strided_scatter diagonal_scatter diagonal_backward
    unfold_backward as_strided_backward _to_dense""",
    kernels=_padding,
)
_COPY.define_matching(r"(reflection|replication)_pad\w+_backward", kernels=_padding)
_COPY.define_matching(r"(reflection|replication)_pad|\w+_copy$")

_TRANSFER = replace(_COPY, kernels=_transfer, waits_for=Wait.COPY, waits_if=_blocks)
_TRANSFER.define("_to_copy _copy_from")
_TRANSFER.define("copy", traffic=_overwriting)


def _if_it_converts(call: Call) -> Operator | None:
    pairs = zip(call.input_tensors[:1], call.output_tensors, strict=False)
    converts = any((before.dtype, before.device) != (after.dtype, after.device) for before, after in pairs)
    return _TRANSFER if converts else None


Operator(Family.VIEW).define("to type_as", waits_for=Wait.COPY, waits_if=_blocks, variant=_if_it_converts)
