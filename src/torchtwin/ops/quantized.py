"""Quantized weights and optimizer states: bitsandbytes, torchao, MSLK, and PyTorch's own packed weights."""

from collections.abc import Callable
from dataclasses import replace

from msgspec import structs

from torchtwin.ops.calls import Argument, Call, TensorSpec, tensor_spec
from torchtwin.ops.decomposed import Decomposed, aten
from torchtwin.ops.entries import (
    Equivalent,
    Family,
    Geometry,
    Operator,
    Traffic,
    Wait,
    destinations,
    each_once,
)
from torchtwin.ops.gemms import GEMM, Gemm, Gemms, rows_of
from torchtwin.ops.kernels import Cuda, GemmKernel, KernelShape
from torchtwin.ops.questions import moved_bytes

_MOST_FUSED_ROWS = 32
"""Above about so many, bitsandbytes dequantizes the whole weight and calls cuBLAS."""
_TINYGEMM_ROWS = 16
_RESULT_TYPES = ("float32", "float16", "bfloat16", "int32", "int64", "int8", "uint8")


class _WeightOnly(Gemms):
    def kernels(self, call: Call, cuda: Cuda) -> list[KernelShape]:
        """The weights are widened on the chip, so memory sees only their packed bytes."""
        kernels = [each for each in super().kernels(call, cuda) if isinstance(each, GemmKernel)]
        if "int4pack" in call.name:  # Written for decoding, it widens them again for every few rows.
            slices = [-(-each.m // _TINYGEMM_ROWS) for each in kernels]
            kernels = [k._replace(batch=n, m=-(-k.m // n)) for k, n in zip(kernels, slices, strict=True)]
        return [each._replace(moved_bytes=moved_bytes(call), aligned=True) for each in kernels]


def _sizes(call: Call, source: str = "self") -> Gemm | None:
    """The weight may be packed in any way, so the result gives its width."""
    given, results = call.tensor(source), call.output_tensors or destinations(call)
    rows, made = rows_of(given), rows_of(results[0]) if results else None
    width = made[1] if made else (call.integers("shape") or (0,))[0]
    return Gemm(1, rows[0], width, rows[1], given.dtype) if given and rows and width > 0 else None


def _weight_only(call: Call) -> Gemms | None:
    if (gemm := _sizes(call)) is None:
        return None
    groups = max(call.input_tensors[0].shape[0], 1) if "batched" in call.name else 1
    return _WeightOnly([gemm._replace(batch=groups, m=gemm.m // groups)])


def _widened(call: Call) -> TensorSpec | None:
    """The copy of a 4-bit weight that a large batch is multiplied by."""
    gemm = _sizes(call)
    return (
        tensor_spec(gemm.dtype, (gemm.n, gemm.k), device="cuda")
        if gemm and gemm.m > _MOST_FUSED_ROWS
        else None
    )


def _four_bits(call: Call) -> Geometry | None:
    source, packed, wide = call.tensor("self"), call.tensor("weight"), _widened(call)
    if source is None or packed is None or wide is None:
        return _weight_only(call)
    calls, scales = [], call.tensor("absmax")
    if (narrow := call.tensor("absmax_8bit")) is not None:  # The scales are quantized too.
        scales = structs.replace(narrow, dtype="float32")
        calls = [
            Call("bitsandbytes::dequantize_blockwise", "", (narrow,), (scales,)),
            aten("add", scales, scales),
        ]
    result = structs.replace(source, shape=(*source.shape[:-1], wide.shape[0]), strides=None)
    calls.append(Call("bitsandbytes::dequantize_4bit", "", (packed, scales), (wide,)))
    return Decomposed([*calls, aten("linear", result, source, wide)])


def _sums(call: Call) -> TensorSpec | None:
    """The int32 product of an int8 layer, before it is scaled."""
    gemm = _sizes(call, "rows")
    return tensor_spec("int32", (gemm.m, gemm.n), device="cuda") if gemm else None


def _eight_bits(call: Call) -> Decomposed | None:
    """LLM.int8(): columns with outliers are multiplied again, in 16 bits."""
    rows, weight, sums = call.tensor("rows"), call.tensor("weight"), _sums(call)
    if rows is None or weight is None or sums is None:
        return None
    result = structs.replace(sums, dtype="float16")
    calls = [Call("bitsandbytes::int8_linear_matmul", "", (rows, weight), (sums,))]
    calls.append(Call("bitsandbytes::int8_mm_dequant", "", (sums,), (result,)))
    if (columns := call.tensor("outliers")) and (count := columns.numel):
        m, n = sums.shape
        left, right = (structs.replace(result, shape=shape) for shape in ((m, count), (count, n)))
        calls += [
            aten("index", left, left),
            aten("index", right, right),
            aten("addmm", result, result, left, right),
        ]
    return Decomposed(calls)


def _finding_outliers(call: Call) -> Traffic:
    """It takes magnitudes, compares them, and reduces the flags twice."""
    (read, written), source = each_once(call), call.tensor("self")
    if source is None or not call.argument("threshold"):
        return Traffic(read, written)
    return Traffic(read + 2 * source.nbytes + 2 * source.numel, written + source.nbytes + source.numel)


def _updating(call: Call) -> Traffic:
    """Its schema calls the gradient and the code books written, though they are not."""
    changed = [spec for name in ("parameter", "state1", "state2") for spec in call.tensors(name)]
    return Traffic(each_once(call).read, sum(spec.nbytes for spec in changed))


def _bytes_of(find: Callable[[Call], TensorSpec | None]) -> Callable[[Call], int]:
    return lambda call: spec.nbytes if (spec := find(call)) else 0


def _forms(specs: list[TensorSpec]) -> Argument:
    """Each as its type's number, and then its shape. What a stand-in lacks a type for has the same bytes."""
    types = [spec.dtype if spec.dtype in _RESULT_TYPES else "uint8" for spec in specs]
    return tuple((_RESULT_TYPES.index(kind), *spec.shape) for kind, spec in zip(types, specs, strict=True))


def _streaming(call: Call) -> tuple[str, dict[str, Argument]]:
    changed = [at for at in call.writes if at < len(call.args) and isinstance(call.args[at], TensorSpec)]
    kept = [at for at in changed if at != call.position("grad")]
    return "*", {"changed": tuple(kept), "forms": _forms(call.output_tensors)}


def _multiplying(source: str) -> Callable[[Call], tuple[str, dict[str, Argument]]]:
    def arguments(call: Call) -> tuple[str, dict[str, Argument]]:
        widens = call.name.endswith("gemm_4bit") and _widened(call) is not None
        return f"{source} weight|mat2", {
            "widens": widens,
            "forms": _forms(call.output_tensors or destinations(call)),
        }

    return arguments


_SAME_BYTES = Equivalent("quantized.stream", "operators that move the same bytes", arguments=_streaming)
_SAME_GEMM = Equivalent(
    "quantized.multiply", "a GEMM of the same FLOPs and bytes", arguments=_multiplying("self")
)
_WEIGHT_ONLY = replace(GEMM, geometry=_weight_only, equivalent=_SAME_GEMM)
_WEIGHT_ONLY.define("_weight_int4pack_mm _weight_int4pack_mm_with_scales_and_zeros _weight_int8pack_mm")
_WEIGHT_ONLY.define("bitsandbytes::gemv_4bit", "self weight shape")
_WEIGHT_ONLY.define("bitsandbytes::int8_linear_matmul", "self weight")
_WEIGHT_ONLY.define(
    "bitsandbytes::gemm_4bit",
    "self weight shape absmax blocksize quant_type bias absmax_8bit",
    geometry=_four_bits,
    scratch_bytes=_bytes_of(_widened),
)
_MSLK = """bf16i4bf16_rowwise bf16i4bf16_rowwise_batched bf16i4bf16_shuffled bf16i4bf16_shuffled_batched
    f8i4bf16_rowwise f8i4bf16_shuffled f8f8bf16 f8f8bf16_rowwise f8f8bf16_rowwise_batched"""
for _name in _MSLK.split():
    _WEIGHT_ONLY.define(f"mslk::{_name} fbgemm::{_name}", "self weight")

_INT8 = replace(
    GEMM,
    geometry=_eight_bits,
    scratch_bytes=_bytes_of(_sums),
    equivalent=_SAME_GEMM._replace(arguments=_multiplying("rows")),
)
_INT8.define("bitsandbytes::int8_scaled_mm", "rows weight")
_INT8.define("bitsandbytes::int8_mixed_scaled_mm", "wide rows weight row_scales scales outliers")

# Not of the elementwise family, since the compiler cannot fuse them with their neighbours.
_CONVERSION = Operator(Family.COPY, instructions=8, equivalent=_SAME_BYTES)
_CONVERSION.define("""bitsandbytes::dequantize_4bit bitsandbytes::dequantize_blockwise bitsandbytes::int8_mm_dequant
    bitsandbytes::int8_vectorwise_dequant mslk::quantize_fp8_per_tensor mslk::preshuffle_i4""")
_CONVERSION.define("aten::_quantize_tensor aten::_quantize_tensor_dual", "self")
_CONVERSION.define("bitsandbytes::quantize_4bit bitsandbytes::quantize_blockwise", instructions=40)
_CONVERSION.define(
    "bitsandbytes::int8_vectorwise_quant bitsandbytes::int8_double_quant",
    "self threshold",
    traffic=_finding_outliers,
    waits_for=Wait.LIBRARY,
    waits_if=lambda call: bool(call.argument("threshold")),
)
_CONVERSION.define_matching(
    r"(torchao|ao)::(triton_(fp8|mx|to_mx|rht|weight_quantize)|mxfp8_quantize|mslk_|_fill_indices|_triton_permute)"
    r"(?!\w*mm)"
)

_UPDATE = Operator(Family.FUSED_OPTIMIZER, traffic=_updating, equivalent=_SAME_BYTES)
_UPDATE.define("bitsandbytes::optimizer_update_32bit", "name grad parameter state1 state2", instructions=40)
# Each state is looked up in its code book, and found in it again by bisection.
_UPDATE.define(
    "bitsandbytes::optimizer_update_8bit_blockwise", "name grad parameter state1 state2", instructions=200
)
