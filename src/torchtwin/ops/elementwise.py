"""Operators that treat each element alone, of one tensor or of a list of them."""

import math
from dataclasses import replace
from functools import partial

from torchtwin.ops.calls import Call
from torchtwin.ops.dtypes import is_floating, item_bytes
from torchtwin.ops.entries import (
    Equivalent,
    Family,
    Operator,
    Traffic,
    by_bytes,
    each_once,
    operator_named,
    operator_of,
    total_bytes,
    written_bytes,
)
from torchtwin.ops.kernels import Access, StreamingKernel
from torchtwin.ops.strides import (
    UNCOALESCED,
    contiguous_copy,
    largest,
    merged_dimensions,
    transposes,
    walk_alike,
)

_FOREACH_CHUNK = 65536
_FOREACH_CHUNKS_PER_LAUNCH = 320
_FOREACH_TENSORS_PER_LAUNCH = 64


def _traffic(call: Call) -> Traffic:
    if call.is_in_place and (sparse := [spec for spec in call.input_tensors if spec.is_sparse]):
        return Traffic(2 * total_bytes(sparse), total_bytes(sparse))
    return each_once(call)


def _broadcast_result(call: Call, is_predicate: bool = False, mask_bytes: int = 0) -> int:
    if not (tensors := call.input_tensors):
        return 0
    width = max(len(spec.shape) for spec in tensors)
    shapes = [(1,) * (width - len(spec.shape)) + spec.shape for spec in tensors]
    elements = math.prod(max(sizes) for sizes in zip(*shapes, strict=True))
    widest = max(
        tensors, key=lambda spec: (is_floating(spec.dtype), bool(spec.shape), item_bytes(spec.dtype))
    )
    return elements * (1 if is_predicate else item_bytes(widest.dtype) + mask_bytes)


def pointwise_kernels(call: Call, moved: Traffic, needs_indices: bool = False) -> list[StreamingKernel]:
    tensors = call.input_tensors
    # A number on the host is passed by value. One on the GPU is a tensor that has to be broadcast.
    operands = [spec for spec in tensors + call.output_tensors[:1] if spec.shape or spec.device != "cpu"]
    operands = operands or tensors
    main, instructions = largest(operands), operator_of(call).instructions or 4
    elements = main.stored_elements if tensors[-1].is_sparse else max(main.numel, moved.written // 8)
    if needs_indices or not walk_alike(operands):
        # Each element takes a division for each dimension, and an address and a load for each tensor.
        walks = 0.1 + 0.1 * merged_dimensions(operands, main) + 0.2 * (len(tensors) + 1)
        if call.stem in ("clone", "copy") and transposes(tensors[-1], (call.output_tensors or tensors)[0]):
            walks *= UNCOALESCED
        return [StreamingKernel(Access.STRIDED, elements, *moved, instructions, walks)]
    dtypes = {spec.dtype for spec in operands} | {call.symbol("dtype") or main.dtype}
    # Converting on the fly rules out wide loads too. Only float32 to 16 bits has a kernel of its own.
    narrows = "copy" in call.name and tensors[-1].dtype == "float32" and moved.read == 2 * moved.written
    access = Access.STRIDED if len(dtypes - {"bool"}) > 1 and not narrows else Access.CONTIGUOUS
    return [StreamingKernel(access, elements, *moved, instructions, 0.7)]


def _on_a_copy(call: Call, moved: Traffic) -> list[StreamingKernel]:
    """There is a kernel only for the form that works in place."""
    return [contiguous_copy(call.input_tensors[0])] * (not call.is_in_place) + pointwise_kernels(call, moved)


def _power(call: Call, moved: Traffic) -> list[StreamingKernel]:
    is_multiplied = call.argument("exponent") in (2, 3)
    return [each._replace(instructions=4 if is_multiplied else 40) for each in pointwise_kernels(call, moved)]


POINTWISE = Operator(
    Family.ELEMENTWISE, traffic=_traffic, result_bytes=_broadcast_result, kernels=pointwise_kernels
)
POINTWISE.define("""abs acos acosh add addcmul addr angle asin asinh atan atan2 atanh bitwise_and
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor __and__ __or__ __xor__ __lshift__
    __rshift__ ceil celu clamp clamp_max clamp_min clip conj_physical copysign cosh deg2rad digamma erfinv exp2
    float_power floor floor_divide fmax fmin fmod frac glu hardshrink hardsigmoid hardswish hardtanh heaviside
    hypot ldexp leaky_relu lerp lgamma log10 logaddexp logaddexp2 logit log_sigmoid log_sigmoid_forward maximum
    minimum mul nan_to_num neg nextafter prelu _prelu_kernel rad2deg relu relu6 remainder round rrelu_with_noise
    rsub selu sgn sign sinc sinh softshrink square sub tan threshold trunc where xlogy complex polar
    _masked_scale mse_loss_backward smooth_l1_loss_backward huber_loss_backward binary_cross_entropy_backward
    batch_norm_elemt batch_norm_backward_elemt _amp_update_scale bucketize searchsorted""")
POINTWISE.define("""__irshift__ _add_relu _assert_async _functional_assert_async glu_jvp glu_backward_jvp linalg_cross
    soft_margin_loss_backward rrelu_with_noise_functional _transform_bias_rescale_qkv quantize_per_tensor
    quantize_per_channel quantize_per_tensor_dynamic dequantize int_repr _make_per_tensor_quantized_tensor
    _make_per_channel_quantized_tensor _fused_moving_avg_obs_fq_helper _fused_moving_avg_obs_fq_helper_functional
    _philox_key_fold_in _philox_key_split inductor::accumulate_grad_""")
POINTWISE.define_matching(r"_?fake_quantize_")
POINTWISE.define(
    "binomial poisson _standard_gamma _standard_gamma_grad _sample_dirichlet _dirichlet_grad",
    instructions=100,
)
POINTWISE.define("div true_divide sqrt rsqrt reciprocal exp addcdiv", instructions=10)
POINTWISE.define(
    "tanh sigmoid silu silu_backward log log1p log2 expm1 elu softplus silu_and_mul", instructions=16
)
POINTWISE.define("gelu erf erfc sin cos mish gelu_and_mul", instructions=24)
POINTWISE.define("gelu_backward", instructions=36)
POINTWISE.define(
    "eq ne lt le gt ge isfinite isinf isnan isneginf isposinf isin signbit "
    "logical_and logical_not logical_or logical_xor",
    result_bytes=partial(_broadcast_result, is_predicate=True),
)
POINTWISE.define("pow", kernels=_power)
POINTWISE.define("masked_fill", kernels=_on_a_copy)
POINTWISE.define("tril triu", kernels=partial(pointwise_kernels, needs_indices=True))
POINTWISE.define_matching("special_")
# A Triton kernel's results are among its arguments, which need not be of one shape.
POINTWISE.define_matching("triton_poi_", kernels=by_bytes, result_bytes=lambda _: 0)

_DROPOUT = replace(POINTWISE, instructions=28, result_bytes=partial(_broadcast_result, mask_bytes=1))
_DROPOUT.define("native_dropout")
_DROPOUT.define("dropout", result_bytes=_broadcast_result)
_DROPOUT.define(
    "_fused_dropout", equivalent=Equivalent("layers.fused_dropout", "aten::native_dropout", "gpu")
)

for _name, _function in {
    "_thnn_fused_lstm_cell": "recurrent.lstm_cell",
    "_thnn_fused_lstm_cell_backward_impl": "recurrent.lstm_cell_backward",
    "_thnn_fused_gru_cell": "recurrent.gru_cell",
    "_thnn_fused_gru_cell_backward": "recurrent.gru_cell_backward",
}.items():
    POINTWISE.define(_name, equivalent=Equivalent(_function, "elementwise operators", "gpu"))


def _fused(call: Call, moved: Traffic) -> list[StreamingKernel]:
    count = max(call.integer("kernels", default=1), 1)
    return by_bytes(call, Traffic(moved.read // count, moved.written // count)) * count


FUSED = "triton_poi_fused"
"""What `passes.fuse` makes of several operators."""
POINTWISE.define(FUSED, "inputs kernels", kernels=_fused)


def _filled_result(call: Call) -> int:
    like, size = call.tensor("self"), call.integers("size")
    elements = (
        math.prod(size) if size else like.numel if like else call.integer("end", "steps", "n", default=1)
    )
    return max(elements, 0) * item_bytes(call.symbol("dtype") or (like.dtype if like else "float32"))


_FILL = Operator(
    Family.FILL, traffic=lambda call: Traffic(0, written_bytes(call)), result_bytes=_filled_result
)
_FILL.define("""fill zero zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full scalar_tensor
    arange linspace eye randint randint_like random range logspace tril_indices triu_indices fft_fftfreq
    fft_rfftfreq bartlett_window blackman_window hamming_window hann_window kaiser_window
    _new_zeros_with_same_feature_meta _cudnn_init_dropout_state""")
_FILL.define(
    "bernoulli uniform rand _philox_uniform _philox_randint _fill_mem_eff_dropout_mask", instructions=28
)
_FILL.define(
    "normal randn rand_like randn_like exponential cauchy geometric log_normal normal_functional _philox_normal",
    instructions=36,
)


def _listed_traffic(call: Call, reads_first: bool = True, writes: bool = True) -> Traffic:
    first = total_bytes(call.tensors("self"))
    return Traffic(total_bytes(call.input_tensors) - first * (not reads_first), first * writes)


def _optimizer_traffic(call: Call) -> Traffic:
    read = total_bytes(call.input_tensors)
    return Traffic(read, read - total_bytes(call.tensors("grads")))


def _foreach(call: Call, moved: Traffic) -> list[StreamingKernel]:
    listed = call.tensors("self") or call.input_tensors
    chunks = max(sum(-(-spec.numel // _FOREACH_CHUNK) for spec in listed), 1)
    launches = max(-(-chunks // _FOREACH_CHUNKS_PER_LAUNCH), -(-len(listed) // _FOREACH_TENSORS_PER_LAUNCH))
    instructions = operator_named(call.stem.removeprefix("_foreach_")).instructions or 6
    elements = sum(spec.numel for spec in listed)
    return [
        StreamingKernel(Access.CONTIGUOUS, elements, *moved, instructions, blocks=chunks, launches=launches)
    ]


_FOREACH = Operator(Family.FOREACH, traffic=_listed_traffic, kernels=_foreach)
_FOREACH.define("_amp_foreach_non_finite_check_and_unscale")
_FOREACH.define("_foreach_copy _foreach_zero", traffic=partial(_listed_traffic, reads_first=False))
_FOREACH.define("_foreach_norm _foreach_max _foreach_powsum", traffic=partial(_listed_traffic, writes=False))
_FOREACH.define_matching("_foreach_")
Operator(Family.FUSED_OPTIMIZER, traffic=_optimizer_traffic, kernels=_foreach, instructions=40).define(
    "_fused_adam _fused_adamw _fused_sgd _fused_adagrad"
)
