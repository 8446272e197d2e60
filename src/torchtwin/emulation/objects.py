"""Objects that absent ranks would have a part in. Made-up bytes would not unpickle."""

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torchtwin.emulation.checkpoints import Note, stand_in_for_zero_shards
from torchtwin.errors import Notice
from torchtwin.patches import Function, Patches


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
    stand_in_for_zero_shards(patches, real_ranks, note)
