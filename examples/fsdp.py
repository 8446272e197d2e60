"""Train the model fully sharded, under torchrun."""

import os

import torch
import torch.distributed as dist
from model import Model, batches, leave, trainer
from torch.distributed.fsdp import fully_shard

device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
dist.init_process_group("gloo" if device == "cpu" else "nccl")
rank, ranks = dist.get_rank(), dist.get_world_size()

model = Model().to(device)
for part in (model[1], model[2], model):
    fully_shard(part)

train_on = trainer(model)
for tokens in batches(300):
    train_on(tokens[rank::ranks].to(device))
leave()
