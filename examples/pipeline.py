"""Train the model as a pipeline of two or four stages, under torchrun, on CPUs."""

import torch
import torch.distributed as dist
from model import Model, batches, leave, loss_of
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

layers = list(Model())
share = len(layers) // ranks
part = torch.nn.Sequential(*layers[rank * share : (rank + 1) * share])
schedule = Schedule1F1B(PipelineStage(part, rank, ranks, torch.device("cpu")), 4, loss_of)
optimizer = torch.optim.AdamW(part.parameters())

for tokens in batches(40):
    optimizer.zero_grad()
    inputs = [tokens] if rank == 0 else []
    schedule.step(*inputs, target=tokens if rank == ranks - 1 else None)
    optimizer.step()
leave()
