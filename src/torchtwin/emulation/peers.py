"""The absent stages of a pipeline, played from their scripts as far as the real one lets them go.

Their times follow from when the real rank makes its calls, so they need no thread: each call moves them on.
"""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from torchtwin.emulation.peer_scripts import Action
from torchtwin.emulation.schedule import ScheduledTransfer
from torchtwin.emulation.settings import World
from torchtwin.errors import TorchtwinError
from torchtwin.hardware.network import Network

Channel = tuple[bool, tuple[int, ...]]
"""Whether it joins two ends, and its ranks. Its transfers are matched in order."""


@dataclass(eq=False)
class _PendingCollective:
    missing: set[int]
    ready: float = 0.0
    ended: float | None = None
    release: Callable[[float], None] | None = None


@dataclass
class _Stage:
    script: tuple[Action, ...]
    slowness: float
    clock: float
    steps: int = 0
    position: int = 0
    computed: bool = False
    collectives: dict[int, _PendingCollective] = field(default_factory=dict)


class Peers:
    """Make it at the start of a step, when the calls that the script makes only once are over."""

    def __init__(self, world: World, network: Network, now: float) -> None:
        self._world, self._network = world, network
        others = sorted(set(world.peers) - {world.rank})
        self._stages = {
            rank: _Stage(world.peers[rank], world.straggler if rank == others[-1] else 1.0, now)
            for rank in others
        }
        self._expected: dict[Channel, list[Action]] = {}
        for action in world.peers[world.rank]:
            if action.ranks:
                self._expected.setdefault(_channel(action.kind, action.ranks), []).append(action)
        self._posted = Counter[tuple[int, Channel]]()
        self._pending: dict[tuple[Channel, int], _PendingCollective] = {}
        self._free_at: dict[Channel, float] = {}
        self._random = random.Random(0)
        self._real_steps = 0
        self._pace = 1.0

    def step_began(self, computed_s: float) -> None:
        """Stages with no timings keep pace with the real one, which computed for so long in its last step."""
        own = self._world.peers[self._world.rank]
        if own[-1].relative:
            self._pace = computed_s / (sum(action.compute_s for action in own) or 1)
        self._real_steps += 1
        self._play()

    def join(
        self, scheduled: ScheduledTransfer, ranks: tuple[int, ...], nbytes: int, now: float, *, hold: bool
    ) -> bool:
        """Enter a call of the real rank, if the twin has it. With `hold`, it is ready when the peers are."""
        channel = _channel(scheduled.operation, ranks)
        expected = self._expected.get(channel, [])
        action = expected[self._posted[self._world.rank, channel] % len(expected)] if expected else None
        if action is None or action.kind != scheduled.operation:
            return False
        if action.nbytes != nbytes and channel[0]:
            raise TorchtwinError(
                f"rank {self._world.rank} makes a {action.kind} of {nbytes:,} bytes, where the --peers twin "
                f"has one of {action.nbytes:,}. Capture the twin again from this same script."
            )
        if action.nbytes != nbytes:
            return False
        collective = self._next_collective(self._world.rank, channel)

        def release(ready: float) -> None:
            if hold:
                scheduled.ready = ready

        def ended(moment: float) -> None:
            collective.ended = moment
            self._play()

        collective.release, scheduled.on_end = release, ended
        self._arrive(self._world.rank, collective, action, now)
        self._play()
        return True

    def _play(self) -> None:
        while any([self._play_stage(rank, stage) for rank, stage in self._stages.items()]):  # noqa: C419
            pass

    def _play_stage(self, rank: int, stage: _Stage) -> bool:
        """Until it has to wait for something that has no time yet. Says whether it got anywhere."""
        moved = False
        while stage.steps <= self._real_steps + 1:
            action = stage.script[stage.position]
            if not stage.computed:
                luck = max(0.0, self._random.gauss(1, self._world.jitter))
                stage.clock += action.compute_s * self._pace * stage.slowness * luck
                stage.computed = True
            if action.kind == "wait":
                ended = stage.collectives[action.awaited].ended
                if ended is None:
                    break
                stage.clock = max(stage.clock, ended)
            elif action.kind == "end":
                stage.steps += 1
            else:
                collective = self._next_collective(rank, _channel(action.kind, action.ranks))
                stage.collectives[stage.position] = collective
                self._arrive(rank, collective, action, stage.clock)
            stage.position, stage.computed, moved = (stage.position + 1) % len(stage.script), False, True
        return moved

    def _next_collective(self, rank: int, channel: Channel) -> _PendingCollective:
        key = (channel, self._posted[rank, channel])
        self._posted[rank, channel] += 1
        if key not in self._pending:
            # Members outside this pipeline do the same work as one inside it, and so come at the same time.
            self._pending[key] = _PendingCollective(set(channel[1]) & set(self._world.peers))
        collective = self._pending[key]
        if collective.missing == {rank}:
            del self._pending[key]
        return collective

    def _arrive(self, rank: int, collective: _PendingCollective, action: Action, moment: float) -> None:
        collective.missing.discard(rank)
        collective.ready = max(collective.ready, moment)
        if collective.missing:
            return
        if collective.release:
            collective.release(collective.ready)
            return
        channel = _channel(action.kind, action.ranks)
        layout = self._world.cluster.layout(action.ranks, self._world.size)
        transfer = self._network.transfer(action.kind, action.nbytes, layout)
        start = max(collective.ready, self._free_at.get(channel, 0.0))
        collective.ended = self._free_at[channel] = start + transfer.steady_s


def _channel(kind: str, ranks: tuple[int, ...]) -> Channel:
    return kind in ("send", "recv"), ranks
