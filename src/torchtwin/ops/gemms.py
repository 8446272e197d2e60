"""Operators that multiply matrices."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

from torchtwin.ops.calls import Call, TensorSpec, tensors_in
from torchtwin.ops.dtypes import item_bytes
from torchtwin.ops.entries import UNKNOWN_OPERATOR, Equivalent, Family, Operator
from torchtwin.ops.kernels import Access, Cuda, GemmKernel, KernelShape, StreamingKernel, Tf32, unit_for
from torchtwin.ops.steering import Control, operand, spec_of


class Gemm(NamedTuple):
    """`batch` GEMMs of an m × k matrix and a k × n matrix."""

    batch: int
    m: int
    n: int
    k: int
    dtype: str
    steps: int = 1
    """How many times it runs, each after the last, as over the positions of a recurrent layer."""

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k * self.steps


class Gemms(list[Gemm]):
    """Those of one call."""

    @property
    def flops(self) -> int:
        return sum([each.flops for each in self])

    @property
    def result_bytes(self) -> int:
        return sum(
            each.batch * each.m * each.n * each.steps * max(item_bytes(each.dtype), 2) for each in self
        )

    def kernels(self, call: Call, cuda: Cuda) -> list[KernelShape]:
        aligned = all(map(_is_aligned, call.input_tensors))
        return [
            gemm_kernel(
                each, cuda.rates, cuda.tf32.gemms, aligned and each.n * item_bytes(each.dtype) % 16 == 0
            )
            for each in self
            if each.flops
        ]


class _Accumulated(Gemms):
    def kernels(self, call: Call, cuda: Cuda) -> list[KernelShape]:
        """Only a vector of biases is added inside the GEMM's kernel."""
        kernels, added = super().kernels(call, cuda), call.input_tensors[0]
        if len(added.shape) < 2 or call.argument("beta") == 0:
            return kernels
        extra = added.nbytes * (1 if call.is_in_place else 3)
        return [
            each._replace(moved_bytes=each.moved_bytes + extra)
            for each in kernels
            if isinstance(each, GemmKernel)
        ]


class _Recurrent(Gemms):
    def kernels(self, call: Call, cuda: Cuda) -> list[KernelShape]:
        """Each position's GEMM is followed by a kernel for its gates."""
        kernels = super().kernels(call, cuda._replace(tf32=Tf32(gemms=True)))
        for _, m, n, _, dtype, steps in (each for each in self if each.steps > 1):
            gates, nbytes = m * n * steps, m * n * steps * item_bytes(dtype)
            kernels.append(StreamingKernel(Access.CONTIGUOUS, gates, 2 * nbytes, nbytes, 16, launches=steps))
        return kernels


def gemm_kernel(
    gemm: Gemm, rates: Mapping[str, float], tf32: bool = False, aligned: bool = True
) -> GemmKernel:
    batch, m, n, k, dtype, steps = gemm
    item = item_bytes(dtype)
    moved = batch * ((m + n) * k * item + m * n * max(item, 2))
    rate, tensor_cores = unit_for(dtype, rates, tf32)
    return GemmKernel(batch, m, n, k, item, rate, tensor_cores, moved, aligned, launches=steps)


def _is_aligned(matrix: TensorSpec) -> bool:
    if len(matrix.shape) < 2 or 1 in matrix.shape[-2:]:
        return True
    pitch = matrix.shape[-1] if matrix.strides is None else max(matrix.strides[-2:])
    return pitch * item_bytes(matrix.dtype) % 16 == 0


def _multiply(left: TensorSpec | None, right: TensorSpec | None) -> list[Gemm]:
    if left is None or right is None or not left.shape or not right.shape:
        return []
    *left_batch, m, k = left.shape if len(left.shape) > 1 else (1, *left.shape)
    *right_batch, _, n = right.shape if len(right.shape) > 1 else (*right.shape, 1)
    if left.is_sparse:
        return [Gemm(1, m, n, -(-left.nnz // max(m, 1)), left.dtype)]
    if not right_batch:
        return [Gemm(1, m * math.prod(left_batch), n, k, left.dtype)]
    width = max(len(left_batch), len(right_batch))
    padded = ([1] * (width - len(batch)) + batch for batch in (left_batch, right_batch))
    return [Gemm(math.prod(map(max, *padded)), m, n, k, left.dtype)]


def _pair(left: str, right: str, kind: type[Gemms] = Gemms) -> Callable[[Call], Gemms]:
    return lambda call: kind(_multiply(call.tensor(left), call.tensor(right)))


def _pairs(call: Call) -> Gemms:
    pairs = zip(call.tensors("self"), call.tensors("mat2"), strict=False)
    return Gemms(gemm for pair in pairs for gemm in _multiply(*pair))


def _linear(call: Call) -> Gemms | None:
    """The weight has a row for each output. Its other sizes say nothing, because it may be packed."""
    rows, weight, results = call.tensor("self"), call.tensor("weight", "mat2"), call.output_tensors
    if rows is None or weight is None or not rows.shape or not weight.shape:
        return None
    n = results[0].shape[-1] if results and results[0].shape else weight.shape[0]
    return Gemms([Gemm(1, math.prod(rows.shape[:-1]), n, rows.shape[-1], rows.dtype)])


def _linear_backward(call: Call) -> Gemms | None:
    rows, weight = call.tensor("self"), call.tensor("weight")
    if rows is None or weight is None or len(weight.shape) != 2:
        return None
    m, (n, k) = math.prod(rows.shape[:-1]), weight.shape
    both = (Gemm(1, m, k, n, rows.dtype), Gemm(1, n, k, m, rows.dtype))
    return Gemms(compress(both, call.integers("output_mask") or (1, 1)))


_GEMM = Operator(Family.GEMM, geometry=_pair("self", "mat2"))
_GEMM.define("mm bmm _int_mm _scaled_mm_v2")
_GEMM.define("_scaled_mm", equivalent=Equivalent("layers.scaled_mm", "aten::mm in float32"))
_GEMM.define("mv", geometry=_pair("self", "vec"))
_GEMM.define("dot", geometry=_pair("self", "tensor"))
_GEMM.define("vdot matmul", geometry=_pair("self", "other"))
_GEMM.define("_sparse_mm", geometry=_pair("sparse", "dense"))
_GEMM.define("addmm", geometry=_pair("mat1", "mat2", _Accumulated))
_GEMM.define("baddbmm", geometry=_pair("batch1", "batch2", _Accumulated))
_GEMM.define("addbmm", geometry=_pair("batch1", "batch2"))
_GEMM.define("addmv", geometry=_pair("mat", "vec"))
_GEMM.define("_addmm_activation _sparse_addmm", geometry=_pair("mat1", "mat2"))
_GEMM.define("_foreach_mm", "self mat2", geometry=_pairs)
_GEMM.define("linear mkldnn_linear _weight_int8pack_mm _weight_int4pack_mm_for_cpu", geometry=_linear)
_GEMM.define("_linear_pointwise", "self weight", geometry=_linear)
_GEMM.define("linear_backward mkldnn_linear_backward", geometry=_linear_backward)


def _grouped(call: Call) -> Gemms | None:
    """Experts' GEMMs, with the ragged dimension shared out evenly."""
    left, right = call.tensor("self"), call.tensor("mat2")
    if left is None or right is None or min(len(left.shape), len(right.shape)) < 2:
        return None
    (*left_groups, m, k), (*right_groups, _, n) = left.shape, right.shape
    offsets = [spec.numel for spec in call.input_tensors[2:] if spec.dtype == "int32"]
    groups = max((left_groups or right_groups or offsets or [1])[0], 1)
    if not left_groups and not right_groups:
        k = -(-k // groups)
    elif not left_groups:
        m = -(-m // groups)
    elif not right_groups:
        n = -(-n // groups)
    return Gemms([Gemm(groups, m, n, k, left.dtype)])


def _group_ends(call: Call) -> Iterator[Control]:
    left, right = spec_of(call, "self"), spec_of(call, "mat2")
    by_rows = left.shape[0 if len(right.shape) == 3 else 1]
    total = right.shape[-1] if len(left.shape) == 3 else by_rows
    # Kernels need each group of a reduced or innermost dimension to begin on 16 bytes.
    aligned = left.device != "cpu" and len(right.shape) == 2
    yield Control(
        operand(call, "offs"), "ends", total, sizes=(16 // item_bytes(left.dtype) if aligned else 1,)
    )


_GEMM.define("_grouped_mm _scaled_grouped_mm", geometry=_grouped, controls=_group_ends)
_GEMM.define("_scaled_grouped_mm_v2", geometry=_grouped)
UNKNOWN_OPERATOR.define("transformers::grouped_mm_fallback", "self mat2 offs", controls=_group_ends)


def _recurrent(call: Call, *weights: str) -> Gemms | None:
    """Weights alternate: one that takes all positions at once, then one that takes them in turn."""
    sequence = call.tensor("input")
    if sequence is None or len(sequence.shape) < 2:
        return None
    # oneDNN is given its positions first, whatever the flag says.
    batch_first = len(weights) == 1 and call.integer("batch_first")
    rows = math.prod(sequence.shape[:-1])
    length = max(sequence.shape[1 if batch_first else 0] if len(sequence.shape) > 2 else 1, 1)
    matrices = [weight.shape for name in weights for weight in call.tensors(name) if len(weight.shape) == 2]
    found = _Recurrent()
    for position, (n, k) in enumerate(matrices):
        steps = length if position % 2 else 1
        found.append(Gemm(1, rows // steps, n, k, sequence.dtype, steps))
        if "backward" in call.name:
            found.append(Gemm(1, n, k, rows, sequence.dtype))
    return found


_LOCAL = "this device's recurrent layer"
_AGAIN = f"{_LOCAL}, forward again and then backward"
_RNN = replace(_GEMM, geometry=lambda call: _recurrent(call, "weight"))
_RNN.define("miopen_rnn miopen_rnn_backward")
_RNN.define("_cudnn_rnn", equivalent=Equivalent("recurrent.cudnn", _LOCAL, "cuda"))
_RNN.define("_cudnn_rnn_backward", equivalent=Equivalent("recurrent.cudnn_backward", _AGAIN, "cuda"))
_RNN.define(
    "mkldnn_rnn_layer",
    geometry=lambda call: _recurrent(call, "weight0", "weight1"),
    equivalent=Equivalent("recurrent.mkldnn", _LOCAL, "cpu"),
)
_RNN.define(
    "mkldnn_rnn_layer_backward",
    geometry=lambda call: _recurrent(call, "weight1", "weight2"),
    equivalent=Equivalent("recurrent.mkldnn_backward", _AGAIN, "cpu"),
)


def _self_attention_block(call: Call) -> Gemms | None:
    """PyTorch's fused inference forms of nn.MultiheadAttention and nn.TransformerEncoderLayer."""
    tokens, heads = call.tensor("self"), max(call.integer("num_head", "num_heads"), 1)
    if tokens is None or len(tokens.shape) != 3:
        return None
    (batch, length, width), dtype = tokens.shape, tokens.dtype
    weights = tensors_in(call.args[call.position("qkv_weight") :])
    matrices = [spec.shape for spec in weights if len(spec.shape) == 2 and spec.dtype == dtype]
    scores = Gemm(batch * heads, length, length, width // heads, dtype)
    projections = [Gemm(1, batch * length, n, k, dtype) for n, k in matrices if width in (n, k)]
    return Gemms([*projections, scores, scores._replace(n=scores.k, k=length)])


_GEMM.define("_native_multi_head_attention _transformer_encoder_layer_fwd", geometry=_self_attention_block)
