"""Arguments that profiler traces from before PyTorch 2.1 lack, where the shapes around a call imply them."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from torchtwin.twin.calls import Argument, Call, TensorSpec, Unknown
from torchtwin.twin.operators.arguments import tensor_at

_LAST_DIMENSION = {
    "_softmax": 1,
    "_log_softmax": 1,
    "_softmax_backward_data": 2,
    "_log_softmax_backward_data": 2,
}


def needs_result(call: Call) -> bool:
    return call.name == "aten::convolution" and isinstance(call.argument(3), Unknown)


def likely_result(call: Call, later: Iterable[TensorSpec]) -> tuple[int, ...]:
    """The shape of the first later input that has a convolution's batch and channels."""
    x, weight = tensor_at(call, 0), tensor_at(call, 1)
    if x is None or weight is None:
        return ()
    start = (*x.shape[:1], *weight.shape[:1])
    return next(
        (spec.shape for spec in later if spec.shape[:2] == start and len(spec.shape) == len(x.shape)), ()
    )


def recovered(call: Call, result: tuple[int, ...]) -> Call:
    """`result` is what `likely_result` gave, if the call needs it."""
    if not any(isinstance(argument, Unknown) for argument in call.args):
        return call
    name, found = call.base_name, dict[int, Argument]()
    first, second, third = (tensor_at(call, position) for position in range(3))
    if name == "convolution" and first and second:
        found = dict(enumerate(_geometry(first, second, result), 3))
    elif name == "convolution_backward" and first and second and third:
        if geometry := _geometry(second, third, first.shape):
            found = dict(enumerate((third.shape[:1], *geometry, (True, True, False)), 3))
    elif name == "native_layer_norm" and first:
        found = {1: third.shape if third else first.shape[-1:]}
    elif name == "native_layer_norm_backward" and (weight := tensor_at(call, 5)):
        found = {2: weight.shape, 7: (True, True, tensor_at(call, 6) is not None)}
    elif name in _LAST_DIMENSION:
        found = {_LAST_DIMENSION[name]: -1}
    args = (
        found.get(at, value) if isinstance(value, Unknown) else value for at, value in enumerate(call.args)
    )
    return replace(call, args=tuple(args))


def _geometry(x: TensorSpec, weight: TensorSpec, result: tuple[int, ...]) -> tuple[Any, ...]:
    """A stride, padding, dilation, transposed, output padding and groups that give the result, if any do."""
    if not len(x.shape) == len(weight.shape) == len(result) > 2 or 0 in (*weight.shape, *result):
        return ()
    if x.shape[1] % weight.shape[1] or result[1] != weight.shape[0]:
        return ()
    windows = []
    for size, kernel, out in zip(x.shape[2:], weight.shape[2:], result[2:], strict=True):
        pads = (kernel // 2, *range(min(kernel, 32)))
        fitting = (
            (stride, pad)
            for stride in range(1, 33)
            for pad in pads
            if (size + 2 * pad - kernel) // stride + 1 == out
        )
        if (window := next(fitting, None)) is None:
            return ()
        windows.append(window)
    strides, pads = zip(*windows, strict=True)
    return strides, pads, (1,) * len(windows), False, (0,) * len(windows), x.shape[1] // weight.shape[1]
