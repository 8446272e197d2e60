"""Real traces from the installed PyTorch. Run under torchrun, it records the collectives of two gloo ranks."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.profiler import ExecutionTraceObserver, profile, schedule

from torchtwin.replayer.runtime.ranks import leave


def record(folder, step, name="job", steps=1, **options):
    """The execution trace and the profiler trace of `step`."""
    recorded, profiled = Path(folder, f"{name}_et.json"), Path(folder, f"{name}_kineto.json")
    observer = ExecutionTraceObserver().register_callback(str(recorded))
    with profile(
        record_shapes=True,
        schedule=schedule(wait=0, warmup=1, active=steps, repeat=1),
        execution_trace_observer=observer,
        on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(profiled)),
        **options,
    ) as profiler:
        for _ in range(steps + 1):
            step()
            profiler.step()
    observer.unregister_callback()
    return recorded, profiled


def training_step(model, *inputs):
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        model(*inputs).square().mean().backward()
        optimizer.step()

    return step


def communicate(folder):
    from torch.distributed import _functional_collectives as functional

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    train = training_step(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 4)), torch.ones(2, 8))
    train()

    def step():
        train()
        dist.all_gather_into_tensor(torch.empty(12), torch.ones(6))
        dist.all_gather([torch.empty(5), torch.empty(5)], torch.ones(5))
        dist.broadcast(torch.ones(3), src=1)
        dist.all_to_all_single(torch.empty(2 + 4 * rank, 2), torch.ones(4, 2), [1 + 2 * rank] * 2, [1, 3])
        dist.send(torch.ones(7), 1) if rank == 0 else dist.recv(torch.empty(7), 0)
        functional.wait_tensor(functional.all_reduce(torch.ones(9), "max", dist.group.WORLD)).sin()
        work = dist.all_reduce(torch.ones(1 << 18), async_op=True)
        torch.ones(2).cos()
        work.wait()
        dist.barrier()

    record(folder, step, f"rank{rank}")
    leave()


if __name__ == "__main__":
    communicate(sys.argv[1])
