"""Objects from absent ranks. PyTorch sends them pickled, and made-up bytes would not unpickle."""

import inspect
import pickle
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torchtwin.launch.torch_hooks import Undo, replace

Arguments = dict[str, Any]


def stand_in_for_sources(real_ranks: tuple[int, ...], note: Callable[[str], None]) -> list[Undo]:
    """Where the source is absent, the group's first real rank takes its place with whatever it holds."""

    def redirected(original: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(original)

        def call(*args: Any, **kwargs: Any) -> Any:
            arguments: Arguments = signature.bind(*args, **kwargs).arguments
            group = arguments.get("group") or dist.group.WORLD
            if not isinstance(group, dist.ProcessGroup):
                return original(*args, **kwargs)
            members = dist.get_process_group_ranks(group)
            position = arguments.pop("group_src", None)
            source = (arguments.get("src") or 0) if position is None else members[position]
            if source in real_ranks:
                return original(*args, **kwargs)
            note(
                f"{original.__name__} from absent rank {source} left this rank with the objects that it had."
            )
            if original.__name__ == "recv_object_list":
                nbytes = len(pickle.dumps(arguments["object_list"]))
                return dist.recv(torch.empty(nbytes, dtype=torch.uint8), source, group)
            if original.__name__ == "scatter_object_list":
                held = arguments["scatter_object_output_list"][:1]
                arguments["scatter_object_input_list"] = arguments.get(
                    "scatter_object_input_list"
                ) or held * len(members)
            return original(**{**arguments, "src": next(rank for rank in members if rank in real_ranks)})

        return call

    names = ("broadcast_object_list", "scatter_object_list", "recv_object_list")
    return [replace(owner, name, redirected) for name in names for owner in (dist, c10d)]
