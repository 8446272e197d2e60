"""FSDP2, with each block sharded by itself."""

import torch
import torch.distributed as dist
from common import blocks, main, rows, training_step
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def build(compute, width):
    model = blocks(compute, width, 2 * width)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return training_step(model, torch.randn(rows(width) if compute == "cpu" else 2, width))


if __name__ == "__main__":
    main(build)
