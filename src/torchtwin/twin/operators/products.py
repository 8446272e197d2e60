"""The matrix products that an operator computes."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torchtwin.twin.calls import Call, TensorSpec
from torchtwin.twin.operators.arguments import integer_at, integers_at, stem, tensor_at, tensors_at


class Product(NamedTuple):
    """`batch` products of an m × k matrix and a k × n matrix."""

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


def products(call: Call) -> list[Product]:
    """Empty for any other operator, and where the shapes are not known."""
    reader = PRODUCT_READERS.get(stem(call))
    return reader(call) if reader else []


def _multiply(left: TensorSpec | None, right: TensorSpec | None) -> list[Product]:
    if left is None or right is None or not left.shape or not right.shape:
        return []
    *left_batch, m, k = left.shape if len(left.shape) > 1 else (1, *left.shape)
    *right_batch, _, n = right.shape if len(right.shape) > 1 else (*right.shape, 1)
    if left.is_sparse:
        return [Product(1, m, n, -(-left.nnz // max(m, 1)), left.dtype)]
    if not right_batch:
        return [Product(1, m * math.prod(left_batch), n, k, left.dtype)]
    width = max(len(left_batch), len(right_batch))
    padded = ([1] * (width - len(batch)) + batch for batch in (left_batch, right_batch))
    return [Product(math.prod(map(max, *padded)), m, n, k, left.dtype)]


def _pair(first: int, call: Call) -> list[Product]:
    return _multiply(tensor_at(call, first), tensor_at(call, first + 1))


def _pairs(call: Call) -> list[Product]:
    pairs = zip(tensors_at(call, 0), tensors_at(call, 1), strict=False)
    return [product for pair in pairs for product in _multiply(*pair)]


def _linear(call: Call) -> list[Product]:
    """The weight has a row for each output. Its other sizes say nothing, because it may be packed."""
    rows, weight = tensor_at(call, 0), tensor_at(call, 1)
    if rows is None or weight is None or not rows.shape or not weight.shape:
        return []
    results = call.output_tensors
    n = results[0].shape[-1] if results and results[0].shape else weight.shape[0]
    return [Product(1, math.prod(rows.shape[:-1]), n, rows.shape[-1], rows.dtype)]


def _linear_backward(call: Call) -> list[Product]:
    rows, weight = tensor_at(call, 0), tensor_at(call, 2)
    if rows is None or weight is None or len(weight.shape) != 2:
        return []
    m, (n, k) = math.prod(rows.shape[:-1]), weight.shape
    both = (Product(1, m, k, n, rows.dtype), Product(1, n, k, m, rows.dtype))
    return [product for product, wanted in zip(both, integers_at(call, 3) or (1, 1), strict=False) if wanted]


def _grouped(call: Call) -> list[Product]:
    """Experts' products, with the ragged dimension shared out evenly."""
    left, right = tensor_at(call, 0), tensor_at(call, 1)
    if left is None or right is None or min(len(left.shape), len(right.shape)) < 2:
        return []
    (*left_groups, m, k), (*right_groups, _, n) = left.shape, right.shape
    offsets = [spec.numel for spec in call.input_tensors[2:] if spec.dtype == "int32"]
    groups = max((left_groups or right_groups or offsets or [1])[0], 1)
    if not left_groups and not right_groups:
        k = -(-k // groups)
    elif not left_groups:
        m = -(-m // groups)
    elif not right_groups:
        n = -(-n // groups)
    return [Product(groups, m, n, k, left.dtype)]


def _recurrent(
    sequence: TensorSpec | None, weights: list[TensorSpec], batch_first: bool, passes: int
) -> list[Product]:
    """Weights alternate: one that takes all positions at once, then one that takes them in turn."""
    if sequence is None or len(sequence.shape) < 2:
        return []
    rows = math.prod(sequence.shape[:-1])
    length = max(sequence.shape[1 if batch_first else 0] if len(sequence.shape) > 2 else 1, 1)
    matrices = [weight.shape for weight in weights if len(weight.shape) == 2]
    found = []
    for position, (n, k) in enumerate(matrices):
        steps = length if position % 2 else 1
        found.append(Product(1, rows // steps, n, k, sequence.dtype, steps))
        if passes == 2:
            found.append(Product(1, n, k, rows, sequence.dtype))
    return found


def _stacked_recurrent(batch_first: int, passes: int, call: Call) -> list[Product]:
    return _recurrent(tensor_at(call, 0), tensors_at(call, 1), bool(integer_at(call, batch_first)), passes)


def _recurrent_layer(passes: int, call: Call) -> list[Product]:
    return _recurrent(tensor_at(call, 0), tensors_at(call, 1) + tensors_at(call, 2), False, passes)


def _self_attention_block(first_weight: int, call: Call) -> list[Product]:
    """PyTorch's fused inference forms of nn.MultiheadAttention and nn.TransformerEncoderLayer."""
    tokens, heads = tensor_at(call, 0), max(integer_at(call, first_weight - 1), 1)
    if tokens is None or len(tokens.shape) != 3:
        return []
    (batch, length, width), dtype = tokens.shape, tokens.dtype
    weights = [tensor_at(call, position) for position in range(first_weight, len(call.args))]
    matrices = [spec.shape for spec in weights if spec and len(spec.shape) == 2 and spec.dtype == dtype]
    return [
        *(Product(1, batch * length, n, k, dtype) for n, k in matrices if width in (n, k)),
        Product(batch * heads, length, length, width // heads, dtype),
        Product(batch * heads, length, width // heads, length, dtype),
    ]


_READERS: dict[str, Callable[[Call], list[Product]]] = {
    "mm bmm mv dot vdot matmul _int_mm _scaled_mm _scaled_mm_v2 _sparse_mm": partial(_pair, 0),
    "addmm baddbmm addbmm addmv _addmm_activation _sparse_addmm": partial(_pair, 1),
    "_foreach_mm": _pairs,
    "linear mkldnn_linear _linear_pointwise _weight_int8pack_mm _weight_int4pack_mm_for_cpu": _linear,
    "linear_backward mkldnn_linear_backward": _linear_backward,
    "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2": _grouped,
    "_cudnn_rnn": partial(_stacked_recurrent, 10, 1),
    "_cudnn_rnn_backward": partial(_stacked_recurrent, 14, 2),
    "miopen_rnn": partial(_stacked_recurrent, 8, 1),
    "miopen_rnn_backward": partial(_stacked_recurrent, 13, 2),
    "mkldnn_rnn_layer": partial(_recurrent_layer, 1),
    "mkldnn_rnn_layer_backward": partial(_recurrent_layer, 2),
    "_native_multi_head_attention": partial(_self_attention_block, 5),
    "_transformer_encoder_layer_fwd": partial(_self_attention_block, 3),
}
PRODUCT_READERS = {name: reader for names, reader in _READERS.items() for name in names.split()}
