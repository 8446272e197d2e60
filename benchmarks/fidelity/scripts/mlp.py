"""A perceptron, trained on a dataset in memory."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
data = TensorDataset(torch.randn(4096, 784), torch.randint(10, (4096,)))
model = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Dropout(0.1), nn.Linear(1024, 1024), nn.ReLU())
model.append(nn.Linear(1024, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)

for _epoch in range(100):
    for images, labels in DataLoader(data, batch_size=256, shuffle=True):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
