"""Making this process one rank of a cluster. Plain torch.distributed calls are then emulated."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import takewhile
from pathlib import Path
from time import perf_counter

import torch
import torch.distributed as dist

from torchtwin.emulation import cores, objects
from torchtwin.emulation.checkpoints import keep_sharded_checkpoints_local
from torchtwin.emulation.communicator import Communicator, lost_touch
from torchtwin.emulation.exchange import Exchange
from torchtwin.emulation.group import EmulatedGroup
from torchtwin.emulation.rank_clocks import RankClocks
from torchtwin.emulation.settings import World
from torchtwin.emulation.stragglers import Stragglers
from torchtwin.emulation.work import EmulatedWork
from torchtwin.errors import TorchtwinError
from torchtwin.ops import TensorSpec
from torchtwin.torch_private import distributed
from torchtwin.torch_private.autograd import hide_from_compiler
from torchtwin.torch_private.distributed import FileStore, PrefixStore, Store
from torchtwin.torch_private.pipelining import answer_for_absent_stages


@contextmanager
def emulated(world: World, backend: str = "gloo") -> Iterator["Emulation"]:
    """Inside it, torch.distributed is initialised, as `world.rank` of `world.size`."""
    if dist.is_initialized():
        raise TorchtwinError(
            "torch.distributed is already initialised here, so a cluster cannot be emulated."
        )
    emulation = Emulation(world)
    try:
        dist.init_process_group(backend)
        yield emulation
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
        emulation.close()


class Emulation(RankClocks):
    """From now until `close`, the process groups that this process makes are emulated."""

    def __init__(
        self,
        world: World,
        on_failure: Callable[[TorchtwinError], None] | None = None,
        on_joining: Callable[[], None] | None = None,
        store_file: Path | None = None,
    ) -> None:
        """Several real ranks find each other through `store_file`."""
        super().__init__(world, on_failure)
        self._store_file, patches = store_file, self._patches
        self._joined, self._on_joining = False, on_joining
        self._real_ranks = world.real_ranks or (world.rank,)
        self._store: Store | None = None
        distributed.replace_groups(patches, self._make_group, world.rank, world.size)
        objects.stand_in_for_sources(patches, self._real_ranks, self.note)
        keep_sharded_checkpoints_local(patches, self._real_ranks, self.note)
        answer_for_absent_stages(patches, lambda rank: rank not in self._real_ranks, self._inputs_from)
        for owner in (EmulatedGroup, EmulatedWork):
            for method in filter(inspect.isfunction, vars(owner).values()):
                hide_from_compiler(method)

    def _inputs_from(self, sender: int) -> list[TensorSpec]:
        """What this stage receives for one micro-batch."""
        script = self.world.peers.get(self.world.rank, ())
        first = next((n for n, a in enumerate(script) if a.kind == "recv" and a.ranks[0] == sender), None)
        if first is None:
            raise self.clock.fail(
                f"the pipeline stage on rank {self.world.rank} asks absent rank {sender} for the shapes of its "
                "inputs. Give --peers a twin of the job, or give PipelineStage input_args and output_args."
            )
        receives = takewhile(lambda action: action.kind == "recv", script[first:])
        return [action.tensor for action in receives if action.tensor and action.ranks[0] == sender]

    def _make_group(self, position: int, ranks: tuple[int, ...], name: str) -> EmulatedGroup:
        if not dist.is_initialized():
            self._join(position, len(ranks))
        real = {place: rank for place, rank in enumerate(ranks) if rank in self._real_ranks}
        exchange = self._connect(real, position, name) if len(real) > 1 else None
        communicator = Communicator(self, position, ranks, exchange)
        return EmulatedGroup(position, len(ranks), name, communicator.issue)

    def _join(self, rank: int, size: int) -> None:
        world = self.world
        if (rank, size) != (world.rank, world.size):
            raise self.clock.fail(
                f"the script asks to be rank {rank} of {size}, but is emulated as rank {world.rank} of "
                f"{world.size}. Give --world-size {size}, or let init_process_group read RANK and WORLD_SIZE "
                "from the environment."
            )
        if self._joined:
            return
        if self._on_joining:
            self._on_joining()
        if world.cluster.cores and not torch.cuda.is_available():
            place = world.real_ranks.index(rank) if world.real_ranks else None
            self._patches.callback(cores.confine(world.cluster.cores, place))
        if self._has_slow_ranks or world.cluster.lag_us:
            self.stragglers = Stragglers(world, perf_counter())
        self._joined, self._last_s = True, perf_counter()

    def _connect(self, real: dict[int, int], position: int, name: str) -> Exchange:
        self._store = self._store or FileStore(str(self._store_file), -1)
        count = self._store.add(f"{self.world.rank}/{name}/{sorted(real.values())}", 1)
        store = PrefixStore(f"{name}/{sorted(real.values())}/{count}", self._store)
        store.set_timeout(timedelta(seconds=self.world.timeout_s))
        try:
            return Exchange(store, real, position, self.world.timeout_s)
        except RuntimeError as error:
            what = f"rank {self.world.rank}'s making of a process group"
            raise self.clock.fail(lost_touch(what, error, self.world.timeout_s)) from None
