"""The geometry of fused attention, whichever backend's operator it came as."""

import math
from typing import NamedTuple

from torchtwin.twin.calls import Call
from torchtwin.twin.operators.arguments import integer_at, number_at, tensor_at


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
    dropout: bool = False
    backward: bool = False

    @property
    def flops(self) -> int:
        """As PyTorch counts them: masked scores count too, and backward computes the scores again."""
        width = (
            3 * self.head_size + 2 * self.value_size if self.backward else self.head_size + self.value_size
        )
        return 2 * self.batch * self.heads * self.queries * self.keys * width


class _Schema(NamedTuple):
    """Where an operator keeps each argument. Key and value follow the query."""

    query: int
    dropout: int | None
    causal: int
    mask: int | None = None
    heads_first: bool = True
    """Tensors are [batch, heads, positions, size] and not [batch, positions, heads, size]."""
    offsets: int | None = None
    """Where sequences start, if they may be packed end to end."""
    backward: bool = False


_SCHEMAS = {
    "scaled_dot_product_attention _scaled_dot_product_attention_math "
    "_scaled_dot_product_fused_attention_overrideable": _Schema(0, 4, 5, 3),
    "_scaled_dot_product_flash_attention": _Schema(0, 3, 4),
    "_scaled_dot_product_flash_attention_for_cpu": _Schema(0, 3, 4, 5),
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention": _Schema(0, 5, 6, 3),
    "_flash_attention_forward": _Schema(0, 7, 8, None, False, 3),
    "_flash_attention_forward_no_dropout_inplace": _Schema(1, 8, 9, None, False, 4),
    "_efficient_attention_forward": _Schema(0, 8, 9, 3, False, 4),
    "_cudnn_attention_forward": _Schema(0, 9, 10, 3, True, 4),
    "_scaled_dot_product_flash_attention_backward": _Schema(1, 10, 11, backward=True),
    "_scaled_dot_product_flash_attention_for_cpu_backward": _Schema(1, 6, 7, 8, backward=True),
    "_scaled_dot_product_efficient_attention_backward": _Schema(1, 9, 11, 4, backward=True),
    "_scaled_dot_product_cudnn_attention_backward": _Schema(1, 13, 14, 8, backward=True),
    "_scaled_dot_product_fused_attention_overrideable_backward": _Schema(1, 12, 13, 4, backward=True),
    "_flash_attention_backward": _Schema(1, 10, 11, None, False, 6, True),
    "_efficient_attention_backward": _Schema(1, 11, 14, 4, False, 6, True),
    "_cudnn_attention_backward": _Schema(1, 13, 14, 8, True, 9, True),
    # The flash-attn package's own operators.
    "_flash_attn_forward": _Schema(0, 3, 5, None, False),
    "_flash_attn_backward": _Schema(1, 9, 11, None, False, None, True),
    "_flash_attn_varlen_forward": _Schema(0, 7, 9, None, False, 3),
    "_flash_attn_varlen_backward": _Schema(1, 13, 15, None, False, 9, True),
}
ATTENTION_SCHEMAS = {name: schema for names, schema in _SCHEMAS.items() for name in names.split()}


def attention(call: Call) -> Attention | None:
    """None for any other operator, and where the shapes are not known. Packed sequences count as equal."""
    schema = ATTENTION_SCHEMAS.get(call.base_name)
    if schema is None:
        return None
    query, key, value = (tensor_at(call, schema.query + offset) for offset in range(3))
    if query is None or key is None or value is None or min(len(s.shape) for s in (query, key, value)) < 2:
        return None
    offsets = tensor_at(call, schema.offsets)
    sequences = max(offsets.numel - 1, 1) if offsets is not None else 1
    heads_first = schema.heads_first and sequences == 1
    batch, heads, queries = _sizes(query.shape, heads_first)
    _, kv_heads, keys = _sizes(key.shape, heads_first)
    return Attention(
        batch=batch * sequences,
        heads=heads,
        kv_heads=kv_heads,
        queries=-(-queries // sequences),
        keys=-(-keys // sequences),
        head_size=query.shape[-1],
        value_size=value.shape[-1],
        dtype=query.dtype,
        causal=bool(integer_at(call, schema.causal)),
        masked=tensor_at(call, schema.mask) is not None,
        dropout=number_at(call, schema.dropout) > 0,
        backward=schema.backward,
    )


def _sizes(shape: tuple[int, ...], heads_first: bool) -> tuple[int, int, int]:
    """Batch, heads and positions."""
    *batch, outer, inner, _ = (1, *shape)
    return (math.prod(batch), outer, inner) if heads_first else (math.prod(batch), inner, outer)
