"""Checkpoints that absent ranks would have a part in."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from torchtwin.errors import Notice
from torchtwin.patches import Function, Patches

Note = Callable[[Notice], None]

_ZEROS = Notice("partial-optimizer-state", "consolidate_state_dict gave zeros for the absent ranks' state.")
_OWN_SHARDS = Notice("checkpoint-partial", "torch.distributed.checkpoint wrote only the real ranks' shards.")
_SPARED = Notice(
    "checkpoint-skipped",
    "torch.distributed.checkpoint wrote nothing over a whole checkpoint, since the absent ranks' shards do not exist.",
)


def stand_in_for_zero_shards(patches: Patches, real_ranks: tuple[int, ...], note: Note) -> None:
    """ZeRO gathers its optimizer's state by a broadcast from each rank. An absent one sends the right form."""

    def patch(zero: Any) -> None:
        def receiving(optimizer: Any, broadcast: Function) -> Function:
            def receive(state: object, src_rank: int, group: Any, device: torch.device) -> Any:
                if src_rank in real_ranks:
                    return broadcast(state, src_rank, group, device)
                note(_ZEROS)
                shard, nbytes = _shard_like_own(optimizer, dist.get_group_rank(group, src_rank))
                dist.broadcast(length := torch.tensor([nbytes], device=device), src_rank, group)
                # Real ranks must agree on the size, and the first one's has been sent to them.
                size = int(length) if len(real_ranks) > 1 else nbytes
                dist.broadcast(torch.empty(size, dtype=torch.uint8, device=device), src_rank, group)
                return shard

            return receive

        def watching(consolidate: Function) -> Function:
            def watched(optimizer: Any, to: int = 0) -> None:
                with Patches() as meanwhile:
                    meanwhile.wrap(zero, "_broadcast_object", partial(receiving, optimizer))
                    consolidate(optimizer, to)

            return watched

        patches.wrap(zero.ZeroRedundancyOptimizer, "consolidate_state_dict", watching)

    patches.when_imported("torch.distributed.optim.zero_redundancy_optimizer", patch)


def _shard_like_own(optimizer: Any, position: int) -> tuple[dict[str, Any], int]:
    """The state dict of another rank's optimizer, and its size. Its large tensors take no memory."""
    model, example = max(optimizer.optim.state.items(), key=lambda item: item[0].numel(), default=(None, {}))
    state: dict[int, dict[str, Any]] = {}
    groups, count = [], 0
    for group in optimizer._partition_parameters()[position]:
        groups.append({**group, "params": list(range(count, count + len(group["params"])))})
        for number, weight in enumerate(group["params"] if example else (), count):
            state[number] = {
                name: torch.zeros((), dtype=value.dtype, device="cpu").expand(weight.shape)
                if model is not None and getattr(value, "shape", None) == model.shape and name != "step"
                else value
                for name, value in example.items()
            }
        count += len(group["params"])
    nbytes = sum(getattr(value, "nbytes", 0) for each in state.values() for value in each.values())
    return {"state": state, "param_groups": groups}, nbytes


def keep_sharded_checkpoints_local(patches: Patches, real_ranks: tuple[int, ...], note: Note) -> None:
    """Each real rank writes its shards with metadata of its own, so that it can load them again."""

    def saving(saver: Any, save: Function) -> Function:
        def saved(*args: Any, **kwargs: Any) -> Any:
            arguments = inspect.signature(save).bind(*args, **kwargs).arguments
            if arguments.get("no_dist") or not dist.is_initialized():
                return save(**arguments)
            folder = getattr(arguments["storage_writer"], "path", None)
            # Of a store that is not a folder here, it cannot be told what it holds.
            if not isinstance(folder, Path) or (folder / ".metadata").exists():
                note(_SPARED)
                return saver.Metadata({})
            note(_OWN_SHARDS)
            return save(**{**arguments, "use_collectives": False})

        return saved

    def loading(load: Function) -> Function:
        def loaded(*args: Any, **kwargs: Any) -> Any:
            arguments = inspect.signature(load).bind(*args, **kwargs).arguments
            if not arguments.get("no_dist") and dist.is_initialized():
                members = dist.get_process_group_ranks(arguments.get("process_group") or dist.group.WORLD)
                arguments["coordinator_rank"] = next(
                    at for at, rank in enumerate(members) if rank in real_ranks
                )
            return load(**arguments)

        return loaded

    patches.when_imported(
        "torch.distributed.checkpoint.state_dict_saver",
        lambda saver: patches.wrap(saver, "_save_state_dict", partial(saving, saver)),
    )
    patches.when_imported(
        "torch.distributed.checkpoint.state_dict_loader",
        lambda loader: patches.wrap(loader, "_load_state_dict", loading),
    )
