"""Each block split by columns and then by rows."""

import torch
import torch.distributed as dist
from common import blocks, main, rows, training_step
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def build(compute, width):
    ranks = dist.get_world_size()
    model = blocks(compute, width, ranks * (2 * 256**2 // width if compute == "cpu" else 4))
    mesh = init_device_mesh("cpu", (ranks,))
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return training_step(model, torch.randn(rows(256), width))


if __name__ == "__main__":
    main(build)
