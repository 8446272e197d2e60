"""Fused attention."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

from torchtwin.ops.calls import Call
from torchtwin.ops.dtypes import item_bytes
from torchtwin.ops.entries import Equivalent, Family, Operator
from torchtwin.ops.kernels import AttentionKernel, Cuda, KernelShape, unit_for
from torchtwin.ops.questions import moved_bytes
from torchtwin.ops.steering import Control, extent, operand


class Attention(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_size: int
    value_size: int
    dtype: str
    causal: bool = False
    masked: bool = False
    """A tensor is added to the scores."""
    dropout: float = 0.0
    backward: bool = False

    @property
    def flops(self) -> int:
        """As PyTorch counts them: masked scores count too, and backward computes the scores again."""
        width = (
            3 * self.head_size + 2 * self.value_size if self.backward else self.head_size + self.value_size
        )
        return 2 * self.batch * self.heads * self.queries * self.keys * width

    @property
    def result_bytes(self) -> int:
        rows = self.heads * self.queries + (2 * self.kv_heads * self.keys if self.backward else 0)
        return self.batch * rows * self.value_size * item_bytes(self.dtype)

    def kernels(self, call: Call, cuda: Cuda) -> list[KernelShape]:
        backend = cuda.backend or _named_backend(call, self)
        return [attention_kernel(self, backend, moved_bytes(call), cuda.rates)] if self.flops else []


def attention_kernel(
    shape: Attention, backend: str, moved: float, rates: Mapping[str, float]
) -> AttentionKernel:
    """`backend` is "flash", "efficient" or "cudnn". The slowdowns are assumed, not measured."""
    rate, tensor_cores = unit_for(shape.dtype, rates, tf32=True)
    if shape.dtype == "float32" and tensor_cores:
        rate /= 3  # Three TF32 GEMMs make one that is exact in float32.
    return AttentionKernel(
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
        native=backend == "cudnn",
        score_work=(1 + shape.masked + 1.5 * (shape.dropout > 0)) * (2.5 if shape.backward else 1),
        slowdown=(1.6 if backend == "efficient" else 1) * (1.1 if shape.backward else 1),
        launches=3 if shape.backward else 1,
    )


def _named_backend(call: Call, shape: Attention) -> str:
    if "cudnn" in call.name or call.name.startswith("flash_attn_3"):  # Both are written for the chip.
        return "cudnn"
    # PyTorch's flash kernel takes neither a mask nor float32.
    return "efficient" if "efficient" in call.name or shape.masked or item_bytes(shape.dtype) > 2 else "flash"


def _attention(call: Call, heads_first: bool = True) -> Attention | None:
    """Tensors are [batch, heads, positions, size], or have the positions first. Packed sequences count as equal."""
    query, key, value = call.tensor("query"), call.tensor("key"), call.tensor("value")
    if query is None or key is None or value is None or min(len(s.shape) for s in (query, key, value)) < 2:
        return None
    offsets = None if "scaled_dot_product" in call.name else call.tensor("cum_seq_q", "cu_seqlens_q")
    sequences = max(offsets.numel - 1, 1) if offsets is not None else 1
    batch, heads, queries = _sizes(query.shape, heads_first and sequences == 1)
    _, kv_heads, keys = _sizes(key.shape, heads_first and sequences == 1)
    dropout = call.argument("dropout_p")
    return Attention(
        batch=batch * sequences,
        heads=heads,
        kv_heads=kv_heads,
        queries=-(-queries // sequences),
        keys=-(-keys // sequences),
        head_size=query.shape[-1],
        value_size=value.shape[-1],
        dtype=query.dtype,
        causal=bool(call.integer("is_causal", "custom_mask_type")),
        masked=call.tensor("attn_mask", "attn_bias", "bias") is not None,
        dropout=max(dropout, 0) if isinstance(dropout, int | float) else 0,
        backward="backward" in call.name,
    )


def _sizes(shape: tuple[int, ...], heads_first: bool) -> tuple[int, int, int]:
    """Batch, heads and positions."""
    *batch, outer, inner, _ = (1, *shape)
    return (math.prod(batch), outer, inner) if heads_first else (math.prod(batch), inner, outer)


def _packed_sequences(call: Call) -> Iterator[Control]:
    for tensor, name in (("query", "cum_seq_q"), ("key", "cum_seq_k")):
        if (bounds := call.tensor(name)) and bounds.numel > 1:
            yield Control(operand(call, name), "bounds", extent(call.argument(tensor), -3))


def _sdpa(name: str, function: str, home: Literal["cpu", "cuda", "gpu"]) -> None:
    for way in ("", "_backward"):
        equivalent = Equivalent(
            f"attention.{function}{way}", "this device's fused attention, without dropout", home
        )
        _ATTENTION.define(f"_scaled_dot_product_{name}{way}", equivalent=equivalent)


_ATTENTION = Operator(Family.ATTENTION, geometry=_attention)
_ATTENTION.define("""scaled_dot_product_attention _scaled_dot_product_attention_math
    _scaled_dot_product_fused_attention_overrideable _scaled_dot_product_fused_attention_overrideable_backward
    _cudnn_attention_forward _cudnn_attention_backward""")
_sdpa("flash_attention_for_cpu", "for_cpu", "cpu")
_sdpa("flash_attention", "flash", "gpu")
_sdpa("efficient_attention", "efficient", "gpu")
_sdpa("cudnn_attention", "cudnn", "cuda")

_POSITIONS_FIRST = replace(_ATTENTION, geometry=partial(_attention, heads_first=False))
_POSITIONS_FIRST.define("_flash_attention_forward _flash_attention_backward", controls=_packed_sequences)
_POSITIONS_FIRST.define(
    "_flash_attention_forward_no_dropout_inplace _efficient_attention_forward _efficient_attention_backward"
)

# The flash-attn package's own operators.
_GRADIENTS, _PACKED = "dout query key value out lse dq dk dv", "cu_seqlens_q cu_seqlens_k max_q max_k"
_POSITIONS_FIRST.define("_flash_attn_forward", "query key value dropout_p scale is_causal")
_POSITIONS_FIRST.define("_flash_attn_backward", f"{_GRADIENTS} dropout_p scale is_causal")
_POSITIONS_FIRST.define("_flash_attn_varlen_forward", f"query key value {_PACKED} dropout_p scale is_causal")
_POSITIONS_FIRST.define("_flash_attn_varlen_backward", f"{_GRADIENTS} {_PACKED} dropout_p scale is_causal")
