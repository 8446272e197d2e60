"""The shape of a decoder-only transformer, read from a Hugging Face `config.json`."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torchtwin.errors import TorchtwinError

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
_LLAMA_FAMILY = ("llama", "mistral", "qwen2", "phi3")
_PASTED = str.maketrans("\u201c\u201d\u00a0\u202f", '""  ', "\ufeff\u200b")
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
        return self.layers * (self.hidden * widths + biases + 2 * norm) + rows * self.hidden + norm

    def padded_vocabulary(self, tp: int) -> int:
        multiple = _VOCABULARY_MULTIPLE * tp
        return -(-self.vocabulary // multiple) * multiple


def read_config(path: str | os.PathLike[str]) -> ModelConfig:
    """`path` is a `config.json`, or the folder of a model."""
    path = Path(path) / "config.json" if Path(path).is_dir() else Path(path)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise TorchtwinError(f"cannot read {path}: {error.strerror or error}.") from error
    try:
        values = json.loads(data.decode(json.detect_encoding(data), errors="replace").translate(_PASTED))
    except (ValueError, RecursionError) as error:
        raise TorchtwinError(f"{path} is not valid JSON: {error}. Give a model's config.json.") from None
    if not isinstance(values, dict):
        raise TorchtwinError(f"{path} does not hold a JSON object. Give a model's config.json.")
    return parse_config(values, str(path))


def parse_config(values: Mapping[str, Any], source: str = "the config") -> ModelConfig:
    """`source` is what errors call the values."""
    fields = _Fields(values, source)
    guess = "gpt2" if "n_embd" in fields.values else "llama" if "rms_norm_eps" in fields.values else ""
    family = str(fields.values.get("model_type", guess)).strip().lower()
    if family not in _GPT_FAMILY + _LLAMA_FAMILY:
        found = f"has model_type {family!r}" if family else "has no model_type"
        raise TorchtwinError(
            f"{source} {found}. The reference transformer covers {', '.join(_GPT_FAMILY + _LLAMA_FAMILY)}. "
            "For another model, record your own script with `capture --fake`."
        )
    hidden = fields.count("hidden_size", "n_embd")
    heads = fields.count("num_attention_heads", "n_head")
    one_key = fields.switch("multi_query", default=family == "gpt_bigcode")
    kv_heads = fields.count("num_key_value_heads", default=1 if one_key else heads)
    if hidden % heads and "head_dim" not in fields.values:
        raise TorchtwinError(f"{source}: a hidden size of {hidden} does not divide into {heads} heads.")
    if heads % kv_heads:
        raise TorchtwinError(f"{source}: {heads} heads do not divide among {kv_heads} key-value heads.")
    head_size = fields.count("head_dim", default=hidden // heads)
    if family in _LLAMA_FAMILY and head_size % 2:
        raise TorchtwinError(f"{source}: rotary positions need an even head size, not {head_size}.")
    return ModelConfig(
        layers=fields.count("num_hidden_layers", "n_layer"),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        initial_spread=fields.amount("initializer_range", "init_std", default=0.02),
        **(_gpt(fields, family, hidden) if family in _GPT_FAMILY else _llama(fields, family)),
    )


def _gpt(fields: "_Fields", family: str, hidden: int) -> dict[str, Any]:
    dropout = 0.0 if family == "opt" else 0.1
    return {
        "feed_forward": fields.count("n_inner", "ffn_dim", "intermediate_size", default=4 * hidden),
        "vocabulary": fields.count("vocab_size", default=50257),
        "positions": fields.count("n_positions", "max_position_embeddings", "n_ctx", default=1024),
        "norm_epsilon": fields.amount("layer_norm_epsilon", default=1e-5),
        "activation": fields.activation("activation_function", "relu" if family == "opt" else "gelu_new"),
        "tied": fields.switch("tie_word_embeddings", default=True),
        "embedding_dropout": fields.amount("embd_pdrop", default=dropout, below=1),
        "attention_dropout": fields.amount("attn_pdrop", "attention_dropout", default=dropout, below=1),
        "residual_dropout": fields.amount("resid_pdrop", "dropout", default=0.1, below=1),
    }


def _llama(fields: "_Fields", family: str) -> dict[str, Any]:
    bias = fields.switch("attention_bias", default=False)
    rotary = fields.values.get("rope_parameters")
    rotary_fields = _Fields(rotary, fields.source) if isinstance(rotary, dict) else fields
    return {
        "feed_forward": fields.count("intermediate_size"),
        "vocabulary": fields.count("vocab_size", default=32000),
        "positions": fields.count("max_position_embeddings", default=2048),
        "rotary_base": rotary_fields.amount("rope_theta", default=1e4) or 1e4,
        "norm": "rms",
        "norm_epsilon": fields.amount("rms_norm_eps", default=1e-6),
        "activation": fields.activation("hidden_act", "silu"),
        "gated": True,
        "qkv_bias": bias or family == "qwen2",
        "output_bias": bias,
        "feed_forward_bias": fields.switch("mlp_bias", default=False),
        "tied": fields.switch("tie_word_embeddings", default=False),
        "attention_dropout": fields.amount("attention_dropout", default=0.0, below=1),
    }


class _Fields:
    """Each value under the first of its names that the config has."""

    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        self.values = {key.strip().lower(): value for key, value in values.items() if value is not None}
        self.source = source

    def count(self, *names: str, default: int | None = None) -> int:
        name = next((name for name in names if name in self.values), None)
        if name is None:
            if default is None:
                raise TorchtwinError(f"{self.source} has no {' or '.join(names)}. Add it.")
            return default
        value = self._number(name)
        if not (1 <= value < 2**40 and value.is_integer()):
            raise self._error(name, "is not a whole number of 1 or more")
        return int(value)

    def amount(self, *names: str, default: float, below: float = 1e30) -> float:
        name = next((name for name in names if name in self.values), None)
        if name is None:
            return default
        if not 0 <= (value := self._number(name)) < below:
            raise self._error(name, f"is not a number from 0 to below {below:g}")
        return value

    def switch(self, name: str, *, default: bool) -> bool:
        word = str(self.values.get(name, default)).strip().lower()
        if word not in ("true", "false", "1", "0"):
            raise self._error(name, "is neither true nor false")
        return word in ("true", "1")

    def activation(self, name: str, default: str) -> Activation:
        word = str(self.values.get(name, default)).strip().lower()
        if word not in _ACTIVATIONS:
            raise self._error(name, f"is none of {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[word]

    def _number(self, name: str) -> float:
        try:
            return float(str(self.values[name]))
        except ValueError:
            raise self._error(name, "is not a number") from None

    def _error(self, name: str, cause: str) -> TorchtwinError:
        return TorchtwinError(f"{self.source}: {name} = {self.values[name]!r} {cause}.")
