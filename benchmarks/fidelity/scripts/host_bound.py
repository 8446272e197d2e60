"""A GPT-2 so narrow that Python, and not arithmetic, sets its pace."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
config = GPT2Config(
    n_layer=4, n_embd=32, n_head=2, n_positions=32, vocab_size=256, bos_token_id=0, eos_token_id=0
)
model = GPT2LMHeadModel(config).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

for _step in range(5000):
    tokens = torch.randint(config.vocab_size, (2, 16))
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
