"""A neural ODE, differentiated through its Runge-Kutta solver: about 50,000 small operators a step."""

import torch
from torch import nn

TICK = 0.01

torch.manual_seed(0)
field = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 4))
optimizer = torch.optim.RMSprop(field.parameters(), lr=1e-4)

for _step in range(5000):
    state = torch.randn(16, 4)
    for _tick in range(340):
        first = field(state)
        second = field(state + TICK / 2 * first)
        third = field(state + TICK / 2 * second)
        state = state + TICK / 6 * (first + 2 * second + 2 * third + field(state + TICK * third))
    optimizer.zero_grad()
    state.abs().mean().backward()
    optimizer.step()
