"""A small Llama, generating with a KV cache. A step is one token."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
config = LlamaConfig(
    num_hidden_layers=4, hidden_size=512, intermediate_size=1408, num_attention_heads=8, vocab_size=16000
)
model = LlamaForCausalLM(config).eval()

for _request in range(500):
    prompt = torch.randint(3, config.vocab_size, (4, 64))
    model.generate(prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=24, max_new_tokens=24)
