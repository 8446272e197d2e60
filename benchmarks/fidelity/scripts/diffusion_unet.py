"""Denoising with a small U-Net from diffusers, and a moving average of its weights."""

import copy

import torch
from diffusers import DDPMScheduler, UNet2DModel

torch.manual_seed(0)
model = UNet2DModel(
    sample_size=32,
    layers_per_block=1,
    block_out_channels=(32, 64),
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    norm_num_groups=8,
)
average, scheduler = copy.deepcopy(model).requires_grad_(False), DDPMScheduler()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

for _step in range(5000):
    images, noise, times = torch.rand(4, 3, 32, 32), torch.randn(4, 3, 32, 32), torch.randint(1000, (4,))
    guess = model(scheduler.add_noise(images, noise, times), times).sample
    torch.nn.functional.mse_loss(guess, noise).backward()
    optimizer.step()
    optimizer.zero_grad()
    for kept, new in zip(average.parameters(), model.parameters(), strict=True):
        kept.lerp_(new.detach(), 0.001)
