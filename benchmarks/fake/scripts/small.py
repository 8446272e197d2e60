"""A small transformer that trains on CUDA if there is any: torchrun ... small.py STRATEGY"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F

WIDTH, WORDS = 128, 512


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        heads = self.mix(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.down(F.gelu(self.up(x)))


def loss_of(scores, tokens):
    return F.cross_entropy(scores.flatten(0, 1), tokens.flatten())


strategies = sys.argv[1].split("+")
kind = "cuda" if torch.cuda.is_available() else "cpu"
device = torch.device(kind, int(os.environ.get("LOCAL_RANK", 0))) if kind == "cuda" else torch.device(kind)
layers = [nn.Embedding(WORDS, WIDTH), Block(), Block(), nn.Linear(WIDTH, WORDS)]
if strategies != ["single"]:
    dist.init_process_group("nccl" if kind == "cuda" else "gloo")
    sizes = [dist.get_world_size() // 2 ** (len(strategies) - 1)] + [2] * (len(strategies) - 1)
    mesh = init_device_mesh(kind, sizes, mesh_dim_names=strategies)
if "pipeline" in strategies:
    stage, stages = mesh["pipeline"].get_local_rank(), mesh["pipeline"].size()
    layers = layers[stage * 4 // stages : (stage + 1) * 4 // stages]
model = nn.Sequential(*layers).to(device)
blocks = [layer for layer in layers if isinstance(layer, Block)]
if "tensor" in strategies:
    for block in blocks:
        parallelize_module(block, mesh["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
if "fsdp" in strategies:
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh[tuple(name for name in strategies if name in ("replicas", "fsdp"))])
if "ddp" in strategies:
    model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.5)
if "pipeline" in strategies:
    own = PipelineStage(model, stage, stages, device, group=mesh["pipeline"].get_group())
    schedule = Schedule1F1B(own, 4, loss_fn=loss_of)
optimizer = torch.optim.AdamW(model.parameters(), foreach=False)

for _ in range(8):
    tokens = torch.randint(0, WORDS, (8, 64), device=device)
    if "pipeline" in strategies:
        schedule.step(*([tokens] if stage == 0 else []), target=tokens if stage == stages - 1 else None)
    else:
        loss_of(model(tokens), tokens).backward()
    optimizer.step()
    optimizer.zero_grad()
