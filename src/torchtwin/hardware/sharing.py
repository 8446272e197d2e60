"""Transfers that are under way together, and slow each other where they need the same link."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)

_INSTANT = 1e-10


@dataclass(slots=True)
class _Flow:
    left: float
    """The seconds that it would still need alone."""
    use: dict[Hashable, float]
    """The share of each link that it fills when alone."""
    speed: float = 1.0


class SharedLinks(Generic[Key]):
    """A fluid model: a link that is asked for more than it has slows all its transfers alike.

    Time only moves forward. Call `advance` up to the moment at which a transfer begins, and then `start`.
    """

    def __init__(self, bursts: Mapping[Hashable, float] | None = None, now: float = 0.0) -> None:
        """`bursts` gives the seconds of transfer that each rate-limited link saves up while it is idle."""
        self.now = now
        self._bursts = dict(bursts or {})
        self._saved = dict(self._bursts)
        self._flows: dict[Key, _Flow] = {}

    def __len__(self) -> int:
        return len(self._flows)

    def start(self, key: Key, seconds: float, busy: Mapping[Hashable, float]) -> float:
        """Begin a transfer that fills each link for `busy[link]` seconds. Returns its time alone."""
        needed = {}
        for link, busy_s in busy.items():
            if credit := min(busy_s, self._saved.get(link, 0.0)):
                self._saved[link] -= credit
            if busy_s > credit:
                needed[link] = busy_s - credit
        seconds = max((seconds, *needed.values()))
        self._flows[key] = _Flow(seconds, {link: busy_s / seconds for link, busy_s in needed.items()})
        self._share()
        return seconds

    def next_end(self) -> float:
        """When the first of the transfers ends, unless another begins before."""
        return self.now + min((flow.left / flow.speed for flow in self._flows.values()), default=math.inf)

    def advance(self, until: float) -> list[tuple[Key, float]]:
        """Move time on, and give the transfers that ended with the moment of each."""
        ended: list[tuple[Key, float]] = []
        while self._flows and (end := self.next_end()) <= until:
            self._pass(min(flow.left / flow.speed for flow in self._flows.values()))
            for key in [key for key, flow in self._flows.items() if flow.left <= _INSTANT]:
                del self._flows[key]
                ended.append((key, end))
            self._share()
        if self.now < until < math.inf:
            self._pass(until - self.now)
        return ended

    def _pass(self, seconds: float) -> None:
        self.now += seconds
        for flow in self._flows.values():
            flow.left -= seconds * flow.speed
        for link, most in self._bursts.items():
            idle = 1 - sum(flow.use.get(link, 0.0) * flow.speed for flow in self._flows.values())
            self._saved[link] = min(most, self._saved[link] + max(idle, 0.0) * seconds)

    def _share(self) -> None:
        asked: dict[Hashable, float] = {}
        for flow in self._flows.values():
            for link, use in flow.use.items():
                asked[link] = asked.get(link, 0.0) + use
        for flow in self._flows.values():
            flow.speed = 1 / max((1.0, *(asked[link] for link in flow.use)))
