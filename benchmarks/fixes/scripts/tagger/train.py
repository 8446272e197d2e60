"""A recurrent tagger with attention over the earlier tokens."""

import math

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


def positions(length, width):
    table = torch.zeros(length, width)
    for pos in range(length):
        for k in range(0, width, 16):
            table[pos, k] = math.sin(pos / 10000 ** (k / width))
    return table


class Tagger(nn.Module):
    def __init__(self, words, width, tags):
        super().__init__()
        self.width = width
        self.embedding, self.cell = nn.Embedding(words, width), nn.RNNCell(width, width)
        self.out = nn.Linear(width, tags)

    def forward(self, tokens):
        batch, length = tokens.shape
        x = self.embedding(tokens) + positions(length, self.width).to(tokens.device)
        h = torch.zeros(batch, self.width).to(tokens.device)
        states = None
        for x_t in x.unbind(1):
            h = self.cell(x_t, h)
            if states is None:  # noqa: SIM108
                states = h.unsqueeze(1)
            else:
                states = torch.cat((states, h.unsqueeze(1)), dim=1)
        future = torch.triu(torch.ones(length, length), diagonal=1).bool().to(tokens.device)
        weights = (states @ states.transpose(1, 2)).masked_fill(future, -1e9).softmax(-1)
        return self.out(weights @ states)


torch.manual_seed(0)
model = Tagger(1000, 64, 10).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _step in range(20000):
    tokens = torch.randint(1000, (16, 128)).to(device)
    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten() % 10)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
