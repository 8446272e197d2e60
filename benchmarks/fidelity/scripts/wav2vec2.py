"""A small wav2vec2, trained with CTC."""

import torch
from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

torch.manual_seed(0)
config = Wav2Vec2Config(
    hidden_size=256, num_hidden_layers=2, num_attention_heads=4, intermediate_size=1024, conv_dim=[128] * 7
)
config.layerdrop = 0.0  # or each step would run a different number of layers
model = Wav2Vec2ForCTC(config).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

for _step in range(2000):
    audio, letters = torch.randn(2, 16000), torch.randint(1, 32, (2, 12))
    loss = model(audio, labels=letters).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
