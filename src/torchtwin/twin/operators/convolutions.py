"""The geometry of a convolution, whichever backend's operator it came as."""

import math
from typing import NamedTuple

from torchtwin.twin.calls import Call, TensorSpec
from torchtwin.twin.operators.arguments import integer_at, integers_at, tensor_at


class Convolution(NamedTuple):
    """A transposed convolution is described by the plain one whose input gradient it is."""

    batch: int
    in_channels: int
    out_channels: int
    groups: int
    kernel: tuple[int, ...]
    in_size: tuple[int, ...]
    out_size: tuple[int, ...]
    dtype: str
    channels_last: bool
    passes: tuple[str, ...]
    """What it computes, of "output", "input" (that gradient) and "weight" (that gradient)."""

    @property
    def flops(self) -> int:
        return 2 * self.batch * math.prod(self.out_size) * self.weight_elements * len(self.passes)

    @property
    def input_elements(self) -> int:
        return self.batch * self.in_channels * math.prod(self.in_size)

    @property
    def output_elements(self) -> int:
        return self.batch * self.out_channels * math.prod(self.out_size)

    @property
    def weight_elements(self) -> int:
        return self.out_channels * (self.in_channels // self.groups) * math.prod(self.kernel)


class _Schema(NamedTuple):
    """Where an operator keeps each argument."""

    stride: int
    padding: int
    dilation: int | None
    groups: int | None
    transposed: bool | int = False
    """Whether it is, or the position of the argument that says."""
    output_padding: int | None = None
    mask: int | None = None
    """Only a backward operator has one. Its tensors are then the gradient, the input and the weight."""


_SCHEMAS = {
    "convolution _convolution convolution_overrideable": _Schema(3, 4, 5, 8, 6, 7),
    "conv1d conv2d conv3d _convolution_mode": _Schema(3, 4, 5, 6),
    "cudnn_convolution_relu miopen_convolution_relu": _Schema(3, 4, 5, 6),
    "cudnn_convolution_add_relu miopen_convolution_add_relu": _Schema(5, 6, 7, 8),
    "cudnn_convolution": _Schema(3, 2, 4, 5),
    "miopen_convolution miopen_depthwise_convolution mkldnn_convolution _mps_convolution "
    "_convolution_pointwise": _Schema(4, 3, 5, 6),
    "_nnpack_spatial_convolution": _Schema(4, 3, None, None),
    "_slow_conv2d_forward thnn_conv2d slow_conv3d slow_conv3d_forward": _Schema(4, 5, None, None),
    "slow_conv_dilated2d slow_conv_dilated3d _conv_depthwise2d conv_depthwise3d": _Schema(4, 5, 6, None),
    "conv_transpose1d conv_transpose2d conv_transpose3d": _Schema(3, 4, 7, 6, True, 5),
    "cudnn_convolution_transpose": _Schema(4, 2, 5, 6, True, 3),
    "miopen_convolution_transpose": _Schema(5, 3, 6, 7, True, 4),
    "slow_conv_transpose2d slow_conv_transpose3d": _Schema(4, 5, 7, None, True, 6),
    "convolution_backward": _Schema(4, 5, 6, 9, 7, 8, mask=10),
    "convolution_backward_overrideable": _Schema(3, 4, 5, 8, 6, 7, mask=9),
    "_slow_conv2d_backward": _Schema(4, 5, None, None, mask=6),
}
CONVOLUTION_SCHEMAS = {name: schema for names, schema in _SCHEMAS.items() for name in names.split()}

# Before PyTorch 1.11, cuDNN's backward operator took the input first and was never transposed.
LEGACY_BACKWARD = "cudnn_convolution_backward"


def convolution(call: Call) -> Convolution | None:
    """None for any other operator, and where the shapes are not known."""
    if call.base_name == LEGACY_BACKWARD and len(call.args) > 2:
        call = Call("aten::convolution_backward", args=(call.args[1], call.args[0], call.args[2]))
    schema = CONVOLUTION_SCHEMAS.get(call.base_name)
    if schema is None:
        return None
    first = 0 if schema.mask is None else 1
    source, weight = tensor_at(call, first), tensor_at(call, first + 1)
    if source is None or weight is None or len(weight.shape) < 3 or len(source.shape) < len(weight.shape) - 1:
        return None
    kernel = weight.shape[2:]
    channels, *size = source.shape[-len(kernel) - 1 :]
    flag = schema.transposed
    transposed = flag if isinstance(flag, bool) else bool(integer_at(call, flag))
    result = tensor_at(call, 0) if first else next(iter(call.output_tensors), None)
    if result is not None and len(result.shape) == len(source.shape):
        other_size = result.shape[-len(kernel) :]
    else:
        other_size = _result_size(call, schema, tuple(size), kernel, transposed)
    groups = max(integer_at(call, schema.groups, 1) if transposed else channels // max(weight.shape[1], 1), 1)
    return Convolution(
        batch=math.prod(source.shape[: -len(kernel) - 1]),
        in_channels=weight.shape[1] * groups,
        out_channels=weight.shape[0],
        groups=groups,
        kernel=kernel,
        in_size=other_size if transposed else tuple(size),
        out_size=tuple(size) if transposed else other_size,
        dtype=source.dtype,
        channels_last=_is_channels_last(source) or _is_channels_last(weight),
        passes=_passes(call, schema, transposed),
    )


def _passes(call: Call, schema: _Schema, transposed: bool) -> tuple[str, ...]:
    if schema.mask is None:
        return ("input" if transposed else "output",)
    wanted = integers_at(call, schema.mask)
    if wanted is None and len(call.outputs) >= 2:
        wanted = tuple(isinstance(result, TensorSpec) for result in call.outputs)
    names = ("output" if transposed else "input", "weight")
    return tuple(name for name, is_wanted in zip(names, wanted or (1, 1), strict=False) if is_wanted)


def _result_size(
    call: Call, schema: _Schema, size: tuple[int, ...], kernel: tuple[int, ...], transposed: bool
) -> tuple[int, ...]:
    """Where the settings are lost too, a stride of one and padding that keeps the size are assumed."""

    def setting(position: int | None, axis: int, default: int) -> int:
        values = integers_at(call, position)
        return default if values is None else values[min(axis, len(values) - 1)]

    result = []
    for axis, (length, width) in enumerate(zip(size, kernel, strict=True)):
        stride = max(setting(schema.stride, axis, 1), 1)
        reach = setting(schema.dilation, axis, 1) * (width - 1)
        padding = 2 * setting(
            schema.padding, axis, 0 if call.argument(schema.padding) == "valid" else reach // 2
        )
        if transposed:
            result.append(
                (length - 1) * stride - padding + reach + setting(schema.output_padding, axis, 0) + 1
            )
        else:
            result.append((length + padding - reach - 1) // stride + 1)
    return tuple(max(length, 0) for length in result)


def _is_channels_last(spec: TensorSpec) -> bool:
    return spec.strides is not None and len(spec.shape) > 3 and spec.shape[1] > 1 and spec.strides[1] == 1
