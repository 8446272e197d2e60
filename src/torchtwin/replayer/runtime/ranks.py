"""Joining the other ranks, when torchrun or Slurm started this process as one of several."""

import os
import re
import time
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

_TIMEOUT = timedelta(minutes=5)


class Launch(NamedTuple):
    rank: int
    world_size: int
    local_rank: int


def launched_as() -> Launch | None:
    variables = os.environ
    if "RANK" in variables and "WORLD_SIZE" in variables:
        return Launch(
            int(variables["RANK"]), int(variables["WORLD_SIZE"]), int(variables.get("LOCAL_RANK", 0))
        )
    if int(variables.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
        return Launch(*(int(variables[name]) for name in names))
    return None


def join(launch: Launch, device: str) -> str:
    """Enter the default process group. Returns this rank's own device."""
    if "SLURM_STEP_NODELIST" in os.environ:
        os.environ.setdefault("MASTER_ADDR", first_host(os.environ["SLURM_STEP_NODELIST"]))
        os.environ.setdefault("MASTER_PORT", str(20000 + int(os.environ["SLURM_JOB_ID"]) % 10000))
    if device == "cuda":
        device = f"cuda:{launch.local_rank % torch.cuda.device_count()}"
    on_gpu = device.startswith("cuda")
    if on_gpu:
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, rank=launch.rank, world_size=launch.world_size, timeout=_TIMEOUT)
    return device


def leave() -> None:
    """Gloo's threads can outlive their group, and abort the process if Python exits while they free a tensor."""
    dist.destroy_process_group()
    time.sleep(0.2)


def first_host(node_list: str) -> str:
    """Of a list in Slurm's notation, such as "gpu[03-07,11],login2"."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", node_list).partition(",")[0]
