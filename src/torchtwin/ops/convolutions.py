"""Convolutions."""

import math
from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

from torchtwin.ops.calls import Call, TensorSpec
from torchtwin.ops.dtypes import item_bytes
from torchtwin.ops.entries import Equivalent, Family, Operator
from torchtwin.ops.kernels import Access, Cuda, Filtering, GemmKernel, KernelShape, StreamingKernel, unit_for

_TUNED_FILTERS = ((1, 1), (3, 3), (5, 5), (7, 7))
_TAPS_FOR_ADDRESSES = 20
_MOST_TUNED_TAPS = 49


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
    uncounted_flops: int = 0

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

    @property
    def result_bytes(self) -> int:
        sizes = {"output": self.output_elements, "input": self.input_elements, "weight": self.weight_elements}
        return sum(sizes[name] for name in self.passes) * item_bytes(self.dtype)

    def kernels(self, call: Call, cuda: Cuda) -> list[KernelShape]:
        biased = any(len(tensor.shape) == 1 for tensor in call.input_tensors + call.output_tensors)
        if not self.flops:
            return []
        kernels = [*(_depthwise(self) if 1 < self.groups == self.in_channels else _as_gemms(self, cuda))]
        count, nbytes = self.output_elements, self.output_elements * item_bytes(self.dtype)
        if biased and "weight" in self.passes:
            kernels.append(StreamingKernel(Access.REDUCTION, count, nbytes, 0))
        elif biased:  # PyTorch adds it in a kernel of its own.
            kernels.append(StreamingKernel(Access.STRIDED, count, nbytes, nbytes, walks=0.6))
        return kernels


def _depthwise(shape: Convolution) -> Iterator[KernelShape]:
    """Such a filter has no GEMM to speak of."""
    item, taps, count = item_bytes(shape.dtype), math.prod(shape.kernel), shape.output_elements
    access, walks = Access.DIRECT, taps
    if shape.channels_last and shape.kernel not in _TUNED_FILTERS:
        access = Access.FALLBACK
    elif shape.channels_last and not shape.in_channels * item % 16:
        access, walks = Access.DEPTHWISE, taps + _TAPS_FOR_ADDRESSES
    source, result = shape.input_elements * item, count * item
    for name in shape.passes:
        if name == "output":
            yield StreamingKernel(access, count, source, result, 0, walks)
        elif name == "input":
            yield StreamingKernel(access, shape.input_elements, result, source, 0, walks)
        else:
            yield StreamingKernel(Access.FILTER_GRADIENT, count, source + result, 0, 0, taps)


def _as_gemms(shape: Convolution, cuda: Cuda) -> Iterator[KernelShape]:
    item, taps = item_bytes(shape.dtype), math.prod(shape.kernel)
    rate, tensor_cores = unit_for(shape.dtype, cuda.rates, cuda.tf32.convolutions)
    inputs, outputs = shape.in_channels // shape.groups, max(shape.out_channels // shape.groups, 1)
    plane, is_strided = math.prod(shape.out_size), shape.in_size != shape.out_size
    pixels, is_odd = shape.batch * plane, inputs > 4 and (inputs % 8 or outputs % 8)
    is_lopsided = shape.groups > 1 and inputs != outputs
    if tensor_cores:
        inputs = -(-inputs // 8) * 8 if inputs > 1 else inputs
    sizes = {
        "output": (pixels, outputs, inputs * taps),
        "input": (pixels, inputs * taps, outputs) if is_strided else (pixels, inputs, outputs * taps),
        "weight": (outputs, inputs * taps, pixels),
    }
    counts = (shape.input_elements, shape.output_elements, shape.weight_elements)
    # Tensor cores want the channels innermost. Without that, only a plain 1 × 1 filter is a GEMM as it lies.
    is_planar = tensor_cores and not shape.channels_last and plane > 1
    transposes = is_planar and (taps > 1 or is_strided or plane % 4)
    aligned = not is_planar or bool(transposes) or not plane * item % 16
    winograd = 0.0 if tensor_cores else _winograd_share(shape)
    for name in shape.passes:
        kind = Filtering.FORWARD if name == "output" or not tensor_cores else Filtering.GRADIENT
        is_untuned = is_odd and shape.groups > 1 if name == "output" else is_odd or is_lopsided
        if tensor_cores and ((shape.channels_last and is_untuned) or taps > _MOST_TUNED_TAPS):
            kind = Filtering.GENERIC
        yield GemmKernel(
            shape.groups, *sizes[name], item, rate, tensor_cores, sum(counts) * item, aligned, kind, winograd
        )
        for count in counts if transposes else ():
            yield StreamingKernel(Access.TRANSPOSE, count, count * item, count * item)


def _winograd_share(shape: Convolution) -> float:
    """It works on patches of 4 × 4, and its transforms pay off only over many channels and patches."""
    if shape.kernel != (3, 3) or shape.groups > 1 or shape.out_size[0] * 2 <= shape.in_size[0] + 1:
        return 0.0
    patches = math.prod(-(-size // 4) for size in shape.out_size)
    filled, count = math.prod(shape.out_size) / (16 * patches), shape.batch * patches
    return filled * shape.in_channels / (shape.in_channels + 32) * count / (count + 32)


def _convolution(call: Call) -> Convolution | None:
    source, weight = call.tensor("self"), call.tensor("weight")
    if source is None or weight is None or len(weight.shape) < 3 or len(source.shape) < len(weight.shape) - 1:
        return None
    kernel, backward = weight.shape[2:], "backward" in call.name
    channels, *size = source.shape[-len(kernel) - 1 :]
    transposed = "transpose" in call.name or bool(call.integer("transposed"))
    result = call.tensor("grad_output") if backward else next(iter(call.output_tensors), None)
    if result is not None and len(result.shape) == len(source.shape):
        other_size = result.shape[-len(kernel) :]
    else:
        other_size = _result_size(call, tuple(size), kernel, transposed)
    groups = max(call.integer("groups", default=1) if transposed else channels // max(weight.shape[1], 1), 1)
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
        passes=_gradients(call, transposed) if backward else ("input" if transposed else "output",),
    )


def _gradients(call: Call, transposed: bool) -> tuple[str, ...]:
    wanted = call.integers("output_mask")
    if wanted is None and len(call.outputs) >= 2:
        wanted = tuple(isinstance(result, TensorSpec) for result in call.outputs)
    return tuple(compress(("output" if transposed else "input", "weight"), wanted or (1, 1)))


def _result_size(
    call: Call, size: tuple[int, ...], kernel: tuple[int, ...], transposed: bool
) -> tuple[int, ...]:
    """Where the settings are lost too, a stride of one and padding that keeps the size are assumed."""

    def setting(name: str, axis: int, default: int) -> int:
        values = call.integers(name)
        return default if values is None else values[min(axis, len(values) - 1)]

    result = []
    for axis, (length, width) in enumerate(zip(size, kernel, strict=True)):
        stride = max(setting("stride", axis, 1), 1)
        reach = setting("dilation", axis, 1) * (width - 1)
        padding = 2 * setting("padding", axis, 0 if call.argument("padding") == "valid" else reach // 2)
        if transposed:
            result.append((length - 1) * stride - padding + reach + setting("output_padding", axis, 0) + 1)
        else:
            result.append((length + padding - reach - 1) // stride + 1)
    return tuple(max(length, 0) for length in result)


def _time_first(call: Call) -> Convolution | None:
    """conv_tbc takes [time, batch, channels], and a weight of [width, in, out]."""
    source, weight = call.tensor("self"), call.tensor("weight")
    if source is None or weight is None or (len(source.shape), len(weight.shape)) != (3, 3):
        return None
    (length, batch, _), (width, inputs, outputs) = source.shape, weight.shape
    size = max(length + 2 * call.integer("pad") - width + 1, 0)
    return Convolution(
        batch, inputs, outputs, 1, (width,), (length,), (size,), source.dtype, True, ("output",)
    )


def _is_channels_last(spec: TensorSpec) -> bool:
    return spec.strides is not None and len(spec.shape) > 3 and spec.shape[1] > 1 and spec.strides[1] == 1


_CONVOLUTION = Operator(Family.CONVOLUTION, geometry=_convolution)
_CONVOLUTION.define("""convolution _convolution convolution_overrideable conv1d conv2d conv3d _convolution_mode
    cudnn_convolution_relu miopen_convolution_relu cudnn_convolution_add_relu miopen_convolution_add_relu
    _mps_convolution _nnpack_spatial_convolution _slow_conv2d_forward thnn_conv2d slow_conv3d
    slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d _conv_depthwise2d conv_depthwise3d
    conv_transpose1d conv_transpose2d conv_transpose3d cudnn_convolution_transpose miopen_convolution_transpose
    slow_conv_transpose2d slow_conv_transpose3d convolution_backward convolution_backward_overrideable
    _slow_conv2d_backward _mps_convolution_transpose mps_convolution_backward
    mps_convolution_transpose_backward""")
_CONVOLUTION.define("conv_tbc", geometry=_time_first)
_CONVOLUTION.define("_convolution_pointwise", "self weight bias padding stride dilation groups")
_BIASED = Equivalent("layers.biased_convolution", "aten::convolution", "rocm")
_CONVOLUTION.define("miopen_convolution miopen_depthwise_convolution", equivalent=_BIASED)
_CONVOLUTION.define("mkldnn_convolution", equivalent=_BIASED._replace(home="cpu"))
_CONVOLUTION.define(
    "cudnn_convolution", equivalent=Equivalent("layers.cudnn_convolution", "aten::convolution", "cuda")
)
# Before PyTorch 1.11.
_CONVOLUTION.define(
    "cudnn_convolution_backward",
    "self grad_output weight",
    equivalent=Equivalent("layers.old_convolution_backward", "aten::convolution_backward"),
)
