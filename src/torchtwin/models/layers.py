"""Which kind of layer stands at each depth, and its MLP or experts."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import TypeVar

from torchtwin.errors import TorchtwinError
from torchtwin.files.config_keys import ConfigKeys, meaning_of
from torchtwin.files.units import parse_count
from torchtwin.models.description import Activation, Experts, Layer, Mlp
from torchtwin.models.mixers import MixerReader
from torchtwin.models.unread import CAPTURE_INSTEAD, NotCoveredError

T = TypeVar("T")

_MOST_LAYERS = 4096
_KINDS = {
    **dict.fromkeys(
        ("full_attention", "attention", "indexed_attention", "deepseek_sparse_attention", "*"), "full"
    ),
    **dict.fromkeys(("linear_attention", "mamba", "m"), "recurrent"),
    **dict.fromkeys(("sliding_attention", "l"), "sliding"),
    **{"chunked_attention": "chunked", "g": "full", "mlp": "mlp", "-": "mlp", "moe": "moe", "e": "moe"},
}
_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish", "swiglu"), "silu"),
    **dict.fromkeys(("gelu", "gelu_pytorch_tanh", "geglu"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast"), "gelu_by_parts"),
    **dict.fromkeys(("relu2", "squared_relu"), "relu2"),
    "relu": "relu",
}
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_index = partial(parse_count, least=0)


def layers_of(keys: ConfigKeys, hidden: int) -> tuple[Layer, ...]:
    kinds, mixers = _kinds(keys), MixerReader(keys, hidden)
    experts = cache(partial(_experts, keys, hidden))
    dense = cache(partial(_dense, keys, hidden))
    if {"mlp", "moe"} & set(kinds):  # Each layer is one or the other.
        experts(), dense()
        keys.asked |= {"mtp_layers_block_type", "mtp_hybrid_override_pattern"}
        return tuple(
            Layer(None, experts() if kind == "moe" else dense())
            if kind in ("mlp", "moe")
            else Layer(mixers.at(kind, depth), None)
            for depth, kind in enumerate(kinds)
        )
    if not keys.has("num_attention_heads", "n_head"):  # A pure state-space model has no MLP.
        keys.asked |= {"intermediate_size", "hidden_act"}
        return (Layer(mixers.at("recurrent", 0), None),) * len(kinds)
    sparse = _sparse(keys, len(kinds))
    keys.asked |= {"intermediate_size", "intermediate_size_mlp"}
    mlps = [(experts() if is_sparse else None) or dense() for is_sparse in sparse]
    experts()
    return tuple(
        Layer(mixers.at(kind, depth), mlp) for (depth, kind), mlp in zip(enumerate(kinds), mlps, strict=True)
    )


def _listed(keys: ConfigKeys, names: str, parse: Callable[[object], T], count: int) -> list[T] | None:
    """An entry for each layer. People cut a model down by its count of layers alone."""
    found = keys.each(names, parse)
    if found and len(found) < count:
        name = next(filter(keys.has, names.split()))
        raise TorchtwinError(f"{keys.source}: {name} lists {len(found)} layers, but the model has {count}.")
    return found[:count] if found else None


def _kinds(keys: ConfigKeys) -> list[str]:
    kind = partial(meaning_of, _KINDS)
    listed = keys.each("layer_types layers_block_type", kind)
    spelled = keys.read(("hybrid_override_pattern",), lambda text: list(map(kind, str(text))))
    count = keys.count(
        "num_hidden_layers", "n_layer", default=len(listed or spelled or ()) or None, most=_MOST_LAYERS
    )
    depths = range(count)
    interval = keys.count("full_attention_interval", default=0)
    period, offset = (keys.count(f"attn_layer_{name}", default=0) for name in ("period", "offset"))
    attending = keys.each("attn_layer_indices", _index)
    rhythm = keys.read(
        ("_sliding_window_pattern", "sliding_window_pattern"),
        lambda value: (
            list(map(kind, value))
            if str(value).isalpha()
            else ["sliding"] * (parse_count(value, most=_MOST_LAYERS) - 1) + ["full"]
        ),
    )
    first_sliding = keys.count("max_window_layers", default=0)
    if listed:
        return _listed(keys, "layer_types layers_block_type", kind, count) or []
    if spelled:
        return (spelled * count)[:count]
    if interval or period or attending is not None or keys.has("mamba_d_state"):
        attending = attending or [
            d for d in depths if (interval and (d + 1) % interval == 0) or (period and d % period == offset)
        ]
        return ["full" if depth in attending else "recurrent" for depth in depths]
    if keys.has("attention_chunk_size"):
        return ["chunked"] * count
    return [
        rhythm[d % len(rhythm)] if rhythm else "sliding" if d >= first_sliding else "full" for d in depths
    ]


def _sparse(keys: ConfigKeys, count: int) -> list[bool]:
    """For each layer, whether it has experts."""
    listed = _listed(keys, "mlp_layer_types", partial(meaning_of, {"dense": False, "sparse": True}), count)
    if isinstance(keys.values.get("moe_layer_freq"), list):
        listed, every = _listed(keys, "moe_layer_freq", lambda value: bool(_index(value)), count), 1
    else:
        every = keys.count("moe_layer_freq", "expert_layer_period", default=1)
    offset = keys.count("expert_layer_offset", default=0)
    step = keys.count("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval", default=1)
    first = keys.count("first_k_dense_replace", "moe_layer_start_index", default=0)
    last = keys.read(("moe_layer_end_index",), lambda value: count if value == -1 else _index(value))
    only, without = keys.each("moe_layers", _index), keys.each("mlp_only_layers", _index) or []
    if listed or only is not None:
        return listed or [depth in (only or ()) for depth in range(count)]
    return [
        first <= depth <= (count if last is None else last)
        and depth % every == offset
        and (depth + 1) % step == 0
        and depth not in without
        for depth in range(count)
    ]


def _mlp(keys: ConfigKeys, width: int) -> Mlp:
    names = "hidden_activation mlp_hidden_act activation_function activation hidden_act"
    activation = keys.choice(names, _ACTIVATIONS, "silu")
    is_rms = str(keys.values.get("norm", "rms")).startswith("rms")
    if activation != "silu" and not keys.has("gated_mlp", "is_known_family"):
        raise NotCoveredError(
            f'{keys.source} does not say whether its MLP has a gate. Add "gated_mlp": true or false. {CAPTURE_INSTEAD}'
        )
    gated = keys.switch("gated_mlp", default=activation == "silu" or is_rms)
    if keys.amount("swiglu_limit", default=0, most="1e9") and activation == "silu":
        activation = "clamped_silu"
    return Mlp(width, activation, gated, keys.switch("mlp_bias enable_bias bias use_bias"))


def _dense(keys: ConfigKeys, hidden: int) -> Mlp:
    names: tuple[str, ...] = (
        "intermediate_size",
        "intermediate_size_mlp",
        "n_inner",
        "ffn_dim",
        "ffn_hidden_size",
    )
    if keys.has("intermediate_size_mlp"):
        names = names[1:]
    mlp = _mlp(keys, 0)
    return replace(mlp, width=keys.count(*names, default=None if mlp.gated else 4 * hidden))


def _experts(keys: ConfigKeys, hidden: int) -> Experts | None:
    count, beside_dense = keys.count(*_EXPERT_COUNTS, default=0), keys.switch("enable_moe_block")
    chosen = ("num_experts_per_tok", "experts_per_token", "num_experts_per_token", "top_k_experts", "moe_k")
    top_k, width = (
        keys.count(*chosen, default=0),
        keys.count("moe_intermediate_size", "intermediate_size", default=0),
    )
    shared_count = keys.count("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", default=0)
    shared_widths = (
        "moe_shared_expert_intermediate_size",
        "shared_expert_intermediate_size",
        "shared_intermediate_size",
    )
    shared = keys.count(*shared_widths, default=0) or shared_count * width
    groups, reached = keys.count("n_group", default=1), keys.count("topk_group", default=0)
    flags = {
        "shared_gate": keys.switch("shared_expert_gate"),
        "router_bias": keys.switch("router_bias"),
        "float32_router": keys.switch("float32_router"),
        "run_densely": keys.switch("run_experts_densely"),
    }
    latent = keys.count("moe_latent_size", default=0)
    if count < 2 or (keys.has("enable_moe_block") and not beside_dense):
        return None
    top_k, width = top_k or keys.count(*chosen), width or keys.count("moe_intermediate_size")
    if top_k > count:
        raise TorchtwinError(f"{keys.source}: a token cannot go to {top_k} of {count} experts.")
    return Experts(
        count=count,
        top_k=top_k,
        expert=_mlp(keys, width),
        shared=_dense(keys, hidden) if beside_dense else _mlp(keys, shared) if shared else None,
        reach=min((reached or groups) / groups, 1),
        latent=latent,
        own_norms=beside_dense,
        **flags,
    )
