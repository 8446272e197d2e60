"""A recurrent cell written out in Python, over a long sequence: about 50,000 small operators a step."""

import torch
from torch import nn

LENGTH, WIDTH = 900, 32

torch.manual_seed(0)
table, head = nn.Embedding(64, 2 * WIDTH), nn.Linear(WIDTH, 64)
gates, proposal = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
optimizer = torch.optim.Adam(nn.ModuleList([table, head, gates, proposal]).parameters(), lr=1e-3)

for _step in range(5000):
    text = torch.randint(64, (LENGTH + 1, 8))
    state, states = torch.zeros(8, WIDTH), []
    for letter in table(text[:-1]):
        to_gate, to_state = letter.chunk(2, 1)
        forget = torch.sigmoid(gates(state) + to_gate)
        state = (1 - forget) * state + forget * torch.tanh(proposal(forget * state) + to_state)
        states.append(state)
    loss = nn.functional.cross_entropy(head(torch.stack(states)).flatten(0, 1), text[1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
