import sys

import torch
from model import batches, build

model = build()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for x, y in batches(*map(int, sys.argv[1:])):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
