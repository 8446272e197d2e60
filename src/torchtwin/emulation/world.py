"""Making this process one rank of a cluster. Plain torch.distributed calls are then emulated."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import takewhile
from pathlib import Path
from time import perf_counter, sleep

import torch
import torch.distributed as dist

from torchtwin.agent.patches import Patches
from torchtwin.agent.torch_hooks import gpu_in_use
from torchtwin.emulation import cores, objects, torch_private
from torchtwin.emulation.communicator import Communicator, lost_touch
from torchtwin.emulation.device_clock import DeviceClock, DeviceLap
from torchtwin.emulation.exchange import Exchange
from torchtwin.emulation.group import EmulatedGroup
from torchtwin.emulation.host_clock import Flight, HostClock
from torchtwin.emulation.laggards import Laggards
from torchtwin.emulation.ledger import Ledger
from torchtwin.emulation.peers import Peers
from torchtwin.emulation.settings import Split, World
from torchtwin.emulation.stages import answer_for_absent_stages
from torchtwin.emulation.torch_private import FileStore, PrefixStore, Store
from torchtwin.emulation.work import EmulatedWork
from torchtwin.errors import TorchtwinError
from torchtwin.hardware.network import Network
from torchtwin.ops import TensorSpec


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


@dataclass(frozen=True)
class Lap:
    """The time between two calls of `Emulation.lap`. A GPU may not have reached its end yet."""

    begin_s: float
    end_s: float
    ledger: Ledger
    on_device: DeviceLap | None

    def is_over(self) -> bool:
        return self.on_device is None or self.on_device.is_over()

    def split(self) -> Split:
        """It waits for the GPU."""
        if self.on_device is None:
            return self.ledger.split(self.begin_s, self.end_s)
        while not self.is_over():
            sleep(1e-4)
        return self.on_device.split(self.ledger)


class Emulation:
    """From now until `close`, the process groups that this process makes are emulated."""

    def __init__(
        self,
        world: World,
        on_failure: Callable[[TorchtwinError], None] | None = None,
        on_joining: Callable[[], None] | None = None,
        store_file: Path | None = None,
    ) -> None:
        """Several real ranks find each other through `store_file`."""
        self._store_file = store_file
        self.world, self.network = world, Network(world.cluster)
        self.clock = HostClock(world.cluster, on_failure)
        self.notes: dict[str, None] = {}
        self._joined, self._on_joining = False, on_joining
        self.peers: Peers | None = None
        self._computed_s = 0.0
        self.laggards: Laggards | None = None
        self._has_slow_ranks = world.straggler > 1 or world.jitter > 0
        self._times_on_device = not (world.real_ranks and self._has_slow_ranks)
        self._real_ranks = world.real_ranks or (world.rank,)
        self._device_clock: DeviceClock | None = None
        self._store: Store | None = None
        self._backward, self._awaited = -1, list[Flight]()
        self._last_s = perf_counter()
        self._patches = patches = Patches()
        torch_private.replace_groups(patches, self._make_group, world.rank, world.size)
        objects.stand_in_for_sources(patches, self._real_ranks, self.note)
        objects.skip_sharded_checkpoints(patches, self.note)
        answer_for_absent_stages(patches, lambda rank: rank not in self._real_ranks, self._inputs_from)
        for owner in (EmulatedGroup, EmulatedWork):
            for method in filter(inspect.isfunction, vars(owner).values()):
                torch_private.hide_from_compiler(method)

    def lap(self) -> Lap:
        """End a step and begin the next."""
        on_device = self._device_clock.lap() if self._device_clock else None
        if on_device is None and (gpu := gpu_in_use()) is not None:
            torch.cuda.synchronize(gpu)
        begin_s, self._last_s = self._last_s, perf_counter()
        lap = Lap(begin_s, self._last_s, self.clock.take_ledger(self._last_s), on_device)
        if self.world.peers:
            split = lap.split()
            self._computed_s = split.total - split.exposed
        return lap

    def play_peers(self) -> None:
        """Call it at the start of each step, once the script's own start is over."""
        if len(self.world.peers) > 1:
            with self.clock.changed:
                self.peers = self.peers or Peers(self.world, self.network, perf_counter())
                self.peers.step_began(self._computed_s)

    def note(self, text: str) -> None:
        self.notes[text] = None

    def close(self) -> None:
        self.clock.close()
        self._patches.close()

    def device_clock(self, device: int) -> DeviceClock | None:
        """None where the host must time that GPU's collectives."""
        if self._device_clock is None and self._times_on_device:
            # In a pipeline it is the other stages that are slow.
            laggards = self.laggards if self._has_slow_ranks and not self.world.peers else None
            try:
                self._device_clock = DeviceClock(device, self._once_after_backward, laggards)
            except OSError as error:
                self._times_on_device = False
                self.note(f"the host timed the GPU's collectives, which loses some overlap ({error}).")
            else:
                self._patches.callback(self._device_clock.close)
                self.laggards = None
        return self._device_clock if self._device_clock and self._device_clock.device == device else None

    def waited(self, began: float, resumed: float, transfer_ended: float) -> None:
        self.clock.ledger.stalls.append((began, resumed))
        if self.laggards:
            self.laggards.waited(began, transfer_ended)

    def expect_wait_after_backward(self, flight: Flight) -> None:
        if torch_private.backward_pass() < 0:
            return
        self._awaited.append(flight)
        began: list[float] = []

        def account() -> None:
            flights, self._awaited = self._awaited, []
            ended = max((flight.done_at for flight in flights), default=0.0)
            self.waited(began[0], max(began[0], ended), ended)

        self._once_after_backward(lambda: began.append(perf_counter()), account)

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

    def _once_after_backward(self, first: Callable[[], None], last: Callable[[], None]) -> None:
        if self._backward != torch_private.backward_pass():
            self._backward = torch_private.backward_pass()
            torch_private.around_end_of_backward(first, last)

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
            self.laggards = Laggards(world, perf_counter())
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
