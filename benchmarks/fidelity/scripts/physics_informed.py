"""A network that solves Burgers' equation: its loss holds second derivatives of itself."""

import torch
from torch import nn


def derivatives(values, points):
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0].unbind(1)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 64), nn.Tanh())
for _layer in range(3):
    model.extend([nn.Linear(64, 64), nn.Tanh()])
model.append(nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

for _step in range(5000):
    points = (torch.rand(4096, 2) * 2 - 1).requires_grad_()
    speed = model(points).squeeze(1)
    by_x, by_t = derivatives(speed, points)
    residual = by_t + speed * by_x - 0.003 * derivatives(by_x, points)[0]
    start = torch.cat([torch.rand(256, 1) * 2 - 1, torch.zeros(256, 1)], 1)
    loss = residual.square().mean() + (model(start) + torch.sin(torch.pi * start[:, :1])).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
