"""The results of common operators, from their arguments. A profiler trace does not record them."""

import re
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

from msgspec.structs import replace

from torchtwin.ops import (
    Symbol,
    TensorSpec,
    Unknown,
    contiguous_strides,
    is_floating,
    item_bytes,
    tensor_spec,
)

Rule = Callable[..., Any]

_TO_BOOL = re.compile("eq|ne|[lg][te]|is(nan|inf|neginf|posinf)|signbit|logical_.*")
_TO_FLOAT = re.compile("div|r?sqrt|exp|log(2|1p)?|sin|cos|tanh|sigmoid|erf|reciprocal")
_INT64 = Symbol("dtype", "int64")


def _made(x: TensorSpec, shape: Any, dtype: Any = None) -> TensorSpec:
    name = dtype.name if isinstance(dtype, Symbol) else dtype if isinstance(dtype, str) else x.dtype
    return tensor_spec(name, shape, None, x.device)


def _like(x: TensorSpec, *rest: Any) -> TensorSpec:
    """A new tensor with its dimensions in the same order in memory, unless the arguments say otherwise."""
    named = {value.kind: value.name for value in rest if isinstance(value, Symbol)}
    result = replace(_made(x, x.shape, named.get("dtype")), device=named.get("device", x.device))
    memory_format = named.get("memory_format", "preserve_format")
    if memory_format.startswith("channels_last"):
        order = [0, *range(2, len(x.shape)), 1]
    elif memory_format == "preserve_format" and x.strides and all(x.strides):
        order = sorted(range(len(x.shape)), key=lambda dim: -x.actual_strides[dim])
    else:
        return result
    packed = dict(zip(order, contiguous_strides(tuple(x.shape[dim] for dim in order)), strict=True))
    return tensor_spec(result.dtype, x.shape, [packed[dim] for dim in range(len(order))], result.device)


def _first(x: TensorSpec, *_: Any) -> TensorSpec:
    return _like(x)


def _promoted(tensors: list[TensorSpec]) -> str:
    def rank(spec: TensorSpec) -> tuple[bool, bool, bool, int]:
        return is_floating(spec.dtype), spec.dtype != "bool", bool(spec.shape), item_bytes(spec.dtype)

    return max(tensors, key=rank).dtype


def _broadcast(tensors: list[TensorSpec]) -> tuple[int, ...]:
    shape = []
    for sizes in zip_longest(*(reversed(spec.shape) for spec in tensors), fillvalue=1):
        [size] = set(sizes) - {1} or {1}
        shape.append(size)
    return tuple(reversed(shape))


def pointwise(name: str, *args: Any) -> TensorSpec:
    tensors = [value for value in args if isinstance(value, TensorSpec)]
    shape = _broadcast(tensors)
    dtype = _promoted(tensors)
    real = any(isinstance(value, float) or value == Unknown("float") for value in args[:2])
    if _TO_BOOL.fullmatch(name):
        dtype = "bool"
    elif (real or _TO_FLOAT.fullmatch(name)) and not is_floating(dtype):
        dtype = "float32"
    model = next((spec for spec in tensors if spec.shape == shape), None)
    return replace(_like(model), dtype=dtype) if model else _made(tensors[0], shape, dtype)


def _reduced(x: TensorSpec, dims: Any, keep: Any) -> tuple[int, ...]:
    dims = (dims,) if isinstance(dims, int) else dims or range(len(x.shape))
    gone = {dim % max(len(x.shape), 1) for dim in dims}
    return tuple(
        1 if dim in gone else size for dim, size in enumerate(x.shape) if keep is True or dim not in gone
    )


def _sum(x: TensorSpec, *rest: Any) -> TensorSpec:
    dims, keep, dtype = rest if len(rest) == 3 else (None, False, *rest)
    return _made(x, _reduced(x, dims, keep), dtype or (None if is_floating(x.dtype) else "int64"))


def _reduction(dtype: str | None = None) -> Rule:
    return lambda x, dims=None, keep=False: _made(x, _reduced(x, dims, keep), dtype)


def _extreme(x: TensorSpec, *rest: Any) -> Any:
    return (_reduction()(x, *rest), _reduction("int64")(x, *rest)) if rest else _made(x, ())


def _resized(x: TensorSpec, dim: Any, size: Any, dtype: str | None = None) -> TensorSpec:
    shape = list(x.shape)
    shape[dim] = size
    return _made(x, shape, dtype)


def _cat(tensors: Any, dim: Any) -> TensorSpec:
    parts = [spec for spec in tensors if spec.shape != (0,)] or list(tensors)
    return _resized(parts[0], dim, sum(spec.shape[dim] for spec in parts), _promoted(parts))


def _stack(tensors: Any, dim: Any) -> TensorSpec:
    shape = list(tensors[0].shape)
    shape.insert(dim % (len(shape) + 1), len(tensors))
    return _made(tensors[0], shape)


def _product(a: TensorSpec, b: TensorSpec, *_: Any) -> TensorSpec:
    return _made(a, (*a.shape[:-1], b.shape[-1]))


def _each(values: Any, count: int) -> list[int]:
    return list(values) * (count if len(values) == 1 else 1)


def _slid(sizes: Any, *window: Any, ceil: bool = False) -> list[int]:
    rows = zip(sizes, *(_each(values, len(sizes)) for values in window), strict=True)
    return [
        (n + 2 * pad - dilation * (k - 1) - 1 + ceil * (stride - 1)) // stride + 1
        for n, k, stride, pad, dilation in rows
    ]


def _convolution(
    x: TensorSpec, w: TensorSpec, _: Any, stride: Any, pad: Any, dilation: Any, *rest: Any
) -> TensorSpec:
    transposed, extra, groups = rest[:3]
    if transposed is False:
        return _made(x, (x.shape[0], w.shape[0], *_slid(x.shape[2:], w.shape[2:], stride, pad, dilation)))
    count = len(x.shape) - 2
    rows = zip(
        x.shape[2:],
        w.shape[2:],
        *(_each(values, count) for values in (stride, pad, dilation, extra)),
        strict=True,
    )
    sizes = [(n - 1) * s - 2 * p + d * (k - 1) + e + 1 for n, k, s, p, d, e in rows]
    return _made(x, (x.shape[0], w.shape[1] * groups, *sizes))


def _pool(
    count: int, x: TensorSpec, kernel: Any, stride: Any, pad: Any, dilation: Any, ceil: Any
) -> TensorSpec:
    sizes = _slid(x.shape[-count:], kernel, stride or kernel, pad, dilation, ceil=ceil is True)
    return _sampled(x, sizes)


def _sampled(x: TensorSpec, sizes: Any, *_: Any) -> TensorSpec:
    return _made(x, (*x.shape[: -len(sizes)], *sizes))


def _like_input(grad: TensorSpec, x: TensorSpec, *_: Any) -> TensorSpec:
    return _like(x)


def _spatial_rules(count: int) -> dict[str, Any]:
    """Those of the operators that come in one, two and three dimensions."""
    scalings = ["nearest", "nearest_exact", ("linear", "bilinear", "trilinear")[count - 1], "bicubic"]
    upsamplings = [f"{'_' * ('exact' in name)}upsample_{name}{count}d" for name in scalings]
    pads = [f"{name}_pad{count}d" for name in ("reflection", "replication")]
    pools = [f"max_pool{count}d_with_indices", f"avg_pool{count}d"]
    pools += [f"adaptive_max_pool{count}d", f"_adaptive_avg_pool{count}d"]
    return {
        " ".join(pads): _pad,
        " ".join([*upsamplings, pools[3]]): _sampled,
        pools[0]: lambda *args: _with_indices(_pool(count, *args)),
        pools[1]: lambda x, kernel, stride, pad, ceil, *_: _pool(count, x, kernel, stride, pad, (1,), ceil),
        pools[2]: lambda *args: _with_indices(_sampled(*args)),
        " ".join(f"{name}_backward" for name in pads + pools): _like_input,
        " ".join(f"{name}_backward" for name in upsamplings): lambda grad, out, size, *_: _made(grad, size),
    }


def _recurrent(
    x: TensorSpec, weights: Any, count: Any, buffer: Any, *rest: Any
) -> tuple[TensorSpec | None, ...]:
    hidden, cell, both_ways = rest[0], rest[1], rest[9]
    return _resized(x, -1, hidden.shape[-1] * (1 + (both_ways is True))), *_masked((hidden, cell), None)


def _with_indices(values: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    return values, replace(values, dtype="int64")


def _masked(results: tuple[TensorSpec | None, ...], mask: Any) -> tuple[TensorSpec | None, ...]:
    wanted = mask if isinstance(mask, tuple) else (True,) * len(results)
    return tuple(_like(spec) if spec and want else None for spec, want in zip(results, wanted, strict=True))


def _statistics(x: TensorSpec, shape: Any) -> TensorSpec:
    return _made(x, shape, "float32" if x.device != "cpu" and item_bytes(x.dtype) < 4 else None)


def _layer_norm(x: TensorSpec, normalized: Any, weight: Any, *_: Any) -> tuple[TensorSpec, ...]:
    count = len(normalized if isinstance(normalized, tuple) else weight.shape)
    statistics = _statistics(x, x.shape[: len(x.shape) - count] + (1,) * count)
    return _made(x, x.shape), statistics, statistics


def _batch_norm(x: TensorSpec, *_: Any) -> tuple[TensorSpec, ...]:
    return _like(x), _statistics(x, x.shape[1:2]), _statistics(x, x.shape[1:2])


def _batch_norm_backward(x: TensorSpec, _: Any, weight: Any, *rest: Any) -> tuple[TensorSpec | None, ...]:
    return _masked((x, weight, weight), None)


def _attention(q: TensorSpec, _: Any, v: TensorSpec, *rest: Any) -> tuple[TensorSpec, ...]:
    output = _like(q) if q.shape[-1] == v.shape[-1] else _resized(q, -1, v.shape[-1])
    return output, _made(q, q.shape[:-1], "float32")


def _factory(size: Any, *rest: Any) -> TensorSpec:
    return _like(TensorSpec("float32", tuple(size)), *rest)


def _arange(*args: Any) -> TensorSpec:
    bounds = args[:-4]
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    dtype = "int64" if all(isinstance(bound, int) for bound in bounds) else "float32"
    return _like(TensorSpec(dtype, (int(-((start - end) // step)),)), *args[-4:])


def _pad(x: TensorSpec, pad: Any, *_: Any) -> TensorSpec:
    added = [pad[at] + pad[at + 1] for at in range(0, len(pad), 2)] + [0] * len(x.shape)
    return _made(x, [size + added[len(x.shape) - 1 - dim] for dim, size in enumerate(x.shape)])


def _sparse(
    sparse_dims: Any, dense_dims: Any, size: Any, indices: Any, values: TensorSpec, *_: Any
) -> TensorSpec:
    return replace(
        _made(values, size), layout="sparse_coo", nnz=values.shape[0], dense_dims=len(values.shape) - 1
    )


def _index(x: TensorSpec, indices: Any) -> TensorSpec:
    places = [dim for dim, index in enumerate(indices) if index is not None]
    picked = _broadcast([indices[dim] for dim in places])
    rest = [size for dim, size in enumerate(x.shape) if dim not in places]
    at = places[0] if places[-1] - places[0] < len(places) else 0
    return _made(x, (*rest[:at], *picked, *rest[at:]))


def _repeat(x: TensorSpec, times: Any) -> TensorSpec:
    shape = (1,) * (len(times) - len(x.shape)) + x.shape
    return _made(x, [size * count for size, count in zip(shape, times, strict=True)])


_RULES: dict[str, Any] = {
    "clone _to_copy empty_like zeros_like ones_like rand_like randn_like full_like": _like,
    "tril triu flip roll _safe_softmax masked_fill index_put index_add scatter scatter_add slice_scatter "
    "select_scatter _softmax_backward_data _log_softmax_backward_data native_dropout_backward bernoulli "
    "hardtanh_backward hardswish hardswish_backward leaky_relu_backward elu_backward _prelu_kernel "
    "hardsigmoid_backward mish_backward softplus_backward log_sigmoid_backward scatter_reduce index_fill "
    "index_copy masked_scatter logcumsumexp fill zero copy _pin_memory _masked_softmax batch_norm_elemt "
    "batch_norm_backward_elemt _native_multi_head_attention _transformer_encoder_layer_fwd": _first,
    "floor_divide": lambda *args: pointwise("floor_divide", *args),
    "_softmax _log_softmax": lambda x, dim, to_float: _made(
        x, x.shape, "float32" if to_float is True else None
    ),
    "cumsum cumprod": lambda x, dim, dtype: _made(
        x, x.shape, dtype or (None if is_floating(x.dtype) else "int64")
    ),
    "empty zeros ones full rand randn": _factory,
    "empty_strided": lambda size, strides, *rest: replace(
        _factory(size, *rest), strides=tensor_spec("", size, strides).strides
    ),
    "scalar_tensor": lambda value, *rest: _factory((), *rest),
    "new_empty new_zeros new_ones new_full": lambda x, size, *rest: _like(_made(x, size), *rest),
    "arange": _arange,
    "randint": lambda *args: _factory(next(size for size in args if isinstance(size, tuple)), _INT64, *args),
    "randperm": lambda count, *rest: _factory((count,), _INT64, *rest),
    "linspace logspace": lambda start, end, count, *rest: _factory((count,), *rest),
    "eye": lambda rows, *rest: _factory((rows, rest[0] if len(rest) > 4 else rows), *rest),
    "_sparse_coo_tensor_with_dims_and_tensors": _sparse,
    "_embedding_bag_backward": lambda grad, indices, *rest: (
        _sparse(1, 1, (rest[4], grad.shape[1]), None, _made(grad, (indices.numel, grad.shape[1])))
        if rest[7] is True
        else _made(grad, (rest[4], grad.shape[1]))
    ),
    "mm bmm": _product,
    "addmm baddbmm _addmm_activation": lambda bias, a, b, *_: _product(a, b),
    "_int_mm": lambda a, b: replace(_product(a, b), dtype="int32"),
    "_scaled_mm": lambda a, b, *rest: _made(a, _product(a, b).shape, rest[4]),
    "mv": lambda a, b: _made(a, a.shape[:1]),
    "addmv": lambda bias, a, *_: _made(a, a.shape[:1]),
    "dot vdot trace": lambda a, *_: _made(a, ()),
    "sum mean nansum prod": _sum,
    "amax amin logsumexp": _reduction(),
    "var std": lambda x, dims, correction, keep: _reduction()(x, dims, keep),
    "var_mean std_mean": lambda x, dims, correction, keep: (_reduction()(x, dims, keep),) * 2,
    "aminmax": lambda *args: (_reduction()(*args),) * 2,
    "multinomial": lambda x, count, *_: _resized(x, -1, count, "int64"),
    "bucketize": lambda x, edges, short, *_: _made(x, x.shape, "int32" if short is True else "int64"),
    "searchsorted": lambda edges, x, short, *_: _made(x, x.shape, "int32" if short is True else "int64"),
    "glu": lambda x, dim: _resized(x, dim, x.shape[dim] // 2),
    "pixel_shuffle": lambda x, n: _made(
        x, (*x.shape[:-3], x.shape[-3] // n**2, x.shape[-2] * n, x.shape[-1] * n)
    ),
    "pixel_unshuffle": lambda x, n: _made(
        x, (*x.shape[:-3], x.shape[-3] * n**2, x.shape[-2] // n, x.shape[-1] // n)
    ),
    "grid_sampler_2d": lambda x, grid, *_: _made(x, (*x.shape[:2], *grid.shape[1:3])),
    "grid_sampler_2d_backward": lambda grad, x, grid, *_: (_made(x, x.shape), _made(grid, grid.shape)),
    "_weight_norm_interface": lambda v, g, dim: (_like(v), _statistics(g, g.shape)),
    "_weight_norm_interface_backward": lambda grad, v, g, *_: (_like(v), _like(g)),
    "_flash_attention_forward": lambda q, *_: _like(q),
    "_flash_attention_backward": lambda grad, *rest: _masked(rest[:3], None),
    "_cudnn_rnn": _recurrent,
    "_cudnn_rnn_backward": lambda x, weights, count, buffer, hidden, cell, *_: _masked(
        (x, hidden, cell), None
    ),
    "any all": _reduction("bool"),
    "argmax argmin": _reduction("int64"),
    "max min": _extreme,
    "linalg_vector_norm": lambda x, order, *rest: _sum(x, *rest),
    "topk": lambda x, k, dim, *_: _with_indices(_resized(x, dim, k)),
    "sort": lambda x, *_: _with_indices(_like(x)),
    "cat": _cat,
    "stack": _stack,
    "repeat": _repeat,
    "constant_pad_nd": _pad,
    "index _unsafe_index": _index,
    "gather": lambda x, dim, index, *_: _made(x, index.shape),
    "index_select": lambda x, dim, index: _resized(x, dim, index.numel),
    "embedding": lambda weight, indices, *_: _made(weight, (*indices.shape, weight.shape[1])),
    "embedding_dense_backward": lambda grad, indices, rows, *_: _made(grad, (rows, grad.shape[-1])),
    "_embedding_bag _embedding_bag_forward_only": lambda weight, indices, offsets, *rest: _made(
        weight, (offsets.numel - (rest[4] is True), weight.shape[1])
    ),
    "slice_backward select_backward diagonal_backward unfold_backward": lambda grad, size, *_: _made(
        grad, size
    ),
    "convolution": _convolution,
    "convolution_backward": lambda grad, x, w, *rest: _masked((x, w, _made(w, grad.shape[1:2])), rest[-1]),
    "nll_loss_backward nll_loss2d_backward mse_loss_backward binary_cross_entropy_backward glu_backward "
    "smooth_l1_loss_backward huber_loss_backward": _like_input,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": lambda grad, x, *rest: _masked((x, rest[3], rest[4]), rest[5]),
    "native_group_norm": lambda x, w, b, n, *rest: (_like(x), *[_made(x, (n, rest[2]))] * 2),
    "native_group_norm_backward": lambda grad, x, *rest: _masked((x, rest[2], rest[2]), rest[-1]),
    "_fused_rms_norm_backward": lambda grad, x, *rest: _masked((x, rest[2]), rest[-1]),
    "_fused_rms_norm": lambda *args: _layer_norm(*args)[:2],
    "native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit "
    "_native_batch_norm_legit_no_training": _batch_norm,
    "native_batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward": _batch_norm_backward,
    "native_dropout": lambda x, *_: (_like(x), replace(_like(x), dtype="bool")),
    "nll_loss_forward nll_loss2d_forward": lambda x, target, w, reduction, *_: (
        _made(x, target.shape if reduction == 0 else ()),
        _made(x, ()),
    ),
    "mse_loss smooth_l1_loss huber_loss": lambda x, target, reduction, *_: _made(
        x, x.shape if reduction == 0 else ()
    ),
    "binary_cross_entropy binary_cross_entropy_with_logits": lambda x, *rest: _made(
        x, x.shape if rest[-1] == 0 else ()
    ),
}
_RULES |= _spatial_rules(1) | _spatial_rules(2) | _spatial_rules(3)
SHAPE_RULES: dict[str, Rule] = {name: rule for names, rule in _RULES.items() for name in names.split()}
"""Each gives the operator's first results from its arguments. A lost argument makes it raise."""

for _backend in ("flash_attention", "efficient_attention", "cudnn_attention", "flash_attention_for_cpu"):
    SHAPE_RULES[f"_scaled_dot_product_{_backend}"] = _attention
    SHAPE_RULES[f"_scaled_dot_product_{_backend}_backward"] = lambda grad, *rest: _masked(rest[:3], None)
