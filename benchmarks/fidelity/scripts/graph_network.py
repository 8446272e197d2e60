"""Message passing with attention on one graph, whose edges are sorted by target and have a few hubs."""

import torch
from torch import nn

NODES, EDGES, WIDTH = 20_000, 100_000, 32


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.score = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)

    def forward(self, nodes, source, target):
        nodes = self.project(nodes)
        outgoing, incoming = self.score(nodes).unbind(1)
        weight = nn.functional.leaky_relu(outgoing[source] + incoming[target]).sigmoid()
        total = torch.zeros(NODES).scatter_add(0, target, weight) + 1e-6
        messages = nodes.index_select(0, source) * (weight / total[target]).unsqueeze(1)
        return torch.zeros_like(nodes).index_add(0, target, messages).relu() + nodes


torch.manual_seed(0)
source = (torch.rand(EDGES) ** 4 * NODES).long()
target = torch.randint(NODES, (EDGES,)).sort().values
features, labels, known = torch.randn(NODES, WIDTH), torch.randint(7, (NODES,)), torch.rand(NODES) < 0.2
layers = nn.ModuleList([Layer(), Layer(), nn.Linear(WIDTH, 7)])
optimizer = torch.optim.Adam(layers.parameters(), lr=1e-3)

for _step in range(5000):
    nodes = features
    for layer in layers[:-1]:
        nodes = layer(nodes, source, target)
    loss = nn.functional.cross_entropy(layers[-1](nodes)[known], labels[known])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
