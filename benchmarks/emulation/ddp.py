"""Data parallel, with a bucket for each block."""

import torch
from common import blocks, main, rows, training_step
from torch.nn.parallel import DistributedDataParallel


def build(compute, width):
    model = blocks(compute, width, 2 * width)
    model = DistributedDataParallel(model, bucket_cap_mb=16 * width**2 / 2**20)
    return training_step(model, torch.randn(rows(width) if compute == "cpu" else 2, width))


if __name__ == "__main__":
    main(build)
