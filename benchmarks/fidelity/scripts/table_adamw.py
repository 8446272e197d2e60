"""A text classifier on bags of Zipf-like ids. AdamW updates the whole of a table that is mostly unused."""

import torch
from torch import nn

ROWS, BATCH, BAG = 200_000, 256, 40

torch.manual_seed(0)
table = nn.EmbeddingBag(ROWS, 32, mode="mean")
head = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 20))
optimizer = torch.optim.AdamW([*table.parameters(), *head.parameters()], lr=1e-3)

for _step in range(5000):
    ids = (5000 ** torch.rand(BATCH, BAG)).long()
    loss = nn.functional.cross_entropy(head(table(ids)), ids[:, 0] % 20)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
