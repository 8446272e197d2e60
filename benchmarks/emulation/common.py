"""What the four workloads share. Each is an ordinary script: torchrun --nproc-per-node 2 ddp.py"""

import argparse
import json
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn

BLOCKS = 4
FORWARD_S = 0.02
"""Of the whole model, where compute is a timed wait. The backward pass takes twice that."""


class Wait(torch.autograd.Function):
    """Compute that leaves the CPU free, as a GPU's does."""

    @staticmethod
    def forward(context, x, seconds):
        context.seconds = seconds
        time.sleep(seconds)
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        time.sleep(2 * context.seconds)
        return gradient, None


class Block(nn.Module):
    def __init__(self, width, hidden, wait_s):
        super().__init__()
        self.up, self.down, self.wait_s = nn.Linear(width, hidden), nn.Linear(hidden, width), wait_s

    def forward(self, x):
        hidden = self.up(x).relu()
        if self.wait_s:
            hidden = Wait.apply(hidden, self.wait_s)
        return x + self.down(hidden)


def blocks(compute, width, hidden, count=BLOCKS, wait_s=FORWARD_S / BLOCKS):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(width, hidden, wait_s if compute == "wait" else 0) for _ in range(count)))


def rows(width):
    """A batch that gives any width the same arithmetic."""
    return 768 * 256**2 // width**2


def training_step(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def timed(step, count):
    """Milliseconds, for each of `count` steps."""
    times = []
    for _ in range(count):
        began = time.perf_counter()
        step()
        times.append(1e3 * (time.perf_counter() - began))
    return times


def main(build):
    parser = argparse.ArgumentParser()
    parser.add_argument("--compute", choices=("cpu", "wait"), default="cpu")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    times = timed(build(options.compute, options.width), options.steps)
    if dist.get_rank() == 0:
        print(json.dumps({"step_ms": statistics.median(times[len(times) // 5 :])}))
    dist.destroy_process_group()
