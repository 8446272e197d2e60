"""A small ConvNeXt from transformers: depthwise convolutions, and layer norm between permutes."""

import torch
from transformers import ConvNextConfig, ConvNextForImageClassification

torch.manual_seed(0)
config = ConvNextConfig(hidden_sizes=[32, 64, 128, 256], depths=[2, 2, 3, 2], num_labels=100)
model = ConvNextForImageClassification(config).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

for _step in range(5000):
    loss = model(torch.randn(8, 3, 96, 96), labels=torch.randint(100, (8,))).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
