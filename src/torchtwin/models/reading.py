"""From a config's keys to a model. A model_type only supplies the keys that its class takes for granted."""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_type_hints

from torchtwin.errors import Notice, TorchtwinError
from torchtwin.files.config_keys import ConfigKeys
from torchtwin.files.text import plain_key, shown
from torchtwin.models.description import Model
from torchtwin.models.layers import layers_of
from torchtwin.models.mixers import HIGHEST_RATE
from torchtwin.models.quantization import quantization_of
from torchtwin.models.unread import CAPTURE_INSTEAD, NotCoveredError, not_covered, other_parts, refuse_unread

_NESTED = ("text_config", "language_config", "llm_config")
_NOT_CAUSAL = ("is_encoder_decoder", "add_cross_attention")


def parse_model(values: Mapping[str, Any], source: str = "the config") -> Model:
    """`source` is what errors call the values."""
    outer = {plain_key(key): value for key, value in values.items()}
    nested = next((outer[key] for key in _NESTED if isinstance(outer.get(key), dict)), None)
    own = outer
    if nested is not None:
        shared = {key: outer[key] for key in ("tie_word_embeddings", "quantization_config") if key in outer}
        own = {"model_type": outer.get("model_type")} | shared
        own |= {plain_key(key): value for key, value in nested.items()}
        if (
            shared.get("tie_word_embeddings") is False
        ):  # Releases of `transformers` differ in which they follow.
            own["tie_word_embeddings"] = False
    guess = "gpt2" if "n_embd" in own else "llama" if "rms_norm_eps" in own else ""
    family = plain_key(shown(own.get("model_type") or guess)).removesuffix("_text")
    implied = dict(families().get(family, {}))
    sizes = implied.pop("sizes", {})
    keys = _PatientKeys((sizes if nested is not None else {}) | implied | own, source)
    for name in filter(keys.switch, _NOT_CAUSAL):
        raise not_covered(keys, name)

    notes = []
    if family not in families():
        text = (
            f"{source} is read by its keys alone, since its model_type is {'not known' if family else 'not given'}. "
            "Norms and biases that only its code shows are missed: check the count of parameters."
        )
        notes.append(Notice("unknown-family", text))
    if parts := other_parts(outer):
        text = f"Only the language model is planned, on text. Left out: {', '.join(parts)}."
        notes.append(Notice("language-model-only", text))
    try:
        model = _model(keys, tuple(notes))
        refuse_unread(keys, own)
    except TorchtwinError as error:
        if not keys.lacking or isinstance(error, NotCoveredError):
            raise
    if keys.lacking:
        remedy = f"If it is another kind of model, r{CAPTURE_INSTEAD[1:]}"
        raise TorchtwinError(f"{source} has no {' or '.join(keys.lacking[:2])}. Add it. {remedy}")
    return model


class _PatientKeys(ConfigKeys):
    """It reads on past a missing key, since a key that is not understood is often the reason for it."""

    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        super().__init__(values, source, CAPTURE_INSTEAD)
        self.lacking: tuple[str, ...] = ()

    def lacks(self, names: tuple[str, ...]) -> int:
        self.lacking = self.lacking or names
        return 2


@cache
def families() -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for name, keys in tomllib.loads(Path(__file__).with_name("families.toml").read_text()).items():
        found[name] = found.get(keys.pop("like", ""), {"is_known_family": True}) | keys
    return found


def _model(keys: ConfigKeys, notes: tuple[Notice, ...]) -> Model:
    hidden = keys.count("hidden_size", "n_embd", "n_embed")
    if keys.count("word_embed_proj_dim", default=hidden) != hidden:
        raise not_covered(keys, "word_embed_proj_dim")
    if not keys.switch("do_layer_norm_before", default=True):
        raise not_covered(keys, "do_layer_norm_before")
    layers = layers_of(keys, hidden)
    is_learned = keys.switch("learned_positions")
    modules = keys.count(
        "num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules", default=0, most=16
    )
    if keys.count("mtp_transformer_layers", default=1) > 1:
        raise not_covered(keys, "mtp_transformer_layers")
    return Model(
        hidden=hidden,
        vocabulary=keys.count("vocab_size"),
        layers=layers,
        tied=keys.switch("tie_word_embeddings"),
        positions=keys.count("max_position_embeddings", "n_positions", most=2**30) if is_learned else 0,
        norm=keys.choice("norm", _choices("norm"), "rms"),
        norms=keys.choice("norms", _choices("norms"), "before"),
        parallel_norms=_parallel_norms(keys),
        embedding_norm=keys.switch("embedding_norm"),
        head_bias=keys.switch("lm_head_bias"),
        logit_softcap=bool(keys.amount("final_logit_softcapping", default=0, most="1e9")),
        embedding_dropout=keys.amount("embd_pdrop", "embedding_dropout", default=0, most=HIGHEST_RATE),
        residual_dropout=keys.amount(
            "resid_pdrop", "dropout", "hidden_dropout", "residual_dropout", default=0, most=HIGHEST_RATE
        ),
        prediction_depth=modules * keys.switch("use_mtp", default=True),
        quantization=keys.read(("quantization_config",), quantization_of),
        notes=notes,
    )


def _parallel_norms(keys: ConfigKeys) -> int:
    implied, is_new = keys.count("parallel_norms", default=0, most=2), keys.switch("new_decoder_architecture")
    given = keys.count("num_ln_in_parallel_attn", default=1 + is_new, most=2)
    if keys.switch("parallel_attn") or is_new:
        return given
    return 2 if keys.switch("use_parallel_residual") else implied


def _choices(field: str) -> dict[str, Any]:
    return {word: word for word in get_args(get_type_hints(Model)[field])}
