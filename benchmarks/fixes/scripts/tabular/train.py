"""A perceptron on a table that fits in memory."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

device = "cuda" if torch.cuda.is_available() else "cpu"


class Table(Dataset):
    def __init__(self, rows, columns):
        self.x = torch.randn(rows, columns)
        self.y = (self.x[:, :4].sum(1) > 0).long()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


torch.manual_seed(0)
loader = DataLoader(Table(65536, 54), batch_size=1024, shuffle=True)
model = nn.Sequential(nn.Linear(54, 128), nn.ReLU(), nn.Linear(128, 2)).to(device)
optimizer = torch.optim.Adam(model.parameters())

for epoch in range(500):
    total, correct = 0.0, 0
    for x, y in loader:
        x, y = x.to(device), y.to(device)
        logits = model(x)
        loss = nn.functional.cross_entropy(logits, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item() * len(x)
        correct += (logits.argmax(1) == y).sum().item()
    print(f"epoch {epoch}: loss {total:.4f}, {correct} right")
