"""A small language model, its data and its training step, which the other scripts share."""

import time

import torch
from torch import nn

VOCABULARY, WIDTH, LENGTH = 256, 64, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attn = nn.MultiheadAttention(WIDTH, 4, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, hidden):
        normed = self.norm(hidden)
        hidden = hidden + self.attn(normed, normed, normed, need_weights=False)[0]
        return hidden + self.mlp(hidden)


class Model(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), nn.Linear(WIDTH, VOCABULARY))


def batches(count=50, size=64):
    generator = torch.Generator().manual_seed(0)
    for _ in range(count):
        yield torch.randint(VOCABULARY, (size, LENGTH), generator=generator)


def loss_of(logits, tokens):
    """The task is to write each sequence backwards."""
    return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flip(1).flatten())


def trainer(model):
    optimizer = torch.optim.AdamW(model.parameters())

    def train_on(tokens):
        loss = loss_of(model(tokens), tokens)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return train_on


def leave():
    """Gloo's threads abort the process if Python exits while they still free a tensor."""
    torch.distributed.destroy_process_group()
    time.sleep(0.2)
