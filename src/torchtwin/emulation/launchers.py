"""Having a launcher inside the user's command start one rank, where it would start them all."""

import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from torchtwin.patches import Function, Patches, returning


def start_only(patches: Patches, rank: int, launching: Callable[[int, int], None] = lambda *_: None) -> None:
    """It covers torchrun, what is built on it, and `torch.multiprocessing.spawn`.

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

    patches.when_imported(
        "torch.distributed.launcher.api", lambda api: patches.set(api, "launch_agent", launch_agent)
    )
    for module in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
        patches.set(module, "start_processes", start_processes)
