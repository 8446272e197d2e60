"""Fused attention."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Literal, NamedTuple

from torchtwin.ops.calls import Argument, Call, TensorSpec
from torchtwin.ops.dtypes import item_bytes
from torchtwin.ops.entries import (
    UNPRICED,
    Equivalent,
    Family,
    Operator,
    Traffic,
    each_once,
    geometry,
    total_bytes,
)
from torchtwin.ops.kernels import Access, AttentionKernel, Cuda, KernelShape, StreamingKernel, unit_for
from torchtwin.ops.questions import moved_bytes
from torchtwin.ops.steering import Control, extent, operand

_QUERY_OFFSETS = ("cum_seq_q", "cu_seqlens_q")
_KEY_OFFSETS = ("cum_seq_k", "cu_seqlens_k")
_KEYS_USED = ("seqused_k", "seqlen_k")
_OPS_OF_A_SOFTMAX = 6
_WIDEST_TUNED_HEAD, _WIDE_HEAD_SLOWDOWN = 128, 1.35
"""Backward has room on an SM for smaller tiles only. From SimuMax's timings of heads of 192 on a B200."""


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
    window: int = 0
    """The most keys that a query looks at. 0 for all of them."""
    uncounted_flops: int = 0
    score_ops: float = 0.0
    """Arithmetic on each score beside the softmax, such as a soft cap's."""

    @property
    def reach(self) -> tuple[int, bool]:
        """How many keys a query walks, and whether a causal mask then spares about half of them."""
        if not 0 < self.window < self.keys:
            return self.keys, self.causal
        # A window is cut short at the start of a sequence, and at its end too unless it is causal.
        cut = self.window**2 // (self.keys * (2 if self.causal else 4)) * self.queries // self.keys
        return max(self.window - cut, 1), False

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


class RaggedAttention(NamedTuple):
    """Attention in which queries differ in their keys: over sequences of several lengths, or under a block mask."""

    typical: Attention
    """Of the sequence that the mean query is in."""
    queries: int
    pairs: int
    """Of a query and a key. If the twin lacks the lengths, the fewest that there can be."""
    most_pairs: int

    @property
    def flops(self) -> int:
        return self.typical._replace(batch=1, queries=1, keys=self.pairs).flops

    @property
    def uncounted_flops(self) -> int:
        return self.typical._replace(batch=1, queries=1, keys=max(self.most_pairs - self.pairs, 0)).flops

    @property
    def result_bytes(self) -> int:
        return self.typical._replace(batch=1, queries=self.queries, keys=self.queries).result_bytes

    def kernels(self, call: Call, cuda: Cuda) -> list[KernelShape]:
        batch = self.flops / max(self.typical.flops, 1)
        kernels = self.typical.kernels(call, cuda)
        return [each._replace(batch=batch) for each in kernels if isinstance(each, AttentionKernel)]


def attention_kernel(
    shape: Attention, backend: str, moved: float, rates: Mapping[str, float]
) -> AttentionKernel:
    """`backend` is "flash", "efficient", "cudnn" or "flex". The slowdowns of the backends are assumed, not measured."""
    rate, tensor_cores = unit_for(shape.dtype, rates, tf32=True)
    if shape.dtype == "float32" and tensor_cores:
        rate /= 3  # Three TF32 GEMMs make one that is exact in float32.
    keys, causal = shape.reach
    slowdown = {"efficient": 1.6, "flex": _flex_slowdown(rate, shape.backward)}.get(backend, 1)
    if backend == "cudnn" and shape.backward and shape.head_size > _WIDEST_TUNED_HEAD:
        slowdown *= _WIDE_HEAD_SLOWDOWN
    score_work = 1 + shape.masked + 1.5 * (shape.dropout > 0) + shape.score_ops / _OPS_OF_A_SOFTMAX
    return AttentionKernel(
        shape.batch,
        shape.heads,
        max(min(shape.kv_heads, shape.heads), 1),
        shape.queries,
        keys,
        shape.flops // (2 * shape.batch * shape.heads * shape.queries * shape.keys),
        rate,
        tensor_cores,
        # Backward adds up the query's gradient in float32, and converts it in a kernel of its own.
        moved * (1.5 if shape.backward else 1),
        causal,
        native=backend in ("cudnn", "flex"),
        score_work=score_work * (2.5 if shape.backward else 1),
        slowdown=slowdown * (1.1 if shape.backward else 1),
        launches=3 if shape.backward else 1,
    )


def _flex_slowdown(rate: float, backward: bool) -> float:
    """Of Triton's kernel against the chip's best: on Ampere, on Hopper and on Blackwell."""
    if rate <= 2048:
        return 1 / (0.85 if backward else 0.9)
    return 1 / 0.7 if rate <= 4096 else 2.1


def is_native(call: Call) -> bool:
    """cuDNN and FlashAttention 3 are written for the chip."""
    return "cudnn" in call.name or call.name.startswith("flash_attn_3") or call.integer("version") == 3


def _named_backend(call: Call, shape: Attention) -> str:
    if is_native(call):
        return "cudnn"
    if call.name.startswith("torchtwin::flex"):
        return "flex"
    # PyTorch's flash kernel takes neither a mask nor float32.
    return "efficient" if "efficient" in call.name or shape.masked or item_bytes(shape.dtype) > 2 else "flash"


def _attention(call: Call, heads_first: bool = True) -> Attention | RaggedAttention | None:
    """Tensors are [batch, heads, positions, size], or have the positions first."""
    query, key, value = call.tensor("query"), call.tensor("key"), call.tensor("value")
    if query is None or key is None or value is None:
        return None
    shapes = [spec.parts[0] if spec.parts else spec.shape for spec in (query, key, value)]
    if min(map(len, shapes)) < 2:
        return None
    offsets = None if "scaled_dot_product" in call.name else call.tensor(*_QUERY_OFFSETS)
    is_packed = (offsets is not None and offsets.numel > 1) or (not heads_first and len(query.shape) == 3)
    batch, heads, queries = _sizes(shapes[0], heads_first and not is_packed)
    pages, kv_heads, keys = _sizes(shapes[1], heads_first and not is_packed)
    dropout, second_query = call.argument("dropout_p"), call.tensor("qv")
    shape = Attention(
        batch=batch,
        heads=heads,
        kv_heads=kv_heads,
        queries=queries,
        keys=keys,
        head_size=shapes[0][-1] + (shapes[2][-1] if second_query else 0),
        value_size=shapes[2][-1],
        dtype=query.dtype,
        causal=bool(call.integer("is_causal", "custom_mask_type")),
        masked=call.tensor("attn_mask", "attn_bias", "bias") is not None,
        dropout=max(dropout, 0) if isinstance(dropout, int | float) else 0,
        backward="backward" in call.name or call.name.endswith("bwd"),
        window=_window(call),
        score_ops=min(max(call.integer("score_ops"), 0), 1000),
    )
    if query.parts:
        lengths = [[part[-2] for part in spec.parts if len(part) > 1] for spec in (query, key)]
        return _of_lengths(shape, *lengths)
    if is_packed or call.tensor(*_KEYS_USED):
        return _packed(call, shape._replace(keys=pages * keys), offsets if is_packed else None)
    return shape


def _sizes(shape: tuple[int, ...], heads_first: bool) -> tuple[int, int, int]:
    """Batch, heads and positions."""
    *batch, outer, inner, _ = (1, *shape)
    return (math.prod(batch), outer, inner) if heads_first else (math.prod(batch), inner, outer)


def _window(call: Call) -> int:
    """Its reach to the left and right, where a negative one is unlimited."""
    given = call.integers("window_size") or (call.integer("window_size_left", default=-1),)
    right = given[1] if len(given) > 1 else call.integer("window_size_right")
    return given[0] + max(right, 0) + 1 if given[0] > 0 and (right >= 0 or call.integer("is_causal")) else 0


def _of_lengths(shape: Attention, queries: Sequence[int], keys: Sequence[int]) -> RaggedAttention | None:
    if len(queries) != len(keys) or min((*queries, *keys), default=-1) < 0:
        return None
    total, pairs = sum(queries), sum(map(math.prod, zip(queries, keys, strict=True)))
    return _ragged(shape, total, sum(length**2 for length in queries) // max(total, 1), pairs, pairs)


def _ragged(shape: Attention, queries: int, length: int, pairs: int, most_pairs: int) -> RaggedAttention:
    typical = shape._replace(batch=1, queries=max(length, 1), keys=max(pairs // max(queries, 1), 1))
    return RaggedAttention(typical, queries, pairs, most_pairs)


def _packed(call: Call, shape: Attention, offsets: TensorSpec | None) -> RaggedAttention:
    """`shape` has all the keys, end to end. Each sequence attends only to its own."""

    def lengths(*names: str) -> list[int]:
        return [stop - start for start, stop in pairwise(call.lengths_in(*names) or ())]

    count, total = max(offsets.numel - 1 if offsets else shape.batch, 1), shape.batch * shape.queries
    queries = (
        lengths(*_QUERY_OFFSETS) if offsets else [shape.queries] * len(call.lengths_in(*_KEYS_USED) or ())
    )
    is_cached = call.tensor(*_KEYS_USED) is not None
    new = spec.shape[1] if (spec := call.tensor("new_key")) and len(spec.shape) == 4 else 0
    cached = [length + new for length in call.lengths_in(*_KEYS_USED) or ()]
    keys = cached if is_cached else lengths(*_KEY_OFFSETS) if call.tensor(*_KEY_OFFSETS) else queries
    if known := _of_lengths(shape, queries, keys):
        return known
    longest_query = max(call.integer("max_q", "max_seqlen_q"), 0) or total
    longest_key = max(call.integer("max_k", "max_seqlen_k"), 0) or shape.keys
    most = min(total * longest_key, shape.keys * longest_query)
    if is_cached or offsets is None:
        least = min(total, most)
    elif count * longest_query == total or count * longest_key == shape.keys:  # One side's are all alike.
        least = most = total * shape.keys // count
    else:
        least = total * total // count if total == shape.keys else min(total, most)
    return _ragged(shape, total, total // count, least, most)


def _flex(call: Call) -> Attention | RaggedAttention | None:
    """A block mask lets it pass over blocks, and the twin does not hold which."""
    shape, mask = _attention(call), call.argument("block_mask")
    sizes = [each for each in mask if type(each) is int] if isinstance(mask, tuple) else []
    if not isinstance(shape, Attention) or len(sizes) < 2:
        return None
    if sizes[-2] >= shape.queries and sizes[-1] >= shape.keys:
        return shape
    queries = shape.batch * shape.queries
    return _ragged(
        shape, queries, shape.queries, queries * min(max(sizes[-1], 0), shape.keys), queries * shape.keys
    )


def _block_sparse(call: Call) -> Attention | RaggedAttention | None:
    """It walks the blocks that the mask leaves, and works the mask out only in those that are partly left."""
    shape, counts = _attention(call), call.tensor("partial_blocks")
    if not isinstance(shape, Attention) or counts is None or not counts.numel:
        return shape
    queries, block = shape.batch * shape.queries, max(call.integer("block_keys"), 0)
    partial_blocks, full_blocks = (call.lengths_in(name) for name in ("partial_blocks", "full_blocks"))
    if not partial_blocks or (call.tensor("full_blocks") and not full_blocks):
        return _ragged(shape, queries, shape.queries, queries * min(block, shape.keys), queries * shape.keys)
    blocks = max(partial_blocks[0] + (full_blocks or (0,))[0], 0)
    masking = min(max(call.integer("mask_ops") * partial_blocks[0] / max(blocks, 1), 0), 1000)
    # The last block of keys may be short.
    pairs = queries * shape.keys * blocks // (counts.numel * max(-(-shape.keys // max(block, 1)), 1))
    return _ragged(shape._replace(score_ops=shape.score_ops + masking), queries, shape.queries, pairs, pairs)


def _keys_in_use(call: Call) -> Traffic:
    """A decoding step reads only a part of its KV cache: what is filled, in its window, and left by its mask."""
    moved, shape, key = each_once(call), geometry(call), call.tensor("key")
    if not isinstance(shape, RaggedAttention) or shape.typical.backward or key is None or not key.numel:
        return moved
    one = shape.typical
    rows = shape.queries / one.queries * min(one.reach[0] + one.queries, one.keys * one.queries)
    unread = 1 - min(rows * one.kv_heads * key.shape[-1] / key.numel, 1)
    is_cache = call.tensor(*_KEYS_USED) or one.queries < one.keys
    cache = total_bytes([key, *call.tensors("value")]) if is_cache else 0
    return moved._replace(read=moved.read - int(unread * cache))


def _dense_stand_in(call: Call) -> tuple[str, dict[str, Argument]]:
    """The arguments of the functions in `equivalents.ragged`."""
    if not isinstance(shape := geometry(call), Attention | RaggedAttention):
        return "", {}
    one = shape if isinstance(shape, Attention) else shape.typical
    queries = one.batch * one.queries if isinstance(shape, Attention) else shape.queries
    keys, causal = one.reach
    if causal and (one.queries != keys or queries % max(keys, 1)):
        keys, causal = keys - min(one.queries, keys) // 2, False
    is_flex = "flex" in call.name
    sizes = {"keys": max(keys, 1), "causal": causal, "native": is_native(call), "heads_first": is_flex}
    backward = "grad|grad_out|grad_out_ query key value out dq dk dv"
    return backward if one.backward else "query key value", dict(sizes)


def _packed_sequences(call: Call) -> Iterator[Control]:
    for tensor, names in (("query", _QUERY_OFFSETS), ("key", _KEY_OFFSETS)):
        if (bounds := call.tensor(*names)) and bounds.numel > 1:
            yield Control(operand(call, *names), "bounds", extent(call.argument(tensor), -3))


def _sdpa(name: str, function: str, home: Literal["cpu", "cuda", "gpu"]) -> None:
    for way in ("", "_backward"):
        equivalent = Equivalent(
            f"attention.{function}{way}", "this device's fused attention, without dropout", home
        )
        _ATTENTION.define(f"_scaled_dot_product_{name}{way}", equivalent=equivalent)


_ATTENTION = Operator(Family.ATTENTION, geometry=_attention)
_ATTENTION.define("""scaled_dot_product_attention _scaled_dot_product_attention_math
    _scaled_dot_product_attention_math_for_mps _scaled_dot_product_fused_attention_overrideable
    _scaled_dot_product_fused_attention_overrideable_backward""")
_ATTENTION.define("_triton_scaled_dot_attention", "query key value dropout_p")
_ATTENTION.define("higher_order::flex_attention", "query key value score_mod block_mask", geometry=_flex)
_ATTENTION.define(
    "higher_order::flex_attention_backward",
    "query key value out lse grad_out grad_lse graph joint_graph block_mask",
    geometry=_flex,
)
_sdpa("flash_attention_for_cpu", "for_cpu", "cpu")
_sdpa("flash_attention", "flash", "gpu")
_sdpa("efficient_attention", "efficient", "gpu")
_sdpa("cudnn_attention", "cudnn", "cuda")

_PACKABLE = replace(
    _ATTENTION, controls=_packed_sequences, lengths=(*_QUERY_OFFSETS, *_KEY_OFFSETS, *_KEYS_USED)
)
_PACKABLE.define("_cudnn_attention_forward _cudnn_attention_backward")
_DENSE = "this device's dense fused attention, over as many pairs of a query and a key"
_FORWARD = replace(
    _PACKABLE,
    geometry=partial(_attention, heads_first=False),
    traffic=_keys_in_use,
    equivalent=Equivalent("ragged.attend", _DENSE, arguments=_dense_stand_in),
)
_BACKWARD = replace(
    _FORWARD, equivalent=Equivalent("ragged.attend_backward", _DENSE, arguments=_dense_stand_in)
)
_FORWARD.define(
    "_flash_attention_forward _flash_attention_forward_no_dropout_inplace _efficient_attention_forward"
)
_BACKWARD.define("_flash_attention_backward _efficient_attention_backward")

# torch.nn.attention.varlen
_VARLEN = "cum_seq_q cum_seq_k max_q max_k is_causal"
_VARLEN_FORWARD = f"query key value {_VARLEN} scale window_size enable_gqa seqused_k"
_FORWARD.define("torch_attn::_varlen_attn", _VARLEN_FORWARD)
_FORWARD.define("torch_attn::_varlen_attn_out", f"out {_VARLEN_FORWARD}")
_FORWARD.define(
    "aten::_cudnn_attention_forward_no_dropout_inplace", f"out query key value {_VARLEN} scale seqused_k"
)
_BACKWARD.define(
    "torch_attn::_varlen_attn_backward", f"grad query key value out lse {_VARLEN} rng_state scale window_size"
)

# The operators of FlashAttention 2 and 3, and of their stand-ins on the fake device.
_SAVED, _PACKED = "grad query key value out lse", "cu_seqlens_q cu_seqlens_k max_q max_k"
_MASK = "is_causal window_size_left window_size_right"
_TWO, _LENGTHS = f"dropout_p scale {_MASK}", "seqused_q seqused_k max_q max_k"
for _like, _name, _inputs in (
    (_FORWARD, "forward", "query key value"),
    (_BACKWARD, "backward", f"{_SAVED} dq dk dv"),
    (_FORWARD, "varlen_forward", f"query key value {_PACKED}"),
    (_BACKWARD, "varlen_backward", f"{_SAVED} dq dk dv {_PACKED}"),
):
    _like.define(f"flash_attn::_flash_attn_{_name}", f"{_inputs} {_TWO}")
    _like.define(f"_flash_attn_{_name}", f"{_inputs} {_TWO}", equivalent=None)  # in a fork's namespace
_FORWARD.define(
    "flash_attn_3::fwd flash_attn_3::_flash_attn_forward",
    f"query key value new_key new_value qv out cu_seqlens_q cu_seqlens_k new_offsets {_LENGTHS} pages batch_index "
    f"left_padding cos sin rotary_lengths q_descale k_descale v_descale scale {_MASK}",
)
_BACKWARD.define("flash_attn_3::bwd", f"{_SAVED} dq dk dv cu_seqlens_q cu_seqlens_k {_LENGTHS} scale {_MASK}")
_BACKWARD.define(
    "flash_attn_3::_flash_attn_backward",
    f"{_SAVED} cu_seqlens_q cu_seqlens_k {_LENGTHS} dq dk dv scale {_MASK}",
)
_OURS = f"cu_seqlens_q cu_seqlens_k seqused_k max_q max_k dropout_p {_MASK} score_ops version"
_FORWARD.define("torchtwin::flash_attention", f"query key value {_OURS} new_key new_value qv")
_BACKWARD.define("torchtwin::flash_attention_backward", f"{_SAVED} dq dk dv {_OURS}")
for _name in ("rotary", "rotary_in_place"):
    Operator(Family.ELEMENTWISE, instructions=6).define(
        f"torchtwin::{_name}",
        "x cos sin",
        equivalent=Equivalent(
            "ragged.rotary", "aten::neg", arguments=lambda c: ("x", {"in_place": bool(c.writes)})
        ),
    )

# Compiled flex_attention.
_BLOCKS = "partial_blocks full_blocks block_keys score_ops mask_ops"
for _like, _name, _inputs in ((_FORWARD, "", "query key value"), (_BACKWARD, "_backward", _SAVED)):
    _like.define(
        f"torchtwin::flex_attention{_name}",
        f"{_inputs} {_BLOCKS}",
        geometry=_block_sparse,
        controls=None,
        lengths=("partial_blocks", "full_blocks"),
        summed=True,
    )


# The gradient of a tensor that an uncompiled score_mod indexes.
UNPRICED.define("flex_lib::zeros_and_scatter")


def _pairs_tried(call: Call, moved: Traffic) -> list[StreamingKernel]:
    pairs = math.prod(call.integers("shape") or ()) * call.integer("block")
    instructions = min(max(call.integer("mask_ops"), 0), 1000) + 1
    return [StreamingKernel(Access.CONTIGUOUS, min(max(pairs, 1), 2**60), *moved, instructions, walks=0)]


UNPRICED.define(
    "torchtwin::block_mask",
    "like shape block mask_ops",
    family=Family.REDUCTION,
    kernels=_pairs_tried,
    equivalent=Equivalent(
        "ragged.block_mask",
        "a comparison for each pair of a query and a key",
        arguments=lambda call: ("like", {"shape": call.integers("shape"), "block": call.integer("block")}),
    ),
)
