"""The kernels that CUDA's libraries launch for a call."""

import math
from typing import NamedTuple

from torchtwin.errors import TorchtwinError
from torchtwin.estimator.kernels.lowering_streams import streaming_kernels
from torchtwin.estimator.kernels.shapes import Access, Fused, Shape, Streaming, Tiled
from torchtwin.hardware.gpus.spec import Spec
from torchtwin.twin.calls import Call, TensorSpec, tensors_in
from torchtwin.twin.dtypes import item_bytes
from torchtwin.twin.operators.attention import Attention, attention
from torchtwin.twin.operators.convolutions import Convolution, convolution
from torchtwin.twin.operators.families import IDLE_FAMILIES, Family, family
from torchtwin.twin.operators.products import Product, products
from torchtwin.twin.operators.sdpa import Backend
from torchtwin.twin.operators.work import moved_bytes

_PRECISIONS = {
    "float64": "fp64",
    "complex128": "fp64",
    "float16": "fp16",
    "bfloat16": "bf16",
    "int8": "int8",
    "uint8": "int8",
}


class Tf32(NamedTuple):
    """Where float32 may use tensor cores. The defaults are PyTorch's."""

    products: bool = False
    convolutions: bool = True


class MissingPrecisionError(TorchtwinError):
    """The target has no unit for a dtype that the step multiplies in."""

    def __init__(self, dtype: str, precision: str) -> None:
        super().__init__(f"the target has no {precision} arithmetic, which the step needs for {dtype}.")
        self.dtype, self.precision = dtype, precision


def kernels_of(call: Call, spec: Spec, tf32: Tf32, backend: Backend | None = None) -> list[Shape]:
    """`backend` is a fused one for attention, in the place of that which the call names."""
    kind = family(call)
    if kind in IDLE_FAMILIES or kind is Family.COMMUNICATION:
        return []
    if kind is Family.GEMM and (found := products(call)):
        return _products(call, found, spec, tf32.products)
    if kind is Family.CONVOLUTION and (filtering := convolution(call)):
        biased = any(len(tensor.shape) == 1 for tensor in tensors_in(call.args + call.outputs))
        return convolution_kernels(filtering, biased, spec, tf32.convolutions) if filtering.flops else []
    if kind is Family.ATTENTION and (scores := attention(call)):
        backend = backend or _named_backend(call, scores)
        kernel = "native" if backend == "cudnn" else backend
        return [attention_kernel(scores, kernel, moved_bytes(call), spec)] if scores.flops else []
    return [*streaming_kernels(call, kind)]


def product_kernel(product: Product, spec: Spec, tf32: bool = False, aligned: bool = True) -> Tiled:
    batch, m, n, k, dtype, steps = product
    item = item_bytes(dtype)
    moved = batch * ((m + n) * k * item + m * n * max(item, 2))
    rate, tensor_cores = _unit(dtype, spec, tf32)
    return Tiled(batch, m, n, k, item, rate, tensor_cores, moved, aligned, launches=steps)


def attention_kernel(shape: Attention, backend: str, moved: float, spec: Spec) -> Fused:
    """`backend` is "flash", "efficient" or "native". The slowdowns are assumed, not measured."""
    rate, tensor_cores = _unit(shape.dtype, spec, tf32=True)
    if shape.dtype == "float32" and tensor_cores:
        rate /= 3  # Three TF32 products make one that is exact in float32.
    return Fused(
        shape.batch,
        shape.heads,
        max(min(shape.kv_heads, shape.heads), 1),
        shape.queries,
        shape.keys,
        shape.flops // (2 * shape.batch * shape.heads * shape.queries * shape.keys),
        rate,
        tensor_cores,
        # Backward adds up the query's gradient in float32, and converts it in a kernel of its own.
        moved * (1.5 if shape.backward else 1),
        shape.causal,
        native=backend == "native",
        score_work=(1 + shape.masked + 1.5 * shape.dropout) * (2.5 if shape.backward else 1),
        slowdown=(1.6 if backend == "efficient" else 1) * (1.1 if shape.backward else 1),
        launches=3 if shape.backward else 1,
    )


def convolution_kernels(shape: Convolution, biased: bool, spec: Spec, tf32: bool) -> list[Shape]:
    item, taps = item_bytes(shape.dtype), math.prod(shape.kernel)
    rate, tensor_cores = _unit(shape.dtype, spec, tf32)
    elements = shape.input_elements + shape.output_elements + shape.weight_elements
    inputs, outputs = shape.in_channels // shape.groups, max(shape.out_channels // shape.groups, 1)
    pixels, result = shape.batch * math.prod(shape.out_size), shape.output_elements
    if tensor_cores:
        inputs = -(-inputs // 8) * 8 if inputs > 1 else inputs
    sizes = {
        "output": (pixels, outputs, inputs * taps),
        "input": (pixels, inputs * taps, outputs)
        if shape.in_size != shape.out_size
        else (pixels, inputs, outputs * taps),
        "weight": (outputs, inputs * taps, pixels),
    }
    winograd = 0.0 if tensor_cores else _winograd_share(shape)
    kernels: list[Shape] = []
    for name in shape.passes:
        if inputs == 1 and shape.groups > 1:  # A depthwise filter has no product to speak of.
            read = (elements - result) * item
            kernels.append(Streaming(Access.STRIDED, result, read, result * item, 4 * taps))
            continue
        m, n, k = sizes[name]
        kernels.append(
            Tiled(shape.groups, m, n, k, item, rate, tensor_cores, elements * item, True, True, winograd)
        )
        if tensor_cores and not shape.channels_last and taps > 1:
            # Tensor cores want the channels innermost, so cuDNN transposes all three tensors.
            for count in (shape.input_elements, shape.output_elements, shape.weight_elements):
                kernels.append(Streaming(Access.STRIDED, count, count * item, count * item, walks=0.5))
    if biased and "weight" in shape.passes:
        kernels.append(Streaming(Access.REDUCTION, result, result * item, 0))
    elif biased:
        kernels.append(Streaming(Access.STRIDED, result, result * item, result * item))
    return kernels


def _winograd_share(shape: Convolution) -> float:
    """It works on patches of 4 × 4, and its transforms pay off only over many channels and patches."""
    if shape.kernel != (3, 3) or shape.groups > 1 or shape.out_size[0] * 2 <= shape.in_size[0] + 1:
        return 0.0
    patches = math.prod(-(-size // 4) for size in shape.out_size)
    filled, count = math.prod(shape.out_size) / (16 * patches), shape.batch * patches
    return filled * shape.in_channels / (shape.in_channels + 32) * count / (count + 32)


def _products(call: Call, found: list[Product], spec: Spec, tf32: bool) -> list[Shape]:
    tensors = tensors_in(call.args)
    aligned = all(map(_is_aligned, tensors))
    tf32 |= "rnn" in call.name
    kernels: list[Shape] = [
        product_kernel(product, spec, tf32, aligned and product.n * item_bytes(product.dtype) % 16 == 0)
        for product in found
        if product.flops
    ]
    if "rnn" in call.name:  # Each position's product is followed by a kernel for its gates.
        for _, m, n, _, dtype, steps in (product for product in found if product.steps > 1):
            gates, nbytes = m * n * steps, m * n * steps * item_bytes(dtype)
            kernels.append(Streaming(Access.CONTIGUOUS, gates, 2 * nbytes, nbytes, 16, launches=steps))
    if call.base_name in ("addmm", "baddbmm", "addmm_", "baddbmm_") and len(tensors[0].shape) > 1:
        # Only a vector of biases is added inside the product's kernel.
        ignored, in_place = call.argument(3) == 0, call.name.endswith("_")
        kernels = [
            kernel._replace(moved_bytes=kernel.moved_bytes + tensors[0].nbytes * (1 if in_place else 3))
            for kernel in kernels
            if isinstance(kernel, Tiled) and not ignored
        ] or kernels
    return kernels


def _is_aligned(matrix: TensorSpec) -> bool:
    if len(matrix.shape) < 2 or 1 in matrix.shape[-2:]:
        return True
    pitch = matrix.shape[-1] if matrix.strides is None else max(matrix.strides[-2:])
    return pitch * item_bytes(matrix.dtype) % 16 == 0


def _named_backend(call: Call, shape: Attention) -> Backend:
    if "cudnn" in call.name or call.name.startswith("flash_attn_3"):  # Both are written for the chip.
        return "cudnn"
    # PyTorch's flash kernel takes neither a mask nor float32.
    return "efficient" if "efficient" in call.name or shape.masked or item_bytes(shape.dtype) > 2 else "flash"


def _unit(dtype: str, spec: Spec, tf32: bool) -> tuple[float, bool]:
    """The FLOPs that an SM does in a cycle, and whether on its tensor cores."""
    rates = spec.flops_per_cycle
    precision = _PRECISIONS.get(dtype) or {"float8": "fp8", "float4": "fp4"}.get(dtype[:6], "fp32")
    if dtype == "float32" and tf32 and "tf32" in rates:
        precision = "tf32"
    if precision not in rates:
        raise MissingPrecisionError(dtype, precision)
    # A complex multiply-add is four real ones, and a float4 element holds two values.
    share = 0.25 if dtype.startswith("complex") else 0.5 if precision == "fp4" else 1
    return rates[precision] * share, precision not in ("fp32", "fp64") and rates[precision] > rates["fp32"]
