"""Having a launcher inside the user's command start one rank, where it would start them all."""

import os
import re
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from torchtwin.patches import Function, Patches, returning


def start_only(patches: Patches, rank: int, launching: Callable[[int, int], None] = lambda *_: None) -> None:
    """It covers torchrun, what is built on it, DeepSpeed's launcher and `torch.multiprocessing.spawn`.

    `launching` is first told of the nodes, and of the ranks on each, that the launcher was asked for.
    """

    def launch_agent(config: Any, entrypoint: Any, args: list[Any], *_: Any, **__: Any) -> Any:
        launching(config.max_nodes, config.nproc_per_node)
        if callable(entrypoint):
            return {rank: entrypoint(*args)}
        words = (str(word).replace("${local_rank}", os.environ.get("LOCAL_RANK", "0")) for word in args)
        return os.execvp(entrypoint, [entrypoint, *words])

    def start_processes(fn: Function, args: Any = (), nprocs: int = 1, *_: Any, **__: Any) -> Any:
        launching(1, nprocs)
        fn(rank % nprocs, *args)
        return SimpleNamespace(join=returning(True))

    def run_deepspeed(runner: Any, words: Any = None) -> None:
        args = runner.parse_args(words)
        nodes, per_node = _deepspeed_layout(runner, args)
        launching(nodes, per_node)
        python = [] if args.no_python else [sys.executable, "-u", *["-m"] * args.module]
        local_rank = [] if args.no_local_rank else [f"--local_rank={os.environ.get('LOCAL_RANK', 0)}"]
        command = [*python, args.user_script, *local_rank, *args.user_args]
        os.execvpe(command[0], command, {**os.environ, "LOCAL_SIZE": os.environ.get("LOCAL_WORLD_SIZE", "1")})

    patches.when_imported(
        "deepspeed.launcher.runner",
        lambda runner: patches.set(runner, "main", partial(run_deepspeed, runner)),
    )
    patches.when_imported(
        "torch.distributed.launcher.api", lambda api: patches.set(api, "launch_agent", launch_agent)
    )
    for module in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
        patches.set(module, "start_processes", start_processes)


def _deepspeed_layout(runner: Any, args: Any) -> tuple[int, int]:
    """Its nodes, and the ranks on each. With no hostfile, the machine has as many GPUs as it is asked for."""
    named = [int(each) + 1 for each in re.findall(r"[:,](\d+)", f"{args.include} {args.exclude}")]
    visible = len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
    own = max(visible, torch.cuda.device_count(), *named)
    hosts = runner.fetch_hostfile(args.hostfile) or {"localhost": own}
    active = runner.parse_inclusion_exclusion(hosts, args.include, args.exclude)
    nodes, per_node = len(active), len(next(iter(active.values())))
    return args.num_nodes if args.num_nodes > 0 else nodes, args.num_gpus if args.num_gpus > 0 else per_node
