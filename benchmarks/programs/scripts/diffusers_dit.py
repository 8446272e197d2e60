"""A diffusion transformer from a folder with no weights, trained to predict noise."""

import tempfile

import diffusers
import torch

folder = tempfile.mkdtemp()
with torch.device("meta"):
    diffusers.DiTTransformer2DModel(
        num_attention_heads=16, attention_head_dim=64, num_layers=4, sample_size=64
    ).save_config(folder)
model = diffusers.DiTTransformer2DModel.from_pretrained(folder).cuda().train()
scheduler, optimizer = diffusers.DDPMScheduler(), torch.optim.AdamW(model.parameters())
for _ in range(5):
    latents, noise = torch.randn(2, 8, 4, 64, 64, device="cuda")
    times, labels = torch.randint(0, 1000, (2, 8), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        predicted = model(scheduler.add_noise(latents, noise, times), times, labels).sample
    torch.nn.functional.mse_loss(predicted.float(), noise).backward()
    optimizer.step()
    optimizer.zero_grad()
