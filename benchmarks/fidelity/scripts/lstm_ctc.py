"""A speech recogniser: a two-way LSTM under a CTC loss, with clipped gradients."""

import torch
from torch import nn

FRAMES, BATCH, LETTERS = 120, 16, 32

torch.manual_seed(0)
model = nn.ModuleDict(
    {
        "front": nn.Conv1d(40, 96, 5, padding=2),
        "lstm": nn.LSTM(96, 128, num_layers=2, bidirectional=True, dropout=0.1),
        "head": nn.Linear(256, LETTERS),
    }
)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-4)

for _step in range(5000):
    audio = torch.randn(BATCH, 40, FRAMES)
    text = torch.randint(1, LETTERS, (BATCH, 30))
    frames, letters = torch.randint(80, FRAMES + 1, (BATCH,)), torch.randint(10, 31, (BATCH,))
    hidden, _ = model["lstm"](model["front"](audio).relu().permute(2, 0, 1))
    loss = nn.functional.ctc_loss(model["head"](hidden).log_softmax(-1), text, frames, letters)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 5.0)
    optimizer.step()
