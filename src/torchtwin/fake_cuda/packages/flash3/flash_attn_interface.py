"""FlashAttention 3 on the fake GPU. Libraries read these signatures to learn what the release can do."""

import torch

from torchtwin.fake_cuda import flash

__version__ = "3.0.0"

# `activate_flash_attention_impl("FA3")` looks for these, though only a real GPU would call them.
for _name in ("fwd", "bwd"):
    if not hasattr(torch.ops.flash_attn_3, _name):
        torch.library.define(f"flash_attn_3::{_name}", "() -> ()")


# fmt: off
def flash_attn_func(q, k, v, softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None,
                    v_descale=None, window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None,
                    deterministic=False, sm_margin=0, return_attn_probs=False):
    return _run(_settings(causal, window_size, attention_chunk, softcap), return_attn_probs, qv, q, k, v)


def flash_attn_qkvpacked_func(qkv, softmax_scale=None, causal=False, q_descale=None, k_descale=None, v_descale=None,
                              window_size=(-1, -1), attention_chunk=0, softcap=0.0, deterministic=False,
                              num_heads_q=None, sm_margin=0, return_attn_probs=False):
    inputs = [qkv] if qkv.dim() == 5 else qkv.split([num_heads_q, *[(qkv.shape[2] - num_heads_q) // 2] * 2], 2)
    return _run(_settings(causal, window_size, attention_chunk, softcap), return_attn_probs, None, *inputs)


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None,
                           seqused_k=None, softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None,
                           v_descale=None, window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1,
                           pack_gqa=None, deterministic=False, sm_margin=0, return_attn_probs=False):
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    how = _settings(causal, window_size, attention_chunk, softcap, packing=packing, used=seqused_k)
    return _run(how, return_attn_probs, qv, q, k, v)


def flash_attn_with_kvcache(q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None,
                            cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, page_table=None,
                            cu_seqlens_q=None, cu_seqlens_k_new=None, max_seqlen_q=None, rotary_seqlens=None,
                            q_descale=None, k_descale=None, v_descale=None, softmax_scale=None, causal=False,
                            window_size=(-1, -1), attention_chunk=0, softcap=0.0, rotary_interleaved=True,
                            scheduler_metadata=None, num_splits=0, pack_gqa=None, sm_margin=0,
                            return_softmax_lse=False):
    batch = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    packing = cu_seqlens_q, None, max_seqlen_q, 0
    used = flash.cache_lengths(cache_seqlens, batch, k_cache, page_table)
    how = _settings(causal, window_size, attention_chunk, softcap, packing=packing, used=used)
    out, lse = flash.forward(how, q.detach(), k_cache.detach(), v_cache.detach(), k, v, qv)
    return (out, lse) if return_softmax_lse else out


# Ring attention and other kinds of context parallelism call these.
def _flash_attn_forward(q, k, v, k_new=None, v_new=None, qv=None, out_=None, cu_seqlens_q=None, cu_seqlens_k=None,
                        cu_seqlens_k_new=None, seqused_q=None, seqused_k=None, max_seqlen_q=None, max_seqlen_k=None,
                        page_table=None, kv_batch_idx=None, leftpad_k=None, rotary_cos=None, rotary_sin=None,
                        seqlens_rotary=None, q_descale=None, k_descale=None, v_descale=None, softmax_scale=None,
                        causal=False, window_size_left=-1, window_size_right=-1, attention_chunk=0, softcap=0.0,
                        *tuning, window_size=None, **named_tuning):
    packing, window = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), (window_size_left, window_size_right)
    how = _settings(causal, window_size or window, attention_chunk, softcap, packing=packing, used=seqused_k)
    return *flash.forward(how, q, k, v, k_new, v_new, qv), None, None


def _flash_attn_backward(dout, q, k, v, out, softmax_lse, cu_seqlens_q=None, cu_seqlens_k=None, sequed_q=None,
                         sequed_k=None, max_seqlen_q=None, max_seqlen_k=None, dq=None, dk=None, dv=None,
                         softmax_scale=None, is_causal=False, window_size_left=-1, window_size_right=-1, softcap=0.0,
                         deterministic=False, sm_margin=0):
    packing, window = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), (window_size_left, window_size_right)
    how = _settings(is_causal, window, 0, softcap, packing=packing, used=sequed_k)
    return flash.backward(how, dout, q, k, v, out, softmax_lse, dq, dk, dv)
# fmt: on


def get_scheduler_metadata(*sizes, **named_sizes):
    """The kernels take None, and then work it out themselves."""


def _settings(causal, window, chunk, softcap, **lengths):
    if chunk:  # The mean query sees as many keys in its chunk as it would in this window.
        window = (chunk // 2, 0 if causal else chunk // 2)
    return flash.settings(3, causal, window, softcap, **lengths)


def _run(how, with_lse, qv, *inputs):
    out, lse = flash.attend(how, *inputs) if qv is None else flash.forward(how, *inputs, None, None, qv)
    return (out, lse) if with_lse else out
