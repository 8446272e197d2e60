"""Retrieval with in-batch negatives: sparse tables under Adagrad, and a few very popular items."""

import torch
from torch import nn

USERS, ITEMS, BATCH, HISTORY = 300_000, 500_000, 1024, 20


def tower(inputs):
    return nn.Sequential(nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 64))


def popular(*shape):
    return (ITEMS ** torch.rand(shape)).long() * 7919 % ITEMS


torch.manual_seed(0)
users, items = nn.Embedding(USERS, 48, sparse=True), nn.Embedding(ITEMS, 48, sparse=True)
query, candidate = tower(96), tower(48)
optimizer = torch.optim.Adagrad(nn.ModuleList([users, items, query, candidate]).parameters(), lr=0.05)

for _step in range(5000):
    clicked = popular(BATCH)
    asked = torch.cat([users(torch.randint(USERS, (BATCH,))), items(popular(BATCH, HISTORY)).mean(1)], 1)
    left, right = nn.functional.normalize(query(asked)), nn.functional.normalize(candidate(items(clicked)))
    repeats = (clicked[:, None] == clicked).fill_diagonal_(False)
    scores = (left @ right.T * 20).masked_fill(repeats, -1e4)
    optimizer.zero_grad()
    nn.functional.cross_entropy(scores, torch.arange(BATCH)).backward()
    optimizer.step()
