"""A dynamic graph CNN on point clouds: distances, nearest neighbours, gathers and max pooling."""

import torch
from torch import nn

CLOUDS, POINTS, NEIGHBOURS = 4, 512, 12


class EdgeConv(nn.Module):
    def __init__(self, narrow, wide):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(2 * narrow, wide, 1), nn.BatchNorm2d(wide), nn.LeakyReLU(0.2))

    def forward(self, points):
        near = torch.cdist(points.detach(), points.detach()).topk(NEIGHBOURS, largest=False).indices
        others = points[torch.arange(CLOUDS)[:, None, None], near]
        centres = points.unsqueeze(2).expand_as(others)
        edges = torch.cat([others - centres, centres], 3).permute(0, 3, 1, 2)
        return self.net(edges).max(3).values.transpose(1, 2)


torch.manual_seed(0)
layers, head = nn.Sequential(EdgeConv(3, 32), EdgeConv(32, 64)), nn.Linear(64, 40)
optimizer = torch.optim.SGD([*layers.parameters(), *head.parameters()], lr=0.01, momentum=0.9)

for _step in range(5000):
    scores = head(layers(torch.randn(CLOUDS, POINTS, 3)).amax(1))
    loss = nn.functional.cross_entropy(scores, torch.randint(40, (CLOUDS,)), label_smoothing=0.2)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
