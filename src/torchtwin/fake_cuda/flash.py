"""FlashAttention's kernels as operators with no values, for the stand-ins in `packages`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_SETTINGS = (
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seqused_k, SymInt max_q, SymInt max_k, float dropout_p, "
    "bool is_causal, int window_size_left, int window_size_right, int score_ops, int version"
)
_INPUTS = "Tensor query, Tensor key, Tensor value"
_OPS_OF_A_CAP_OR_SLOPE = 3
_ALIGNMENT = 8
_ops: Any = torch.ops.torchtwin

torch.library.define(
    "torchtwin::flash_attention",
    f"({_INPUTS}, {_SETTINGS}, Tensor? new_key=None, Tensor? new_value=None, Tensor? qv=None) -> (Tensor, Tensor)",
)
torch.library.define(
    "torchtwin::flash_attention_backward",
    f"(Tensor grad, {_INPUTS}, Tensor out, Tensor lse, Tensor(a!) dq, Tensor(b!) dk, Tensor(c!) dv, {_SETTINGS}) -> ()",
)
torch.library.define("torchtwin::rotary", "(Tensor x, Tensor cos, Tensor sin) -> Tensor")
torch.library.define("torchtwin::rotary_in_place", "(Tensor(a!) x, Tensor cos, Tensor sin) -> ()")


def _results(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    *batch, queries, heads, _width = query.shape
    dtype = torch.bfloat16 if query.itemsize == 1 else query.dtype
    out = query.new_empty(*batch, queries, heads, value.shape[-1], dtype=dtype)
    return out, query.new_empty(*batch, heads, queries, dtype=torch.float32)


torch.library.register_fake("torchtwin::flash_attention", _results)
torch.library.register_fake("torchtwin::flash_attention_backward", lambda *_: None)
torch.library.register_fake("torchtwin::rotary", lambda x, *_: torch.empty_like(x))
torch.library.register_fake("torchtwin::rotary_in_place", lambda *_: None)


class Settings(NamedTuple):
    """The operators' arguments, after the tensors that have gradients."""

    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    seqused_k: Tensor | None
    max_q: int
    max_k: int
    dropout_p: float
    is_causal: bool
    window_size_left: int
    window_size_right: int
    score_ops: int
    version: int


def settings(
    version: int,
    causal: bool,
    window: Any = (-1, -1),
    softcap: float = 0.0,
    slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    *,
    packing: tuple[Any, ...] = (None, None, 0, 0),
    used: Tensor | None = None,
) -> Settings:
    """`packing` has the offsets of queries and of keys, and the longest sequence of each."""
    if any(each is not None and each.dtype != torch.int32 for each in (*packing[:2], used)):
        raise RuntimeError("FlashAttention's cu_seqlens and cache_seqlens must have dtype int32")
    score_ops = _OPS_OF_A_CAP_OR_SLOPE * (bool(softcap) + (slopes is not None))
    longest = int(packing[2] or 0), int(packing[3] or 0)
    masking = float(dropout_p), bool(causal), int(window[0]), int(window[1])
    return Settings._make((*packing[:2], used, *longest, *masking, score_ops, version))


def attend(how: Settings, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The output and its log-sum-exp. The inputs are q, k and v; or q and packed kv; or packed qkv."""
    width = inputs[-1].shape[-1]
    if padding := -width % _ALIGNMENT:
        inputs = tuple(pad(each, (0, padding)) for each in inputs)
    out, lse = _Attention.apply(how, *inputs)
    return out[..., :width] if padding else out, lse


def forward(how: Settings, q: Tensor, k: Tensor, v: Tensor, *more: Tensor | None) -> Any:
    """With no gradient. It refuses what the real kernels do, since that script would fail on a GPU."""
    allowed = (torch.float16, torch.bfloat16, torch.float8_e4m3fn)[: how.version]
    if q.dtype not in allowed or not q.dtype == k.dtype == v.dtype:
        raise RuntimeError(
            f"FlashAttention takes one of {allowed}, and got {q.dtype}, {k.dtype} and {v.dtype}"
        )
    if q.shape[-1] > 256:
        raise RuntimeError(f"FlashAttention takes heads of at most 256, and got {q.shape[-1]}")
    if q.shape[-2] % k.shape[-2]:
        raise RuntimeError(
            f"FlashAttention cannot share {k.shape[-2]} key heads among {q.shape[-2]} query heads"
        )
    return _ops.flash_attention(*map(_dense_rows, (q, k, v)), *how, *more)


def backward(how: Settings, grad: Tensor, *tensors: Any) -> None:
    """The tensors are q, k, v, the output and its log-sum-exp, and then dq, dk and dv, which it writes."""
    _ops.flash_attention_backward(*map(_dense_rows, (grad, *tensors[:3])), *tensors[3:], *how)


def cache_lengths(
    given: int | Tensor | None, batch: int, cache: Tensor, pages: Tensor | None
) -> Tensor | None:
    """How many keys each sequence has in a KV cache. None if the cache's shape says so."""
    if given is None and pages is not None:
        given = pages.shape[1] * cache.shape[1]
    if isinstance(given, int):
        return torch.full((batch,), given, dtype=torch.int32, device=cache.device)
    return given


def is_3_active() -> bool:
    """Whether the script has put FlashAttention 3 behind PyTorch's own flash operators."""
    current = getattr(torch.nn.attention, "current_flash_attention_impl", None)
    return current is not None and current() == "FA3"


def _dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _unpacked(tensors: Any) -> Any:
    return tensors if len(tensors) == 3 else (*tensors[:-1], *tensors[-1].unbind(-3))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, how: Settings, *inputs: Tensor) -> Any:
        out, lse = forward(how, *_unpacked(inputs))
        ctx.save_for_backward(out, lse, *how[:3], *inputs)
        ctx.numbers = tuple(how[3:])
        ctx.mark_non_differentiable(lse)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Any) -> Any:
        out, lse, *saved = ctx.saved_tensors
        how, inputs = Settings(*saved[:3], *ctx.numbers), saved[3:]
        grads = [torch.empty_like(each) for each in inputs]
        backward(how, grad, *_unpacked(inputs), out, lse, *_unpacked(grads))
        return None, *grads


class Rotation(torch.autograd.Function):
    """Rotary embeddings in one kernel. Its backward pass is the same, turned the other way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, in_place: bool, heads: Any = ()) -> Any:
        """`heads` indexes the part of `x` that is turned in place."""
        ctx.save_for_backward(cos, sin)
        ctx.how = in_place, heads
        return rotate(x, cos, sin, in_place, heads)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        in_place, heads = ctx.how
        return (
            rotate(grad.contiguous() if in_place else grad, cos, sin, in_place, heads),
            None,
            None,
            None,
            None,
        )


def rotate(x: Tensor, cos: Tensor, sin: Tensor, in_place: bool, heads: Any = ()) -> Any:
    if not in_place:
        return _ops.rotary(x, cos, sin)
    _ops.rotary_in_place(x[heads] if heads else x, cos, sin)
    return x
