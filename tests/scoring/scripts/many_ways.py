"""Trains the model in many ways in one pair of processes, and saves what the gate's probe sees of each."""

import sys
from pathlib import Path

import msgspec
import torch
import torch._dynamo  # before the fork, so that it is imported once
import torch.distributed as dist
from model import batches, build
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

from torchtwin.scoring.gate_probe import GateProbe


def own_half(batch):
    return [part.chunk(2)[dist.get_rank()] for part in batch]


def passes(model, split=own_half, scale=1.0, then=lambda model: None):
    def run(batch):
        x, y = split(batch)
        (mse_loss(model(x), y) * scale).backward()
        then(model)

    return model, run


def add_up(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)


def clip(model):
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def sharded(**options):
    model = build()
    for module in (*model, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    return passes(model, **options)


def tensor_parallel(plan, **options):
    model = build()
    for block in model:
        parallelize_module(block, init_device_mesh("cpu", (2,)), plan)
    return passes(model, **options)


def pipelined():
    rank = dist.get_rank()
    block = build()[rank]
    schedule = Schedule1F1B(PipelineStage(block, rank, 2, torch.device("cpu")), 4, loss_fn=mse_loss)
    return block, lambda batch: schedule.step(target=batch[1]) if rank else schedule.step(batch[0])


WAYS = {
    "single": lambda: passes(build(), split=list),
    "single, clipped": lambda: passes(build(), split=list, then=clip),
    "ddp": lambda: passes(DistributedDataParallel(build())),
    "zero": lambda: passes(DistributedDataParallel(build())),
    "fsdp": sharded,
    "fsdp, clipped": lambda: sharded(then=clip),
    "tensor": lambda: tensor_parallel({"up": ColwiseParallel(), "down": RowwiseParallel()}, split=list),
    "sequence": lambda: tensor_parallel(
        {
            "norm": SequenceParallel(sequence_dim=0),
            "up": ColwiseParallel(input_layouts=Shard(0)),
            "down": RowwiseParallel(output_layouts=Shard(0)),
        },
        scale=0.5,
    ),
    "pipeline": pipelined,
    "halved and summed": lambda: passes(build(), scale=0.5, then=add_up),
    "summed": lambda: passes(build(), then=add_up),
    "summed, clipped": lambda: passes(build(), then=lambda model: (add_up(model), clip(model))),
    "never shared": lambda: passes(build()),
    "same half twice": lambda: passes(DistributedDataParallel(build()), split=lambda b: [p[:8] for p in b]),
}


def work(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    seen = {}
    for name, make in WAYS.items():
        model, run = make()
        if name == "zero":
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-2)
        else:
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)
        probe, seen[name] = GateProbe(), []
        for _, batch in zip(range(3), batches(), strict=False):
            optimizer.zero_grad()
            run(batch)
            optimizer.step()
            seen[name].append(probe.take())
        probe.close()
    Path(folder, f"{rank}.json").write_bytes(msgspec.json.encode(seen))
    dist.barrier()


torch.multiprocessing.start_processes(work, sys.argv[1:], nprocs=2, start_method="fork")
