"""Trains many layouts in one set of processes, and prints each one's losses and gradient norms."""

import json
import sys

import torch
import torch.distributed as dist

from torchtwin.strategies.config import parse_config
from torchtwin.strategies.layout import Layout
from torchtwin.strategies.trainer import Trainer


def curve(config, layout, device="cpu", steps=3):
    trainer = Trainer(parse_config(config), Layout(**layout), torch.device(device), learning_rate=1e-2)
    progress = [trainer.step() for _ in range(steps)]
    return [[trainer.whole_loss(one).item(), one.gradient_norm.item()] for one in progress]


if __name__ == "__main__":
    # Forked after the imports, which take longer than all the training.
    import torch._dynamo

    cases, size, store, backend = json.loads(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4]

    def work(rank):
        dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=size)
        device = "cpu"
        if backend == "nccl":
            torch.cuda.set_device(device := f"cuda:{rank}")
        curves = {name: curve(*case, device) for name, case in cases.items()}
        if rank == 0:
            print(json.dumps(curves), flush=True)
        dist.barrier()

    torch.multiprocessing.start_processes(work, nprocs=size, start_method="fork")
