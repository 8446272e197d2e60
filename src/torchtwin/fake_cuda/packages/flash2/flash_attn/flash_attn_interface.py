"""The package's functions. Libraries read their signatures to learn what the release can do."""

import torch

from torchtwin.fake_cuda import flash


# fmt: off
def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
                    alibi_slopes=None, deterministic=False, return_attn_probs=False):
    return _run(flash.settings(2, causal, window_size, softcap, alibi_slopes, dropout_p), return_attn_probs, q, k, v)


def flash_attn_kvpacked_func(q, kv, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1),
                             softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False):
    return _run(flash.settings(2, causal, window_size, softcap, alibi_slopes, dropout_p), return_attn_probs, q, kv)


def flash_attn_qkvpacked_func(qkv, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1),
                              softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False):
    return _run(flash.settings(2, causal, window_size, softcap, alibi_slopes, dropout_p), return_attn_probs, qkv)


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
                           softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
                           deterministic=False, return_attn_probs=False, block_table=None):
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    how = flash.settings(2, causal, window_size, softcap, alibi_slopes, dropout_p, packing=packing)
    return _run(how, return_attn_probs, q, k, v)


def flash_attn_varlen_kvpacked_func(q, kv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
                                    softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
                                    alibi_slopes=None, deterministic=False, return_attn_probs=False):
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    how = flash.settings(2, causal, window_size, softcap, alibi_slopes, dropout_p, packing=packing)
    return _run(how, return_attn_probs, q, kv)


def flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, max_seqlen, dropout_p=0.0, softmax_scale=None, causal=False,
                                     window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False,
                                     return_attn_probs=False):
    packing = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    how = flash.settings(2, causal, window_size, softcap, alibi_slopes, dropout_p, packing=packing)
    return _run(how, return_attn_probs, qkv)


def flash_attn_with_kvcache(q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None,
                            cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None,
                            softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
                            rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False):
    used = flash.cache_lengths(cache_seqlens, len(q), k_cache, block_table)
    how = flash.settings(2, causal, window_size, softcap, alibi_slopes, used=used)
    out, lse = flash.forward(how, q.detach(), k_cache.detach(), v_cache.detach(), k, v)
    return (out, lse) if return_softmax_lse else out


# Ring attention and other kinds of context parallelism call these.
def _flash_attn_forward(q, k, v, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
                        alibi_slopes, return_softmax):
    how = flash.settings(2, causal, (window_size_left, window_size_right), softcap, alibi_slopes, dropout_p)
    return *flash.forward(how, q, k, v), q.new_empty(0), q.new_empty(2, dtype=torch.int64)


def _flash_attn_varlen_forward(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p,
                               softmax_scale, causal, window_size_left=-1, window_size_right=-1, softcap=0.0,
                               alibi_slopes=None, return_softmax=False, block_table=None, leftpad_k=None,
                               seqused_k=None, zero_tensors=False):
    packing, window = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), (window_size_left, window_size_right)
    how = flash.settings(2, causal, window, softcap, alibi_slopes, dropout_p, packing=packing, used=seqused_k)
    return *flash.forward(how, q, k, v), q.new_empty(0), q.new_empty(2, dtype=torch.int64)


def _flash_attn_backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, dropout_p, softmax_scale, causal,
                         window_size_left, window_size_right, softcap, alibi_slopes, deterministic, rng_state=None):
    how = flash.settings(2, causal, (window_size_left, window_size_right), softcap, alibi_slopes, dropout_p)
    return flash.backward(how, dout, q, k, v, out, softmax_lse, dq, dk, dv)


def _flash_attn_varlen_backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k,
                                max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal, window_size_left,
                                window_size_right, softcap, alibi_slopes, deterministic, rng_state=None,
                                zero_tensors=False):
    packing, window = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), (window_size_left, window_size_right)
    how = flash.settings(2, causal, window, softcap, alibi_slopes, dropout_p, packing=packing)
    return flash.backward(how, dout, q, k, v, out, softmax_lse, dq, dk, dv)
# fmt: on


_wrapped_flash_attn_forward, _wrapped_flash_attn_backward = _flash_attn_forward, _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def _run(how, with_lse, *inputs):
    out, lse = flash.attend(how, *inputs)
    return (out, lse, out.new_empty(0)) if with_lse else out
