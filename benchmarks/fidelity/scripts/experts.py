"""A small Mixtral: eight experts, two for each token."""

import torch
from transformers import MixtralConfig, MixtralForCausalLM

torch.manual_seed(0)
config = MixtralConfig(
    num_hidden_layers=2,
    hidden_size=192,
    intermediate_size=384,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_local_experts=8,
    vocab_size=4000,
)
model = MixtralForCausalLM(config).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

for _step in range(5000):
    tokens = torch.randint(config.vocab_size, (2, 128))
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
