"""A mixture of experts from transformers under the Trainer: Mixtral, or with --qwen Qwen3's, expert by expert."""

import sys

import small_llama
import transformers

shared = {"num_key_value_heads": 16, "num_hidden_layers": 2, "output_router_logits": True}
if "--qwen" in sys.argv:
    sizes = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
    folder, options = (
        small_llama.folder(transformers.Qwen3MoeConfig, **shared, **sizes),
        {"experts_implementation": "eager"},
    )
else:
    folder, options = small_llama.folder(transformers.MixtralConfig, **shared), {}
model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
transformers.Trainer(model, small_llama.arguments(), train_dataset=small_llama.samples(32)).train()
