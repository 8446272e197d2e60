"""Arguments that profiler traces from before PyTorch 2.1 lack, where the shapes around a call imply them."""

from collections.abc import Iterable
from typing import Any

from torchtwin.ops import Argument, Call, TensorSpec, Unknown

_LOST_SIZES = Unknown("int[]")
_SOFTMAXES = ("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data")
_POOLS = ("max_pool2d_with_indices", "avg_pool2d")
_SIZED_BY_RESULT = {"convolution": "stride", "sum": "dim", "mean": "dim"} | dict.fromkeys(
    _POOLS, "kernel_size"
)
_SETTINGS = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
_WINDOW = ("kernel_size", "stride", "padding", "dilation")

Shape = tuple[int, ...]


def needs_result(call: Call) -> bool:
    return (
        call.base_name in _SIZED_BY_RESULT and call.argument(_SIZED_BY_RESULT[call.base_name]) == _LOST_SIZES
    )


def likely_result(call: Call, later: Iterable[Shape], *, transposed: bool) -> Shape:
    """The first shape among the later inputs that the call could have given."""
    x, weight = call.tensor("self"), call.tensor("weight")

    def fits(x: TensorSpec, shape: Shape) -> bool:
        if weight is not None:
            return bool(_geometry(x, weight, shape, transposed))
        return bool(_pooling(x.shape, shape) if call.base_name in _POOLS else _reducing(x.shape, shape))

    return next((shape for shape in later if x and fits(x, shape)), ())


def recovered(call: Call, result: Shape) -> Call:
    """`result` is what `likely_result` gave, if the call needs it."""
    if not any(isinstance(argument, Unknown) for argument in call.args):
        return call
    name, found = call.base_name, dict[str, Argument]()
    x, weight, grad = call.tensor("self"), call.tensor("weight"), call.tensor("grad_output")
    if name == "convolution" and x and weight:
        found.update(zip(_SETTINGS, _either_geometry(x, weight, result), strict=False))
    elif name == "convolution_backward" and grad and x and weight:
        if settings := _either_geometry(x, weight, grad.shape):
            found.update(
                zip(_SETTINGS, settings, strict=True),
                bias_sizes=grad.shape[1:2],
                output_mask=(True, True, False),
            )
    elif name.removesuffix("_backward") in _POOLS and x:
        found.update(zip(_WINDOW, _pooling(x.shape, grad.shape if grad else result), strict=False))
    elif name in ("sum", "mean") and x:
        found.update(zip(("dim", "keepdim"), _reducing(x.shape, result), strict=False))
    elif name == "native_layer_norm" and x:
        found = {"normalized_shape": weight.shape if weight else x.shape[-1:]}
    elif name == "native_layer_norm_backward" and weight:
        found = {
            "normalized_shape": weight.shape,
            "output_mask": (True, True, call.tensor("bias") is not None),
        }
    elif name in _SOFTMAXES:
        found = {"dim": -1}
    return call.with_arguments(
        **{key: value for key, value in found.items() if isinstance(call.argument(key), Unknown)}
    )


def _either_geometry(x: TensorSpec, weight: TensorSpec, result: Shape) -> tuple[Any, ...]:
    grows = result[2:] > x.shape[2:]
    return _geometry(x, weight, result, grows) or _geometry(x, weight, result, not grows)


def _geometry(x: TensorSpec, weight: TensorSpec, result: Shape, transposed: bool) -> tuple[Any, ...]:
    """A stride, padding, dilation, transposed, output padding and groups that give the result, if any do."""
    if not len(x.shape) == len(weight.shape) == len(result) > 2 or 0 in (*weight.shape, *result):
        return ()
    wide, narrow = (result, x.shape) if transposed else (x.shape, result)
    if result[0] != x.shape[0] or wide[1] % weight.shape[1] or narrow[1] != weight.shape[0]:
        return ()
    windows = [_window(*sizes) for sizes in zip(wide[2:], weight.shape[2:], narrow[2:], strict=True)]
    if not all(windows):
        return ()
    strides, pads, left_over = zip(*windows, strict=True)
    extra = left_over if transposed else (0,) * len(windows)
    return strides, pads, (1,) * len(windows), transposed, extra, wide[1] // weight.shape[1]


def _window(size: int, kernel: int, out: int) -> tuple[int, ...]:
    """The stride and padding that take `size` to `out`, and how much of the input they leave over."""
    pads = (kernel // 2, *range(min(kernel, 32)))
    strides = sorted(range(1, 33), key=lambda stride: abs(stride * out - size))
    fitting = (
        (stride, pad, left_over)
        for stride in strides
        for pad in pads
        if 0 <= (left_over := size + 2 * pad - kernel - (out - 1) * stride) < stride
    )
    return next(fitting, ())


def _pooling(x: Shape, result: Shape) -> tuple[Argument, ...]:
    """A kernel, stride, padding and dilation that give the result. Windows are taken not to overlap much."""
    if len(x) != len(result) or x[:-2] != result[:-2] or len(x) < 3 or x == result:
        return ()
    if not all(0 < out <= size for size, out in zip(x[-2:], result[-2:], strict=True)):
        return ()
    strides = tuple(size // out for size, out in zip(x[-2:], result[-2:], strict=True))
    kernel = tuple(x[at] - (result[at] - 1) * strides[at] for at in (-2, -1))
    return kernel, strides, (0, 0), (1, 1)


def _reducing(x: Shape, result: Shape) -> tuple[Argument, ...]:
    """The dimensions that were summed over, and whether they were kept."""
    if len(x) == len(result):
        fits = x != result and all(out in (1, size) for size, out in zip(x, result, strict=True))
        return (tuple(dim for dim, size in enumerate(x) if size != result[dim]), True) if fits else ()
    left, dims = list(result), list[int]()
    for dim in reversed(range(len(x))):
        if left and left[-1] == x[dim]:
            left.pop()
        else:
            dims.insert(0, dim)
    return (tuple(dims), False) if result and not left else ()
