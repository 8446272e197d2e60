"""The part of a layer that mixes positions: attention of any kind, or a recurrence."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal

from torchtwin.errors import TorchtwinError
from torchtwin.files.config_keys import ConfigKeys, meaning_of
from torchtwin.files.units import parse_count
from torchtwin.models.description import Attention, DeltaNet, Indexer, LatentAttention, Mamba, Mamba2, Mixer
from torchtwin.models.unread import not_covered, refuse_unread

HIGHEST_RATE = "0.999"

_LONGEST = 2**30
_QK_NORMS: dict[str, Literal["head", "all", "weightless"]] = {
    "head": "head",
    "per_head": "head",
    "all": "all",
    "per_layer": "all",
    "weightless": "weightless",
}


class MixerReader:
    def __init__(self, keys: ConfigKeys, hidden: int) -> None:
        self._keys, self._hidden = keys, hidden

    def at(self, kind: str, depth: int) -> Mixer:
        keys = self._keys
        if keys.has("num_attention_heads", "n_head"):  # Its keys count as read even if no layer attends.
            attention = self._latent if keys.has("kv_lora_rank") else self._attention_at(kind, depth)
        if (
            keys.has("linear_num_value_heads", "mamba_d_state", "ssm_state_size", "state_size")
            or kind == "recurrent"
        ):
            recurrence = self._delta_net if keys.has("linear_conv_kernel_dim") else self._mamba
        if kind != "recurrent" and not keys.has("num_attention_heads", "n_head"):
            keys.count("num_attention_heads")
        return recurrence if kind == "recurrent" else attention

    def _attention_at(self, kind: str, depth: int) -> Attention:
        keys, found = self._keys, self._attention
        turning = keys.each("no_rope_layers", partial(parse_count, least=0))
        interval = keys.count("no_rope_layer_interval", default=0)
        if not turning[depth % len(turning)] if turning else interval and (depth + 1) % interval == 0:
            found = replace(found, rotary=0, qk_norm=None if found.qk_norm == "weightless" else found.qk_norm)
            kind = "full" if kind == "chunked" else kind
        window = keys.count("sliding_window", "sliding_window_size", default=0, most=_LONGEST)
        window *= keys.switch("use_sliding_window", default=True)
        chunk = keys.count("attention_chunk_size", default=0, most=_LONGEST)
        # Gemma 4's layers that see everything have heads of their own.
        wide = replace(
            found,
            head_size=keys.count("global_head_dim", default=found.head_size),
            keys_as_values=(same := keys.switch("attention_k_eq_v")),
            kv_heads=keys.count("num_global_key_value_heads", default=found.kv_heads)
            if same
            else found.kv_heads,
        )
        keys.asked.add("num_global_key_value_heads")
        found = (
            wide
            if kind == "full"
            else replace(found, window=chunk if kind == "chunked" else window, chunked=kind == "chunked")
        )
        own = keys.read(("per_layer_config",), partial(_of_layer, depth)) or {}
        changed = ConfigKeys(own, f"{keys.source}: per_layer_config")
        size = changed.count("head_dim", default=found.head_size)
        found = replace(
            found, head_size=size, kv_heads=changed.count("num_key_value_heads", default=found.kv_heads)
        )
        refuse_unread(changed, changed.values)
        if found.heads % found.kv_heads:
            raise TorchtwinError(
                f"{keys.source}: {found.heads} heads do not divide among {found.kv_heads} key-value heads."
            )
        return replace(found, rotary=found.rotary * size // self._attention.head_size)

    @cached_property
    def _attention(self) -> Attention:
        keys, hidden = self._keys, self._hidden
        heads = keys.count("num_attention_heads", "n_head")
        if hidden % heads and not keys.has("head_dim", "attention_head_dim"):
            raise TorchtwinError(
                f"{keys.source}: a hidden size of {hidden} does not divide into {heads} heads."
            )
        size = keys.count("head_dim", "attention_head_dim", default=hidden // heads)
        kv_heads = keys.count("num_key_value_heads", "num_kv_heads", default=heads)
        if keys.switch("multi_query") and not keys.switch("new_decoder_architecture"):
            kv_heads = 1
        if keys.values.get("use_bidirectional_attention") in (True, "all"):
            raise not_covered(keys, "use_bidirectional_attention")
        keys.asked |= {"use_bidirectional_attention", "vocab_size_per_layer_input", "kv_sharing_modes"}
        bias = keys.switch("attention_bias enable_bias bias use_bias")
        is_normed = keys.switch("use_qk_norm qk_layernorm") or keys.has("qk_norm")
        qk_norm = keys.choice("qk_norm_type qk_norm", {**_QK_NORMS, "true": "head", "false": "head"}, "head")
        return Attention(
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            rotary=self._rotary(size),
            packed=keys.switch("packed_qkv"),
            qkv_bias=keys.switch("qkv_bias use_qkv_bias") or bias,
            output_bias=keys.switch("attention_out_bias", default=bias and not keys.switch("qkv_bias_only")),
            qk_norm=qk_norm if is_normed and keys.values.get("qk_norm") is not False else None,
            value_norm=keys.switch("value_norm"),
            gated=keys.switch("attn_output_gate"),
            sinks=keys.switch("attention_sinks"),
            softcap=bool(keys.amount("attn_logit_softcapping", default=0, most="1e9")),
            float32_softmax=keys.switch("float32_softmax", default=True),
            dropout=self._dropout,
        )

    def _rotary(self, size: int) -> int:
        keys = self._keys
        nested = keys.read(("rope_parameters",), lambda value: value if isinstance(value, dict) else {}) or {}
        share = keys.amount("rotary_pct", "partial_rotary_factor", default=1)
        share = ConfigKeys(nested, keys.source).amount("partial_rotary_factor", default=share)
        width = keys.count("rotary_dim", default=max(int(size * share), 1))
        turns = keys.choice("position_embedding_type", {"rope": True, "nope": False}, "rope")
        return min(width, size) * (
            not keys.switch("alibi") and turns and not keys.switch("learned_positions")
        )

    @property
    def _dropout(self) -> float:
        return self._keys.amount("attn_pdrop", "attention_dropout", default=0, most=HIGHEST_RATE)

    @cached_property
    def _latent(self) -> LatentAttention:
        keys = self._keys
        keys.asked |= {
            "num_key_value_heads",
            "head_dim",
            "qk_head_dim",
            "rope_parameters",
            "partial_rotary_factor",
        }
        keys.each("indexer_types", partial(meaning_of, {"full": True}))
        sizes = ("index_n_heads", "index_head_dim", "index_topk")
        return LatentAttention(
            heads=keys.count("num_attention_heads"),
            query_rank=keys.count("q_lora_rank", default=0),
            kv_rank=keys.count("kv_lora_rank"),
            plain_size=keys.count("qk_nope_head_dim"),
            rotary=keys.count("qk_rope_head_dim"),
            value_size=keys.count("v_head_dim"),
            bias=keys.switch("attention_bias"),
            indexer=Indexer(*map(keys.count, sizes)) if keys.has(*sizes) else None,
            dropout=self._dropout,
        )

    @cached_property
    def _delta_net(self) -> DeltaNet:
        count = self._keys.count
        return DeltaNet(
            key_heads=count("linear_num_key_heads"),
            heads=count("linear_num_value_heads"),
            key_size=count("linear_key_head_dim"),
            value_size=count("linear_value_head_dim"),
            taps=count("linear_conv_kernel_dim"),
        )

    @cached_property
    def _mamba(self) -> Mamba | Mamba2:
        keys = self._keys
        if not keys.has("mamba_d_state", "ssm_state_size", "state_size"):
            keys.count("num_attention_heads")
        keys.asked.add("mamba_hidden_act")
        width = self._hidden * keys.count("mamba_expand", "expand", default=2)
        shared: dict[str, Any] = {
            "state": keys.count("mamba_d_state", "ssm_state_size", "state_size"),
            "taps": keys.count("mamba_d_conv", "conv_kernel", default=4),
            "convolution_bias": keys.switch("mamba_conv_bias use_conv_bias", default=True),
            "bias": keys.switch("mamba_proj_bias use_bias"),
        }
        rank = keys.read(
            ("mamba_dt_rank", "time_step_rank"), lambda value: None if value == "auto" else parse_count(value)
        )
        if not keys.has("mamba_n_heads", "mamba_num_heads", "num_heads"):
            norms = keys.switch("mamba_inner_norms")
            return Mamba(width=width, step_rank=rank or -(-self._hidden // 16), inner_norms=norms, **shared)
        heads = keys.count("mamba_n_heads", "mamba_num_heads", "num_heads")
        sizes = ("mamba_d_head", "mamba_head_dim", "head_dim")
        size = keys.read(sizes, lambda value: None if value == "auto" else parse_count(value))
        return Mamba2(
            heads=heads,
            head_size=size or max(width // heads, 1),
            groups=keys.count("mamba_n_groups", "n_groups", default=1),
            chunk=keys.count("mamba_chunk_size", "chunk_size", default=256),
            **shared,
        )


def _of_layer(depth: int, layers: object) -> dict[str, Any]:
    listed = layers.items() if isinstance(layers, dict) else ()
    return next(
        (
            own
            for at, own in listed
            if str(at).lstrip("0") == str(depth).lstrip("0") and isinstance(own, dict)
        ),
        {},
    )
