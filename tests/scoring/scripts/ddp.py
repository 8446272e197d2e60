import sys

import torch
import torch.distributed as dist
from model import batches, build

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(build())
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for batch in batches(*map(int, sys.argv[1:])):
    x, y = (part.chunk(dist.get_world_size())[dist.get_rank()] for part in batch)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
