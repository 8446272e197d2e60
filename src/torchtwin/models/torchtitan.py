"""Which of torchtitan's models has a description's structure."""

from dataclasses import replace

from torchtwin.models.description import Attention, Experts, LatentAttention, Layer, Mlp, Model


def torchtitan_family(model: Model) -> str | None:
    plain = Model(hidden=model.hidden, vocabulary=model.vocabulary, layers=model.layers, tied=model.tied)
    if replace(model, prediction_depth=0, quantization=None) not in (
        plain,
        replace(plain, norm="rms_float32"),
    ):
        return None
    (mixer, *others), experts = model.mixers, model.experts
    if isinstance(mixer, Attention) and mixer.sinks:
        windows = [bool(isinstance(each.mixer, Attention) and each.mixer.window) for each in model.layers]
        is_stock = (mixer.heads, mixer.kv_heads, mixer.head_size, mixer.window) == (64, 8, 64, 128)
        return (
            "gpt_oss"
            if is_stock and experts and windows == [at % 2 == 0 for at in range(len(windows))]
            else None
        )
    if others or not all(map(_has_plain_swiglu, model.layers)):
        return None
    if isinstance(mixer, LatentAttention):
        sparse = [isinstance(each.mlp, Experts) for each in model.layers]
        return (
            "deepseek_v3"
            if experts and experts.shared and not mixer.indexer and sparse == sorted(sparse)
            else None
        )
    if not isinstance(mixer, Attention) or len(set(model.layers)) > 1 or (experts and experts.shared):
        return None
    size, mixer = mixer.head_size, replace(mixer, packed=False)
    bare = Attention(heads=mixer.heads, kv_heads=mixer.kv_heads, head_size=size, rotary=size)
    if mixer == replace(bare, qk_norm="head"):
        return "qwen3"
    return "llama3" if mixer == bare and not experts and mixer.heads * size == model.hidden else None


def _has_plain_swiglu(layer: Layer) -> bool:
    mlp = layer.mlp.expert if isinstance(layer.mlp, Experts) else layer.mlp
    return bool(layer.mixer and mlp and mlp == Mlp(mlp.width, "silu", gated=True))
