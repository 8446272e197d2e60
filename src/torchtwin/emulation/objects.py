"""Objects and checkpoints that absent ranks would have a part in. Made-up bytes would not unpickle."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torchtwin.errors import Notice
from torchtwin.patches import Function, Patches

Note = Callable[[Notice], None]


def stand_in_for_sources(patches: Patches, real_ranks: tuple[int, ...], note: Note) -> None:
    """Where the source is absent, the group's first real rank takes its place with whatever it holds."""

    def redirected(original: Function) -> Function:
        signature = inspect.signature(original)

        def call(*args: Any, **kwargs: Any) -> Any:
            arguments = signature.bind(*args, **kwargs).arguments
            group = arguments.get("group") or dist.group.WORLD
            if not isinstance(group, dist.ProcessGroup):
                return original(*args, **kwargs)
            members = dist.get_process_group_ranks(group)
            position = arguments.pop("group_src", None)
            source = (arguments.get("src") or 0) if position is None else members[position]
            if source in real_ranks:
                return original(*args, **kwargs)
            note(
                Notice(
                    "absent-source",
                    f"{original.__name__} from absent rank {source} left this rank with the objects that it had.",
                )
            )
            if original.__name__ == "recv_object_list":
                data, _ = c10d._object_to_tensor(arguments["object_list"], "cpu", group)
                return dist.recv(torch.empty_like(data), source, group)
            if original.__name__ == "scatter_object_list" and not arguments.get("scatter_object_input_list"):
                arguments["scatter_object_input_list"] = arguments["scatter_object_output_list"][:1] * len(
                    members
                )
            return original(**{**arguments, "src": next(rank for rank in members if rank in real_ranks)})

        return call

    for name in ("broadcast_object_list", "scatter_object_list", "recv_object_list"):
        for owner in (dist, c10d):
            patches.wrap(owner, name, redirected)
    _consolidate_own_shard(patches, note)


def _consolidate_own_shard(patches: Patches, note: Note) -> None:
    def consolidate(optimizer: Any, to: int = 0) -> None:
        note(
            Notice(
                "partial-optimizer-state",
                "consolidate_state_dict gave only this rank's share of the optimizer's state, and took no time.",
            )
        )
        shards = [
            {"state": {}, "param_groups": [{"params": range(len(group["params"]))} for group in groups]}
            for groups in optimizer._partition_parameters()
        ]
        shards[optimizer.rank] = optimizer.optim.state_dict()
        optimizer._all_state_dicts = shards if optimizer.rank == to else []

    patches.when_imported(
        "torch.distributed.optim.zero_redundancy_optimizer",
        lambda zero: patches.set(zero.ZeroRedundancyOptimizer, "consolidate_state_dict", consolidate),
    )


def skip_sharded_checkpoints(patches: Patches, note: Note) -> None:
    """One would lack the absent ranks' shards, and could replace a good one."""

    def patch(saver: Any) -> None:
        def skipping(save: Function) -> Function:
            def skipped(*args: Any, **kwargs: Any) -> Any:
                if kwargs.get("no_dist") or not dist.is_initialized():
                    return save(*args, **kwargs)
                note(
                    Notice(
                        "checkpoint-skipped",
                        "torch.distributed.checkpoint wrote nothing, because the absent ranks' shards do not exist.",
                    )
                )
                return saver.Metadata({})

            return skipped

        patches.wrap(saver, "_save_state_dict", skipping)

    patches.when_imported("torch.distributed.checkpoint.state_dict_saver", patch)
