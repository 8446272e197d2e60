"""A plain loop under Accelerate, whose launcher says how to shard it."""

import accelerate
import small_llama
import torch

accelerator, model = accelerate.Accelerator(), small_llama.model()
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(small_llama.samples(5 * 4 * 8), batch_size=4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for batch in loader:
    accelerator.backward(model(**batch).loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
