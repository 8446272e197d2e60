"""Keeping the time of one real rank: its host's and its GPU's transfers, its waits, and the absent ranks' pace."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter, sleep

import torch

from torchtwin.agent.torch_hooks import gpu_in_use
from torchtwin.emulation.device_clock import DeviceClock, DeviceStep
from torchtwin.emulation.host_clock import HostClock, PendingTransfer
from torchtwin.emulation.peers import Peers
from torchtwin.emulation.settings import Split, World
from torchtwin.emulation.step_log import StepLog
from torchtwin.emulation.stragglers import Stragglers
from torchtwin.errors import Notice, TorchtwinError
from torchtwin.hardware.network import Network
from torchtwin.patches import Patches
from torchtwin.torch_private.autograd import around_end_of_backward, backward_pass


@dataclass(frozen=True)
class TimedStep:
    """The time between two calls of `Emulation.lap`. A GPU may not have reached its end yet."""

    begin_s: float
    end_s: float
    step_log: StepLog
    on_device: DeviceStep | None

    def is_over(self) -> bool:
        return self.on_device is None or self.on_device.is_over()

    def split(self) -> Split:
        """It waits for the GPU."""
        if self.on_device is None:
            return self.step_log.split(self.begin_s, self.end_s)
        while not self.is_over():
            sleep(1e-4)
        return self.on_device.split(self.step_log)


class RankClocks:
    def __init__(self, world: World, on_failure: Callable[[TorchtwinError], None] | None) -> None:
        self.world, self.network = world, Network(world.cluster)
        self.clock = HostClock(world.cluster, on_failure)
        self.notes: dict[Notice, None] = {}
        self.peers: Peers | None = None
        self.stragglers: Stragglers | None = None
        self._computed_s = 0.0
        self._has_slow_ranks = world.straggler > 1 or world.jitter > 0
        self._times_on_device = not (world.real_ranks and self._has_slow_ranks)
        self._device_clock: DeviceClock | None = None
        self._backward, self._awaited = -1, list[PendingTransfer]()
        self._last_s = perf_counter()
        self._patches = Patches()

    def lap(self) -> TimedStep:
        """End a step and begin the next."""
        on_device = self._device_clock.lap() if self._device_clock else None
        if on_device is None and (gpu := gpu_in_use()) is not None:
            torch.cuda.synchronize(gpu)
        begin_s, self._last_s = self._last_s, perf_counter()
        lap = TimedStep(begin_s, self._last_s, self.clock.take_step_log(self._last_s), on_device)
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

    def note(self, text: Notice) -> None:
        self.notes[text] = None

    def close(self) -> None:
        self.clock.close()
        self._patches.close()

    def device_clock(self, device: int) -> DeviceClock | None:
        """None where the host must time that GPU's collectives."""
        if self._device_clock is None and self._times_on_device:
            # In a pipeline it is the other stages that are slow.
            stragglers = self.stragglers if self._has_slow_ranks and not self.world.peers else None
            try:
                self._device_clock = DeviceClock(device, self._once_after_backward, stragglers)
            except OSError as error:
                self._times_on_device = False
                self.note(
                    Notice(
                        "host-timed",
                        f"the host timed the GPU's collectives, which loses some overlap ({error}).",
                    )
                )
            else:
                self._patches.callback(self._device_clock.close)
                self.stragglers = None
        return self._device_clock if self._device_clock and self._device_clock.device == device else None

    def waited(self, began: float, resumed: float, transfer_ended: float) -> None:
        self.clock.step_log.stalls.append((began, resumed))
        if self.stragglers:
            self.stragglers.waited(began, transfer_ended)

    def expect_wait_after_backward(self, pending: PendingTransfer) -> None:
        if backward_pass() < 0:
            return
        self._awaited.append(pending)
        began: list[float] = []

        def account() -> None:
            awaited, self._awaited = self._awaited, []
            ended = max((pending.done_at for pending in awaited), default=0.0)
            self.waited(began[0], max(began[0], ended), ended)

        self._once_after_backward(lambda: began.append(perf_counter()), account)

    def _once_after_backward(self, first: Callable[[], None], last: Callable[[], None]) -> None:
        if self._backward != backward_pass():
            self._backward = backward_pass()
            around_end_of_backward(first, last)
