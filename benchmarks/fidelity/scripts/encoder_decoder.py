"""A small T5 on padded batches, with dropout and relative position buckets."""

import torch
from transformers import T5Config, T5ForConditionalGeneration

torch.manual_seed(0)
config = T5Config(
    vocab_size=4000, d_model=128, d_kv=32, d_ff=512, num_layers=2, num_heads=4, decoder_start_token_id=0
)
model = T5ForConditionalGeneration(config).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

for _step in range(5000):
    mask = torch.arange(96) < torch.randint(30, 97, (8, 1))
    tokens = torch.randint(2, config.vocab_size, (8, 96)) * mask
    labels = torch.randint(2, config.vocab_size, (8, 32))
    labels[torch.arange(32) >= torch.randint(8, 33, (8, 1))] = -100
    model(tokens, attention_mask=mask.long(), labels=labels).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
