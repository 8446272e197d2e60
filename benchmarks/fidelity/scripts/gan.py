"""A DCGAN with spectral norm: two networks and two optimizers in turn."""

import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

BATCH = 32


def up(wide, narrow):
    return nn.Sequential(nn.ConvTranspose2d(wide, narrow, 4, 2, 1), nn.BatchNorm2d(narrow), nn.ReLU())


def down(narrow, wide):
    return nn.Sequential(spectral_norm(nn.Conv2d(narrow, wide, 4, 2, 1)), nn.LeakyReLU(0.2))


torch.manual_seed(0)
maker = nn.Sequential(
    nn.ConvTranspose2d(64, 128, 4), up(128, 64), up(64, 32), nn.ConvTranspose2d(32, 3, 4, 2, 1), nn.Tanh()
)
critic = nn.Sequential(down(3, 32), down(32, 64), down(64, 128), nn.Flatten(), nn.Linear(2048, 1))
makers = torch.optim.Adam(maker.parameters(), lr=2e-4, betas=(0.5, 0.999))
critics = torch.optim.Adam(critic.parameters(), lr=2e-4, betas=(0.5, 0.999))

for _step in range(5000):
    real, made = torch.rand(BATCH, 3, 32, 32) * 2 - 1, maker(torch.randn(BATCH, 64, 1, 1))
    critics.zero_grad()
    ((1 - critic(real)).relu().mean() + (1 + critic(made.detach())).relu().mean()).backward()
    critics.step()
    makers.zero_grad()
    (-critic(made).mean()).backward()
    makers.step()
