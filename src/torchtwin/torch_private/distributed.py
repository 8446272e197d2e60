"""Making process groups of our own in place of PyTorch's."""

from collections.abc import Callable, Iterator
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore as FileStore
from torch._C._distributed_c10d import HashStore
from torch._C._distributed_c10d import PrefixStore as PrefixStore
from torch._C._distributed_c10d import Store as Store
from torch.distributed import distributed_c10d as c10d

from torchtwin.patches import Patches, returning

MakeGroup = Callable[[int, tuple[int, ...], str], dist.ProcessGroup]
"""From this rank's position, the global ranks and the group's name."""

_C: Any = torch._C


def replace_groups(patches: Patches, make_group: MakeGroup, rank: int, world_size: int) -> None:
    """Every process group from now on comes from `make_group`, and nothing waits for other ranks to join."""

    def rendezvous(url: str, asked_rank: int = -1, asked_size: int = -1, **_: Any) -> Iterator[Any]:
        yield (
            HashStore(),
            (rank if asked_rank < 0 else asked_rank),
            (world_size if asked_size < 0 else asked_size),
        )

    def new_group(
        size: int, position: int, ranks: list[int], backend: str, store: Any, group_name: Any, **named: Any
    ) -> tuple[Any, Any]:
        tag = named.get("pg_tag")
        if tag and (existing := c10d._find_pg_by_ranks_and_tag(tag, ranks)):
            return existing, c10d._world.pg_map[existing][1]
        if ranks and rank not in ranks:
            return c10d.GroupMember.NON_GROUP_MEMBER, None
        if backend == dist.Backend.NCCL and not dist.is_nccl_available():
            backend = dist.Backend.GLOO  # told of NCCL, PyTorch and scripts would reach for CUDA
        group = make_group(position, tuple(ranks or range(size)), group_name)
        group._set_group_desc(named.get("group_desc") or "undefined")
        store, world = PrefixStore(f"{group_name}/", store), c10d._world
        world.pg_map[group], world.pg_names[group] = (backend, store), group_name
        world.pg_backend_config[group] = str(c10d.BackendConfig(dist.Backend(backend)))
        world.pg_to_tag[group] = f"user:{tag}" if tag else f"ptd:{group_name}"
        for key in [world.pg_to_tag[group], *([] if tag else [""])]:
            world.tags_to_pg.setdefault(key, []).append(group)
        _C._distributed_c10d._register_process_group(group_name, group)
        return group, store

    def split_group(parent_pg: Any = None, split_ranks: Any = None, *_: Any, **named: Any) -> Any:
        parent = dist.get_process_group_ranks(parent_pg or dist.group.WORLD)
        splits = [[parent[position] for position in split] for split in split_ranks or ()]
        own, _all = dist.new_subgroups_by_enumeration(splits, group_desc=named.get("group_desc"))
        return own

    patches.set(c10d, "rendezvous", rendezvous)
    patches.set(c10d, "_new_process_group_helper", new_group)
    patches.set(c10d, "_is_barrier_after_init", returning(0))
    # It warns that NCCL is missing, which does not matter here.
    patches.set(c10d, "_get_default_timeout", returning(dist.default_pg_timeout))
    for owner in (dist, c10d):
        patches.set(owner, "split_group", split_group)
        if not hasattr(owner, "ProcessGroupNCCL"):
            patches.set(owner, "ProcessGroupNCCL", _AbsentNccl)


class _AbsentNccl:
    """On a build without NCCL, scripts still set its options, and PyTorch asks whether a backend is one."""

    class Options(SimpleNamespace):
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            super().__init__(is_high_priority_stream=is_high_priority_stream, config=SimpleNamespace())


def local_gloo(store: Store, rank: int, size: int, timeout: timedelta) -> Any:
    gloo = _C._distributed_c10d.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], timeout
    return gloo(store, rank, size, options)
