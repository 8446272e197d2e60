"""Rotary embeddings, which models import wherever they find the package."""

import torch

from torchtwin.fake_cuda.flash import Rotation


def apply_rotary_emb(x, cos, sin, interleaved=False, inplace=False, *offsets, **named_offsets):
    return Rotation.apply(x, cos, sin, inplace, ())


def apply_rotary_emb_qkv_(qkv, cos, sin, *options, num_heads_q=None, **named_options):
    turned = 2 if qkv.dim() == 5 else (qkv.shape[2] + num_heads_q) // 2
    return Rotation.apply(qkv, cos, sin, True, (slice(None), slice(None), slice(turned)))


def apply_rotary_emb_kv_(kv, cos, sin, interleaved=False, seqlen_offsets=0):
    return Rotation.apply(kv, cos, sin, True, (slice(None), slice(None), 0))


apply_rotary_emb_func = apply_rotary_emb


class RotaryEmbedding(torch.nn.Module):
    """Subclasses read its tables by these names."""

    def __init__(
        self, dim, base=10000.0, interleaved=False, scale_base=None, device=None, pos_idx_in_fp32=True
    ):
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale = dim, base, interleaved, None
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self._seq_len_cached, self._cos_cached, self._sin_cached = 0, None, None

    def forward(self, qkv, kv=None, seqlen_offset=0, max_seqlen=None, num_heads_q=None):
        length = max_seqlen or qkv.shape[1] + (seqlen_offset if isinstance(seqlen_offset, int) else 0)
        self._update_cos_sin_cache(length, qkv.device, qkv.dtype)
        tables = self._cos_cached, self._sin_cached
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *tables, num_heads_q=num_heads_q)
        return apply_rotary_emb(qkv, *tables, inplace=True), apply_rotary_emb_kv_(kv, *tables)

    def _compute_inv_freq(self, device=None):
        return self.base ** (torch.arange(0, self.dim, 2, device=device) / -self.dim)

    def _update_cos_sin_cache(self, seqlen, device=None, dtype=None):
        old = self._cos_cached
        if old is None or seqlen > self._seq_len_cached or (old.device, old.dtype) != (device, dtype):
            angles = torch.arange(seqlen, device=device)[:, None] * self._compute_inv_freq(device)
            self._seq_len_cached = seqlen
            self._cos_cached, self._sin_cached = angles.cos().to(dtype), angles.sin().to(dtype)
