"""Small models of every kind, and layouts of them."""

import json
import random

from torchtwin.estimator import Machine, gpu_of
from torchtwin.hardware.cluster_files import load_cluster
from torchtwin.models import parse_model
from torchtwin.planning.choices import Choices
from torchtwin.planning.layout import clashes
from torchtwin.planning.pricing import Pricer
from torchtwin.planning.trainers import TRAINERS

_SIZES = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 4, "num_hidden_layers": 8}
_SIZES |= {"intermediate_size": 8192, "vocab_size": 32768}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 1024}
CONFIGS = {
    "dense": {"model_type": "llama", **_SIZES},
    "tied": {"model_type": "gemma3_text", **_SIZES, "sliding_window": 512, "sliding_window_pattern": 2},
    "gpt": {"model_type": "gpt2", "n_embd": 4096, "n_head": 32, "n_layer": 12},
    "experts": {"model_type": "qwen3_moe", **_SIZES, **_EXPERTS, "num_experts": 16},
    "latent": {
        **{"model_type": "deepseek_v3", **_SIZES, **_EXPERTS, "n_routed_experts": 16, "n_shared_experts": 1},
        **{"kv_lora_rank": 512, "q_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64},
        **{"v_head_dim": 128, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1},
    },
    "linear": {
        **{"model_type": "qwen3_5_text", **_SIZES, "linear_conv_kernel_dim": 4, "linear_num_key_heads": 8},
        **{"linear_num_value_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    },
    "hybrid": {
        "model_type": "bamba",
        **_SIZES,
        "mamba_d_state": 64,
        "mamba_n_heads": 64,
        "attn_layer_indices": [3],
    },
}
MODELS = {name: parse_model(config) for name, config in CONFIGS.items()}

_DRAWN = {
    **dict.fromkeys(("tp", "cp", "interleave", "micro_batch"), (1, 1, 2)),
    **dict.fromkeys(("pp", "dp", "ep"), (1, 2, 4)),
    "trainer": tuple(TRAINERS),
    "shard": ("none", "optimizer", "gradients", "full", "hybrid"),
    "schedule": ("1f1b", "1f1b", "gpipe", "zero-bubble"),
    "sequence_parallel": (True, False),
    "cp_mode": ("ring", "all-to-all"),
    "dispatcher": ("all-to-all", "deepep"),
    "overlap": ("none", "dp", "all"),
    "recompute": ("none", "selective", "full"),
    "offload": ("none", "none", "none", "optimizer", "parameters", "activations"),
    "dtype": ("bfloat16", "bfloat16", "float16", "fp8"),
    "attention": ("flash", "flash", "eager"),
    "lora": (0, 0, 0, 8),
    "quantize": ("none", "none", "nf4"),
}


def layout(model, trainer="megatron", **given):
    return Choices(model, given | {"trainer": TRAINERS[trainer]}, 1, 8).layout()


def pricer(model, gpus=1, cluster="dgx-h100"):
    described = load_cluster(cluster)
    return Pricer(model, Machine(described, gpu_of(described, None)), gpus)


def drawn(seed):
    """A pricer, and any layout that divides its model."""
    chance = random.Random(seed)
    model = list(MODELS.values())[seed % len(MODELS)]
    while True:
        given = {name: chance.choice(values) for name, values in _DRAWN.items()}
        count = given["pp"] * chance.choice((1, 2, 5))
        found = layout(model, **given, seq=4096, batch=given["dp"] * given["micro_batch"] * count)
        if not clashes(model, found):
            return pricer(model, found.world_size), found


def saved(folder, config):
    (path := folder / "my model.json").write_text(json.dumps(CONFIGS.get(str(config), config)))
    return path
