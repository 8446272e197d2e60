"""For each family, a small model's description against a fake capture of its class in `transformers`."""

import json

import numpy as np
import pytest
import torch

from tests.planning.jobs import layout, pricer
from torchtwin.models import parse_model
from torchtwin.models.reading import families
from torchtwin.ops import flops
from torchtwin.planning.passes.pieces import size_of
from torchtwin.recorder.fake.in_process import record_rank
from torchtwin.twin import Phase, lifetimes

transformers = pytest.importorskip("transformers")

BATCH, SEQ = 2, 192
# Without their kernels these loop over the positions, which is slow to record.
SHORTER = dict.fromkeys(("mamba", "falcon_mamba", "jamba"), 32)
SIZES = {
    256: "hidden_size n_embd word_embed_proj_dim max_position_embeddings n_positions",
    512: "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size vocab_size",
    4: "num_attention_heads n_head linear_num_value_heads index_n_heads",
    2: "num_hidden_layers n_layer num_key_value_heads num_kv_heads linear_num_key_heads "
    "num_experts_per_tok moe_k top_k_experts n_group",
    8: "num_local_experts num_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads num_heads",
    64: "head_dim v_head_dim qk_nope_head_dim kv_lora_rank q_lora_rank linear_key_head_dim linear_value_head_dim "
    "index_head_dim index_topk mamba_d_head mamba_head_dim chunk_size mamba_chunk_size",
    128: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size "
    "shared_intermediate_size sliding_window attention_chunk_size global_head_dim",
    32: "qk_rope_head_dim rotary_dim",
    16: "state_size ssm_state_size mamba_d_state",
    1: "first_k_dense_replace topk_group n_groups n_shared_experts",
    0: "pad_token_id bos_token_id eos_token_id hidden_size_per_layer_input",
}
MROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]}
OWN = {
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "gemma4": {"enable_moe_block": True, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "moe", "mlp"]},
    **{name: {"full_attention_interval": 2} for name in ("qwen3_next", "qwen3_5", "qwen3_5_moe")},
    **{name: {"rope_parameters": MROPE} for name in ("qwen2_vl", "qwen2_5_vl")},
    "falcon": {"num_kv_heads": 1},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "llama4": {"num_experts_per_tok": 1},
}
ONLY_REMOTE_CODE = ("kimi_k2", "phi3_v")
# SDPA needs a mask for a window, so plans of those models are for FlashAttention.
UNMASKED = (
    "llama",
    "qwen3",
    "qwen3_moe",
    "deepseek_v3",
    "glm4_moe",
    "gemma",
    "gpt2",
    "gpt_neox",
    "phi",
    "olmo2",
)
WIDER = {
    "gptj": (0.001, 0.005, 0.06),  # It keeps queries and keys in float32.
    # Their convolution and the readout of their state count as products there.
    **dict.fromkeys(("mamba", "falcon_mamba", "jamba", "mamba2"), (0.001, 0.025, 0.035)),
}
LATENT = {"num_key_value_heads": 4, "head_dim": 32}


def small_config(family):
    name = next(each for each in (f"{family}_text", family) if each in transformers.CONFIG_MAPPING)
    usual = transformers.AutoConfig.for_model(name).to_dict()
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split() if key in usual}
    sizes |= LATENT if "kv_lora_rank" in usual else {}
    config = transformers.AutoConfig.for_model(name, **sizes | OWN.get(family, {}), use_cache=False)
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return config
    return transformers.AutoConfig.for_model(family, text_config=config.to_dict(), vision_config={"depth": 1})


def figures(program):
    """The FLOPs, and the bytes that the forward pass leaves for the backward one."""
    spans, turn = lifetimes(program), np.argmax(program.table.column("phase") == Phase.BACKWARD)
    saved = (spans.device == "cuda") & (spans.born >= 0) & (spans.born < turn) & (spans.freed >= turn)
    return sum(flops(op.call) for op in program), spans.nbytes[saved].sum()


def captured(config, attention, seq):
    """With the count of its language model's parameters."""
    counts, is_nested = [], config.get_text_config() is not config
    kind = transformers.AutoModelForImageTextToText if is_nested else transformers.AutoModelForCausalLM

    def build():
        kernel = "sdpa" if attention == "flash" else attention
        with torch.device("cuda"):
            model = kind.from_config(config, dtype=torch.bfloat16, attn_implementation=kernel)
            words = torch.zeros(BATCH, seq, dtype=torch.long)
        counts.append(sum(each.numel() for name, each in model.named_parameters() if "visual" not in name))
        return lambda: model.train()(words, labels=words).loss.backward()

    program = record_rank(build, skip=0).ranks[0].typical_step.program
    return counts[0], *figures(program)


def described(config, attention, seq):
    model = parse_model(json.loads(config.to_json_string(use_diff=False)))
    chosen = layout(model, "transformers", batch=BATCH, micro_batch=BATCH, seq=seq, attention=attention)
    return size_of(model, chosen).parameters, *figures(
        pricer(model).twin(chosen).ranks[0].typical_step.program
    )


@pytest.mark.parametrize(
    ("family", "attention"),
    [(family, "eager") for family in families() if family not in ONLY_REMOTE_CODE]
    + [(family, "flash") for family in UNMASKED],
)
def test_parameters_flops_and_activations_are_those_of_the_class(family, attention):
    config, seq = small_config(family), SHORTER.get(family, SEQ)
    ratios = np.divide(described(config, attention, seq), captured(config, attention, seq))
    assert (abs(ratios - 1) <= WIDER.get(family, (0.001, 0.005, 0.035))).all(), ratios
