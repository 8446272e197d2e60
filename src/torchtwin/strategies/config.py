"""The shape of a decoder-only transformer, read from a Hugging Face `config.json`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torchtwin.errors import TorchtwinError
from torchtwin.files import PathLike
from torchtwin.files.config_keys import ConfigKeys
from torchtwin.files.json_objects import read_json_object
from torchtwin.files.text import plain_key, shown

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_GPT_FAMILY = ("gpt2", "gpt_bigcode", "opt")
_LLAMA_FAMILY = ("llama", "mistral", "qwen2", "qwen3", "phi3")
# What `transformers` assumes for a key that is absent, where that is not GPT-2's or Llama's value.
_DEFAULTS: dict[str, dict[str, object]] = {
    "gpt_bigcode": {"multi_query": True},
    "opt": {"vocab_size": 50272, "max_position_embeddings": 2048, "activation_function": "relu"},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072},
    "qwen2": {"num_key_value_heads": 32, "vocab_size": 151936, "max_position_embeddings": 32768},
    "qwen3": {
        "num_key_value_heads": 32,
        "vocab_size": 151936,
        "max_position_embeddings": 32768,
        "head_dim": 128,
    },
    "phi3": {"vocab_size": 32064, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
}
_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
_OTHER_MODELS = "For another model, record your own script with `capture --fake`."
_MOST_LAYERS, _LONGEST_SEQUENCE = 4096, 2**30
_HIGHEST_RATE = "0.999"
_VOCABULARY_MULTIPLE = 128


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The defaults are GPT-2's, without dropout."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    feed_forward: int
    vocabulary: int
    positions: int = 1024
    rotary_base: float | None = None  # None: a learned table of positions
    norm: Literal["layer", "rms"] = "layer"
    norm_epsilon: float = 1e-5
    activation: Activation = "gelu_tanh"
    gated: bool = False
    head_norms: bool = False  # an RMS norm on each head's queries and on its keys
    qkv_bias: bool = True
    output_bias: bool = True
    feed_forward_bias: bool = True
    tied: bool = True
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0
    initial_spread: float = 0.02

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    @property
    def expanded_width(self) -> int:
        return self.feed_forward * (2 if self.gated else 1)

    @property
    def parameters(self) -> int:
        """Without the vocabulary's padding."""
        norm = self.hidden * (2 if self.norm == "layer" else 1)
        widths = self.qkv_width + self.heads * self.head_size + self.expanded_width + self.feed_forward
        biases = (
            self.qkv_bias * self.qkv_width
            + self.output_bias * self.hidden
            + self.feed_forward_bias * (self.expanded_width + self.hidden)
        )
        rows = self.vocabulary * (1 if self.tied else 2) + (0 if self.rotary_base else self.positions)
        norms = 2 * norm + 2 * self.head_norms * self.head_size
        return self.layers * (self.hidden * widths + biases + norms) + rows * self.hidden + norm

    def padded_vocabulary(self, tp: int) -> int:
        multiple = _VOCABULARY_MULTIPLE * tp
        return -(-self.vocabulary // multiple) * multiple


def read_config(path: PathLike) -> ModelConfig:
    """`path` is a `config.json`, or the folder of a model."""
    path = Path(path) / "config.json" if os.path.isdir(path) else Path(path)  # noqa: PTH112 (this never raises)
    return parse_config(read_json_object(path, "a model's config.json"), str(path))


def parse_config(values: Mapping[str, Any], source: str = "the config") -> ModelConfig:
    """`source` is what errors call the values."""
    fields = ConfigKeys(values, source)
    guess = "gpt2" if "n_embd" in fields.values else "llama" if "rms_norm_eps" in fields.values else ""
    family = plain_key(shown(fields.values.get("model_type", guess)))
    if family not in _GPT_FAMILY + _LLAMA_FAMILY:
        found = f"has model_type {family!r}" if family else "has no model_type"
        raise TorchtwinError(
            f"{source} {found}. The reference transformer covers {', '.join(_GPT_FAMILY + _LLAMA_FAMILY)}. "
            + _OTHER_MODELS
        )
    if any(fields.values.get(key) not in (None, 0, 1) for key in _EXPERT_KEYS):
        raise TorchtwinError(
            f"{source} describes a mixture of experts, which is not covered. {_OTHER_MODELS}"
        )
    fields = ConfigKeys(
        _DEFAULTS.get(family, {}) | {plain_key(key): value for key, value in values.items()}, source
    )
    hidden = fields.count("hidden_size", "n_embd")
    heads = fields.count("num_attention_heads", "n_head")
    one_key = fields.switch("multi_query", default=False)
    kv_heads = fields.count("num_key_value_heads", default=1 if one_key else heads)
    if hidden % heads and "head_dim" not in fields.values:
        raise TorchtwinError(f"{source}: a hidden size of {hidden} does not divide into {heads} heads.")
    if heads % kv_heads:
        raise TorchtwinError(f"{source}: {heads} heads do not divide among {kv_heads} key-value heads.")
    head_size = fields.count("head_dim", default=hidden // heads)
    if family in _LLAMA_FAMILY and head_size % 2:
        raise TorchtwinError(f"{source}: rotary positions need an even head size, not {head_size}.")
    return ModelConfig(
        layers=fields.count("num_hidden_layers", "n_layer", most=_MOST_LAYERS),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        initial_spread=fields.amount("initializer_range", "init_std", default=0.02),
        **(_gpt(fields, family, hidden) if family in _GPT_FAMILY else _llama(fields, family)),
    )


def _gpt(fields: ConfigKeys, family: str, hidden: int) -> dict[str, Any]:
    dropout = 0.0 if family == "opt" else 0.1
    if fields.count("word_embed_proj_dim", default=hidden) != hidden:
        raise TorchtwinError(
            f"{fields.source}: embeddings narrower than the layers are not covered. Remove word_embed_proj_dim to "
            f"make them {hidden} wide. {_OTHER_MODELS}"
        )
    bias = fields.switch("enable_bias", default=True)
    return {
        **dict.fromkeys(("qkv_bias", "output_bias", "feed_forward_bias"), bias),
        "feed_forward": fields.count("n_inner", "ffn_dim", "intermediate_size", default=4 * hidden),
        "vocabulary": fields.count("vocab_size", default=50257),
        "positions": fields.count(
            "n_positions", "max_position_embeddings", "n_ctx", default=1024, most=_LONGEST_SEQUENCE
        ),
        "norm_epsilon": fields.amount("layer_norm_epsilon", default=1e-5),
        "activation": fields.choice("activation_function", _ACTIVATIONS, "gelu_new"),
        "tied": fields.switch("tie_word_embeddings", default=True),
        "embedding_dropout": fields.amount("embd_pdrop", default=dropout, most=_HIGHEST_RATE),
        "attention_dropout": fields.amount(
            "attn_pdrop", "attention_dropout", default=dropout, most=_HIGHEST_RATE
        ),
        "residual_dropout": fields.amount("resid_pdrop", "dropout", default=0.1, most=_HIGHEST_RATE),
    }


def _llama(fields: ConfigKeys, family: str) -> dict[str, Any]:
    bias = fields.switch("attention_bias", default=False)
    rotary = fields.values.get("rope_parameters")
    rotary_fields = ConfigKeys(fields.values | rotary, fields.source) if isinstance(rotary, dict) else fields
    return {
        "feed_forward": fields.count("intermediate_size"),
        "vocabulary": fields.count("vocab_size", default=32000),
        "positions": fields.count("max_position_embeddings", default=2048, most=_LONGEST_SEQUENCE),
        "rotary_base": rotary_fields.amount("rope_theta", default=1e4, most="1e15") or 1e4,
        "norm": "rms",
        "norm_epsilon": fields.amount("rms_norm_eps", default=1e-6),
        "activation": fields.choice("hidden_act", _ACTIVATIONS, "silu"),
        "gated": True,
        "head_norms": family == "qwen3",
        "qkv_bias": bias or family == "qwen2",
        "output_bias": bias,
        "feed_forward_bias": fields.switch("mlp_bias", default=False),
        "tied": fields.switch("tie_word_embeddings", default=False),
        "attention_dropout": fields.amount("attention_dropout", default=0.0, most=_HIGHEST_RATE),
        "residual_dropout": fields.amount("resid_pdrop", default=0.0, most=_HIGHEST_RATE),
    }
