"""A stage on each rank, under the 1F1B schedule."""

import torch
import torch.distributed as dist
from common import FORWARD_S, blocks, main, rows
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

MICRO_BATCHES = 4


def build(compute, width):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    hidden = 2 * 256**2 // width if compute == "cpu" else 4
    model = blocks(compute, width, hidden, count=2, wait_s=FORWARD_S / 2 / MICRO_BATCHES)
    stage = PipelineStage(model, rank, ranks, torch.device("cpu"))
    schedule = Schedule1F1B(stage, MICRO_BATCHES, loss_fn=torch.nn.functional.mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    batch = torch.randn(2 * rows(256), width)

    def step():
        optimizer.zero_grad()
        schedule.step(*([batch] if rank == 0 else []), target=batch if rank == ranks - 1 else None)
        optimizer.step()

    return step


if __name__ == "__main__":
    main(build)
