"""Running a job's requests through the allocator, from its first step until it reserves no more."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from torchtwin.estimator.allocator import SMALL_BYTES, Block, CachingAllocator, rounded
from torchtwin.twin import Ints, Mask
from torchtwin.twin.allocator_settings import AllocatorSettings

NEVER = 1 << 60
"""For `Requests.freed`: it is made in the first step, or before it, and stays."""
EMPTY_CACHE = 0
"""As a request's size: the script empties the cache there."""

_MOST_STEPS, _MOST_EVENTS = 8, 400_000
"""Two steps are always run. More are, while they add to the cache and stay within these."""
_MOST_SMALL, _LIKE_PASSES = 20_000, 3
_MALLOC, _ONCE, _RETIRE, _FREE = range(4)


class Requests(NamedTuple):
    """What a step asks of the allocator. Positions are ops, and from `ops` on those of the next step."""

    nbytes: Ints
    pool: Ints
    """Its stream, or its CUDA graph."""
    born: Ints
    """-1 before the first op."""
    freed: Ints
    """The last op that it lives through."""
    reusable: Ints
    """The op after which it can be handed out again: later than `freed` if another stream still uses it."""
    ops: int
    passes: tuple[int, ...] = ()
    """The ops at which a micro-batch begins, after the first."""

    def only(self, chosen: Mask) -> "Requests":
        nbytes, pool, born, freed, reusable = (column[chosen] for column in self[:5])
        return Requests(nbytes, pool, born, freed, reusable, self.ops, self.passes)

    def live_bytes(self) -> Ints:
        """During each op of a step that follows one like it."""
        stays, change = self.freed == NEVER, np.zeros(2 * self.ops + 1, np.int64)
        np.add.at(change, np.maximum(self.born[~stays], 0), self.nbytes[~stays])
        np.subtract.at(change, self.freed[~stays] + 1, self.nbytes[~stays])
        live = np.cumsum(change[:-1])
        return np.asarray(live[: self.ops] + live[self.ops :] + self.nbytes[stays].sum())


class Reservation(NamedTuple):
    peak_bytes: int
    """If it does not fit, what it would reserve with no limit."""
    fits: bool
    retries: int
    """How often the last step had to empty the cache and ask again."""
    stranded_bytes: int
    """Free between two steps, and in segments that cannot be given back."""


def reserve(requests: Requests, settings: AllocatorSettings, limit_bytes: int) -> Reservation:
    events = _events_of(requests, settings)
    unlimited = _run(events, math.inf)
    if unlimited.peak_bytes <= limit_bytes:
        return unlimited
    if requests.live_bytes().max() <= limit_bytes and (limited := _run(events, limit_bytes)).fits:
        return limited
    return unlimited._replace(fits=False)


def fits_within(requests: Requests, settings: AllocatorSettings, limit_bytes: int) -> bool:
    return _run(_events_of(requests, settings), limit_bytes).fits


@dataclass(frozen=True)
class _Events:
    """Of one step. Equal for targets that run it alike, which then share a run."""

    packed: bytes
    slots: int
    apart_bytes: int
    """Of small blocks that are too many to follow one by one."""
    settings: AllocatorSettings

    @cached_property
    def columns(self) -> list[list[int]]:
        """Kinds, slots, sizes and pools. A request's block of the step before is `slots` further on."""
        return list(np.frombuffer(self.packed, np.int64).reshape(4, -1).tolist())


def _events_of(requests: Requests, settings: AllocatorSettings) -> _Events:
    ops, apart = requests.ops, 0
    requests = requests._replace(nbytes=rounded(requests.nbytes, settings))
    small = (requests.nbytes > EMPTY_CACHE) & (requests.nbytes <= SMALL_BYTES)
    if small.sum() > _MOST_SMALL:
        apart = int(requests.only(small).live_bytes().max())
        apart += -apart % (2 * SMALL_BYTES)
        requests = requests.only(~small)
    sizes, pool, born, freed, reusable = requests.only(~_in_repeated_passes(requests))[:5]
    slots, goes = np.arange(len(sizes)), (freed != NEVER) & (sizes != EMPTY_CACHE)
    parts = [(2 * born, np.where(freed == NEVER, _ONCE, _MALLOC), slots)]
    for kind, after, chosen in ((_RETIRE, freed, goes & (reusable > freed)), (_FREE, reusable, goes)):
        slot = slots[chosen] + len(sizes) * (after[chosen] >= ops)
        parts.append((2 * (after[chosen] % ops) + 1, np.full(len(slot), kind), slot))
    moment, kinds, slot = (np.concatenate(column) for column in zip(*parts, strict=True))
    table = np.stack([kinds, slot, np.tile(sizes, 2)[slot], np.tile(pool, 2)[slot]])
    packed = table[:, np.argsort(moment, kind="stable")].astype(np.int64).tobytes()
    return _Events(packed, len(sizes), apart, settings)


def _in_repeated_passes(requests: Requests) -> Mask:
    """What comes and goes within a micro-batch adds nothing to the cache once a few like it have run."""
    found, seen = np.zeros(len(requests.born), bool), Counter[bytes]()
    if len(requests.passes) > _LIKE_PASSES:
        first, last = np.searchsorted(requests.passes, (requests.born, requests.reusable), "right")
        within = np.flatnonzero((first == last) & (requests.freed < requests.ops))
        within = within[np.argsort(first[within], kind="stable")]
        # The last ones stay, as what has piled up by then may set the peak.
        for own in np.split(within, np.flatnonzero(np.diff(first[within])) + 1)[:-2]:
            seen[sizes := requests.nbytes[own].tobytes()] += 1
            found[own] = seen[sizes] > _LIKE_PASSES
    return found


@lru_cache(maxsize=4)
def _run(events: _Events, limit_bytes: float) -> Reservation:
    allocator = CachingAllocator(events.settings, limit_bytes - events.apart_bytes)
    slots, before, retries = events.slots, 0, 0
    blocks: list[Block | None] = [None] * slots
    retired: set[int] = set()
    malloc, free = allocator.malloc, allocator.free

    def empty_cache() -> None:
        """It waits for the other streams first."""
        while retired:
            if block := blocks[slot := retired.pop()]:
                free(block)
                blocks[slot] = None
        allocator.empty_cache()

    for step in range(_MOST_STEPS):
        blocks, retired, retries = [None] * slots + blocks[:slots], {slot + slots for slot in retired}, 0
        for kind, slot, size, pool in zip(*events.columns, strict=True):
            if kind == _FREE:
                if block := blocks[slot]:
                    free(block)
                retired.discard(slot)
            elif kind == _RETIRE:
                retired.add(slot)
            elif size == EMPTY_CACHE:
                empty_cache()
            elif kind == _MALLOC or not step:
                if not (block := malloc(size, pool)):
                    empty_cache()
                    retries += 1
                    if not (block := malloc(size, pool)):
                        return Reservation(allocator.peak_bytes, False, retries, 0)
                blocks[slot] = block
        is_steady = allocator.peak_bytes == before and not (retries and step < 3)
        if step and (is_steady or (step + 2) * len(events.columns[0]) > _MOST_EVENTS):
            break
        before = allocator.peak_bytes
    empty_cache()
    return Reservation(allocator.peak_bytes + events.apart_bytes, True, retries, allocator.cached_bytes)
