"""The command line of a generated benchmark."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from .network import Network
from .pages import steady_allocator
from .ranks import join, launched_as, leave
from .switches import Setting, switched
from .timing import Benchmark, StepFunction
from .workspace import Workspace


class Program(NamedTuple):
    make_inputs: StepFunction
    step: StepFunction
    page_faults: int = 0
    groups: Sequence[int] = ()
    """Which of the job's process groups the step's group numbers mean."""


def main(
    ranks: Sequence[Program],
    device: str,
    settings: Mapping[str, Setting],
    groups: Sequence[Sequence[int]] = (),
) -> None:
    """`ranks` has the program of each rank. Several are started through torchrun, unless they already were."""
    options = _parse(device)
    launch = launched_as() if len(ranks) > 1 else None
    if len(ranks) > 1 and launch is None:
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            f"--nproc-per-node={len(ranks)}",
        ]
        sys.exit(subprocess.call([*torchrun, *sys.argv], env={"OMP_NUM_THREADS": "1", **os.environ}))
    if launch and launch.world_size != len(ranks):
        sys.exit(f"error: this benchmark has {len(ranks)} ranks, but {launch.world_size} were started.")
    with set_up(ranks, options.device, settings, groups, options.threads) as benchmark:
        benchmark.workspace.set_host_work(not options.no_host)
        enough, threads = benchmark.warm_up(), torch.get_num_threads()
        times = benchmark.run(options.iterations or enough)
        step_ms = statistics.median(times)
        if launch:
            step_ms = benchmark.workspace.network.largest(step_ms)
    if not launch or launch.rank == 0:
        facts = {"iterations": len(times), "device": options.device, "threads": threads, "ranks": len(ranks)}
        words = f"{step_ms:.3f} ms a step on {options.device}, the median of {len(times)}"
        print(json.dumps({"step_ms": step_ms, **facts, "warnings": []}) if options.json else words)


@contextmanager
def set_up(
    ranks: Sequence[Program],
    device: str,
    settings: Mapping[str, Setting],
    groups: Sequence[Sequence[int]],
    threads: int | None = None,
) -> Iterator[Benchmark]:
    """This process's rank, under the recorded settings."""
    launch = launched_as() if len(ranks) > 1 else None
    workspace = Workspace(join(launch, device) if launch else device)
    if workspace.device.type == "cuda" and workspace.device.index is not None:
        torch.cuda.set_device(workspace.device)
    program = ranks[launch.rank if launch else 0]
    if launch:
        workspace.network = Network(groups, program.groups, workspace.device)
    threads = threads or min(int(settings.get("threads", torch.get_num_threads())), os.cpu_count() or 1)
    with switched({**settings, "threads": threads}), steady_allocator():
        yield Benchmark(program.make_inputs, program.step, workspace, program.page_faults)
    if launch:
        leave()


def _parse(recorded_device: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Time one step of a recorded PyTorch job, on made-up values."
    )
    parser.add_argument("--device", default=recorded_device if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, help="CPU threads (default: as recorded)")
    parser.add_argument("--iterations", type=int, help="steps to time (default: about 3 seconds of them)")
    parser.add_argument("--no-host", action="store_true", help="leave out the work between operators")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args()
    if any(number is not None and number < 1 for number in (options.threads, options.iterations)):
        parser.error("--threads and --iterations take a number of 1 or more")
    if options.device.partition(":")[0] not in ("cpu", *["cuda"] * torch.cuda.is_available()):
        parser.error(f"there is no device {options.device} here")
    return options
