"""A DLRM with ragged bags of skewed ids, and sparse gradients."""

import torch
from torch import nn

BATCH, WIDTH = 512, 64
ROWS = [200_000, 100_000, 100_000, 50_000, 50_000, 10_000, 1000, 100]


class Dlrm(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, WIDTH, mode="sum", sparse=True) for rows in ROWS)
        self.bottom = nn.Sequential(nn.Linear(13, 512), nn.ReLU(), nn.Linear(512, WIDTH), nn.ReLU())
        self.register_buffer("pairs", torch.tril_indices(len(ROWS) + 1, len(ROWS) + 1, -1))
        self.top = nn.Sequential(nn.Linear(WIDTH + self.pairs.shape[1], 512), nn.ReLU())
        self.top.extend([nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 1)])

    def forward(self, dense, bags):
        dense = self.bottom(dense)
        features = torch.stack(
            [dense, *(table(*bag) for table, bag in zip(self.tables, bags, strict=True))], 1
        )
        products = (features @ features.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], 1)).squeeze(1)


def bag(rows):
    offsets = torch.randint(BATCH * 20, (BATCH,)).sort().values
    return (torch.rand(BATCH * 20) ** 3 * (rows - 1)).long(), offsets - offsets[0]


torch.manual_seed(0)
model = Dlrm()
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)

for _step in range(5000):
    clicks = (torch.rand(BATCH) < 0.25).float()
    scores = model(torch.rand(BATCH, 13), [bag(rows) for rows in ROWS])
    loss = nn.functional.binary_cross_entropy_with_logits(scores, clicks)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
