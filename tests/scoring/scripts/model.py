"""The model and data that every strategy in these tests trains."""

import torch
from torch import nn

WIDTH, STEPS = 32, 40


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def build():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block())


def batches(size=16):
    generator = torch.Generator().manual_seed(1)
    for _ in range(STEPS):
        yield torch.randn(2, size, WIDTH, generator=generator).unbind()
