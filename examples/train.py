"""Train the model alone, or with DDP under torchrun."""

import argparse
import os

import torch
import torch.distributed as dist
from model import Model, batches, leave, trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch", type=int, default=64, help="sequences in a step, over all ranks")
parser.add_argument("--steps", type=int, default=300)
options = parser.parse_args()

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
model = Model().to(device)
if ranks > 1:
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    model = torch.nn.parallel.DistributedDataParallel(model)

train_on = trainer(model)
for tokens in batches(options.steps, options.batch):
    loss = train_on(tokens[rank::ranks].to(device))
print(f"last loss: {loss.item():.3f}")
if ranks > 1:
    leave()
