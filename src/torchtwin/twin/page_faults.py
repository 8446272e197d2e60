"""How many fresh pages a CPU step takes from the system, on average over runs.

glibc gives memory back whenever the top of its heap is empty, and faults it in again. Small objects that happen
to lie between tensors stop that, so one run of a script takes no faults and the next 9,000 a step, a fifth of
its time. One run's count is thus luck. The step's allocations go through a model of the heap instead, under a
fixed set of lucks. Its two constants are fitted to fresh runs of twelve scripts in benchmarks/fidelity.
"""

import heapq
import random
from bisect import bisect_left, insort

import numpy as np

from torchtwin.twin.liveness import Lifetimes, main_device
from torchtwin.twin.model import Environment, Step

PAGE_BYTES = 4096

_ALWAYS_FRESH_BYTES = 32 << 20
"""glibc maps a larger block by itself, and unmaps it when it is freed."""
_TOP_PAD_BYTES = 128 << 10
_SMALL_OBJECT_BYTES = 64
_CHANCES = np.geomspace(0.05, 1, 24).tolist()
"""That a freed tensor leaves a small object behind, in each luck."""
_LIFE_STEPS = 0.3
"""Of such an object when every tensor leaves one. Rarer ones live longer."""
_SETTLING_STEPS, _COUNTED_STEPS = 10, 20
_MOST_BLOCKS, _MOST_EVENTS = 5000, 400_000


def usual_page_faults(step: Step, environment: Environment, lives: Lifetimes) -> int:
    if main_device(step.program) != "cpu":
        return 0
    if environment.own_malloc:
        return step.page_faults or 0
    made = (lives.born >= 0) & (lives.nbytes >= PAGE_BYTES)
    always = made & (lives.nbytes >= _ALWAYS_FRESH_BYTES)
    rows = np.flatnonzero(made & ~always)
    rows = np.sort(rows[np.argsort(-lives.nbytes[rows], kind="stable")[:_MOST_BLOCKS]])
    moments = np.concatenate((2 * lives.born[rows], 2 * (lives.freed[rows] % max(lives.ops, 1)) + 1))
    sizes = np.concatenate((lives.nbytes[rows] + _SMALL_OBJECT_BYTES, np.zeros(len(rows), np.int64)))
    order = np.argsort(moments, kind="stable")
    events = list(zip(np.tile(rows, 2)[order].tolist(), sizes[order].tolist(), strict=True))
    fresh_bytes = float(lives.nbytes[always].sum())
    if events:
        # A long step averages over luck by itself.
        stride = -(-len(_CHANCES) * len(events) * (_SETTLING_STEPS + _COUNTED_STEPS) // _MOST_EVENTS)
        chances = _CHANCES[stride // 2 :: stride]
        fresh_bytes += sum(_fresh_bytes(events, chance) for chance in chances) / len(chances)
    return round(fresh_bytes / PAGE_BYTES)


def _fresh_bytes(events: list[tuple[int, int]], chance: float) -> float:
    """In a step, under one luck. An event is a storage and its size, or 0 where it is freed."""
    draw, heap = random.Random(chance), _Heap(2 * max(_TOP_PAD_BYTES, *(nbytes for _, nbytes in events)))
    blocks: dict[int, tuple[int, int]] = {}
    left_behind: list[tuple[float, int]] = []
    life = _LIFE_STEPS * len(events) / chance**0.5
    for step in range(_SETTLING_STEPS + _COUNTED_STEPS):
        heap.grown *= step != _SETTLING_STEPS
        for now, (storage, nbytes) in enumerate(events, step * len(events)):
            while left_behind and left_behind[0][0] < now:
                heap.free(heapq.heappop(left_behind)[1], _SMALL_OBJECT_BYTES)
            old = blocks.pop(storage, None)
            if nbytes:
                blocks[storage] = heap.allocate(nbytes), nbytes
            if old:
                start, size = old
                if draw.random() < chance:
                    size -= _SMALL_OBJECT_BYTES
                    heapq.heappush(left_behind, (now + draw.expovariate(1 / life), start + size))
                heap.free(start, size)
    return heap.grown / _COUNTED_STEPS


class _Heap:
    """Best fit, with neighbours joined. It shrinks once `trim_bytes` are free at its top."""

    def __init__(self, trim_bytes: int) -> None:
        self.grown = self._top = self._resident = 0
        self._trim_bytes = trim_bytes
        self._holes: list[tuple[int, int]] = []
        self._size_at: dict[int, int] = {}
        self._start_before: dict[int, int] = {}

    def allocate(self, nbytes: int) -> int:
        if (best := bisect_left(self._holes, (nbytes, 0))) == len(self._holes):
            self._top += nbytes
            self.grown += max(self._top - self._resident, 0)
            self._resident = max(self._resident, self._top)
            return self._top - nbytes
        start = self._holes[best][1]
        if rest := self._take(start) - nbytes:
            self._add(start + nbytes, rest)
        return start

    def free(self, start: int, nbytes: int) -> None:
        if start in self._start_before:
            start = self._start_before[start]
            nbytes += self._take(start)
        if start + nbytes in self._size_at:
            nbytes += self._take(start + nbytes)
        if start + nbytes < self._top:
            self._add(start, nbytes)
            return
        self._top = start
        if self._resident - start >= self._trim_bytes:
            self._resident = start + _TOP_PAD_BYTES

    def _add(self, start: int, nbytes: int) -> None:
        self._size_at[start], self._start_before[start + nbytes] = nbytes, start
        insort(self._holes, (nbytes, start))

    def _take(self, start: int) -> int:
        nbytes = self._size_at.pop(start)
        del self._start_before[start + nbytes], self._holes[bisect_left(self._holes, (nbytes, start))]
        return nbytes
