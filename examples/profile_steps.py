"""Write PyTorch's own traces of one step on the CPU: profile_steps.py FOLDER [BATCH], also under torchrun."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from model import Model, batches, leave, trainer

folder, batch = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 64
folder.mkdir(parents=True, exist_ok=True)
model, suffix = Model(), ""
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    model, suffix = torch.nn.parallel.DistributedDataParallel(model), f"_{dist.get_rank()}"

train_on = trainer(model)
observer = torch.profiler.ExecutionTraceObserver().register_callback(str(folder / f"et{suffix}.json"))
with torch.profiler.profile(
    record_shapes=True,
    schedule=torch.profiler.schedule(wait=1, warmup=2, active=1, repeat=1),
    execution_trace_observer=observer,
    on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(folder / f"kineto{suffix}.json")),
) as profiler:
    for tokens in batches(5, batch):
        train_on(tokens)
        profiler.step()
if dist.is_initialized():
    dist.barrier()
    leave()
