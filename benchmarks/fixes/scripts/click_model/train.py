"""A DLRM-style click model."""

import random

import torch
from features import DENSE, ROWS, TABLES, featurize, make_log
from torch import nn

WIDTH, BATCH = 16, 256
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class ClickModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(ROWS, WIDTH, sparse=True) for _ in range(TABLES))
        self.history = nn.EmbeddingBag(ROWS, WIDTH, mode="mean", sparse=True)
        self.bottom = nn.Sequential(nn.Linear(DENSE, 256), nn.ReLU(), nn.Linear(256, WIDTH), nn.ReLU())
        pairs = (TABLES + 2) * (TABLES + 1) // 2
        self.top = nn.Sequential(nn.Linear(WIDTH + pairs, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, dense, ids, recent, offsets):
        x = self.bottom(dense)
        looked_up = [table(ids[:, k]) for k, table in enumerate(self.tables)]
        features = torch.stack([x, self.history(recent, offsets), *looked_up], 1)
        products = features @ features.transpose(1, 2)
        n = products.shape[1]
        li = torch.tensor([i for i in range(n) for j in range(i)]).to(x.device)
        lj = torch.tensor([j for i in range(n) for j in range(i)]).to(x.device)
        return self.top(torch.cat([x, products[:, li, lj]], 1)).squeeze(1)


torch.manual_seed(0)
random.seed(0)
log = make_log(4096)
model = ClickModel().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
running = 0.0
for step in range(1, 20001):
    *inputs, clicks = featurize(random.sample(log, BATCH), device)
    loss = nn.functional.binary_cross_entropy_with_logits(model(*inputs), clicks)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    running += loss.item()
    if step % 50 == 0:
        print(f"step {step}: loss {running / 50:.6f}")
        running = 0.0
