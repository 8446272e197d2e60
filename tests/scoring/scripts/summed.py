"""Has a planted bug: gradients are summed over the ranks, not averaged."""

import torch
import torch.distributed as dist
from model import batches, build

dist.init_process_group("gloo")
model = build()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for batch in batches():
    x, y = (part.chunk(dist.get_world_size())[dist.get_rank()] for part in batch)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), y).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
