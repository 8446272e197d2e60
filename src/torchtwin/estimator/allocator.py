"""PyTorch's CUDA caching allocator: which block a request gets, and what is reserved from the driver for it.

The model follows PyTorch's: sizes are rounded to 512 bytes, requests up to 1 MiB share segments of 2 MiB and those
under 10 MiB segments of 20 MiB, the smallest free block that is large enough is split, and neighbours join when
they are freed. It starts empty, takes the weights, makes the optimizer's state during the first step, and runs
steps until it reserves no more.
"""

import math
from bisect import bisect_left, insort
from collections import defaultdict

import numpy as np

from torchtwin.twin import Ints
from torchtwin.twin.allocator_settings import AllocatorSettings

MIB = 1 << 20
SMALL_BYTES = MIB
"""Requests up to this size have pools of their own."""
_GRAIN, _PAGE = 512, 2 * MIB
_OWN_SEGMENT_FROM = 10 * MIB
_ADDRESS_BITS = 80
_ADDRESS_MASK = (1 << _ADDRESS_BITS) - 1
_RANGE_BYTES = 1 << 64


class _Pool:
    """The free blocks of one stream and one size class. Segments never touch, so neighbours share a segment."""

    __slots__ = ("by_size", "segments", "size_at", "start_before", "unmapped")

    def __init__(self) -> None:
        self.by_size: list[int] = []
        """Each block's size and then its address, as one number."""
        self.size_at: dict[int, int] = {}
        self.start_before: dict[int, int] = {}
        self.segments: dict[int, int] = {}
        self.unmapped: dict[int, int] = {0: _RANGE_BYTES}
        """Of its expandable segment."""

    def add(self, address: int, size: int) -> None:
        """Joined to the free blocks on either side."""
        size_at, start_before, by_size, end = self.size_at, self.start_before, self.by_size, address + size
        if after := size_at.pop(end, 0):
            del start_before[end + after], by_size[bisect_left(by_size, after << _ADDRESS_BITS | end)]
            end += after
        if (start := start_before.pop(address, None)) is not None:
            del by_size[bisect_left(by_size, address - start << _ADDRESS_BITS | start)]
            address = start
        size_at[address], start_before[end] = end - address, address
        insort(by_size, end - address << _ADDRESS_BITS | address)

    def take(self, address: int) -> int:
        size = self.size_at.pop(address)
        del self.start_before[address + size]
        del self.by_size[bisect_left(self.by_size, size << _ADDRESS_BITS | address)]
        return size


Block = tuple[_Pool, int, int]
"""With its address and its size."""


def rounded(nbytes: Ints, settings: AllocatorSettings) -> Ints:
    """The sizes that the allocator looks for."""
    grain = np.full(len(nbytes), _GRAIN, np.int64)
    if table := settings.roundup_power2_divisions:
        power = np.log2(np.maximum(nbytes, 1)).astype(np.int64)
        divisions = np.array(table, np.int64)[np.clip(power - 20, 0, len(table) - 1)]
        divides = (divisions > 1) & (nbytes > _GRAIN * divisions)
        grain[divides] = (1 << power[divides]) // divisions[divides]
    return np.asarray(-(-nbytes // grain) * grain)


class CachingAllocator:
    def __init__(self, settings: AllocatorSettings, limit_bytes: float = math.inf) -> None:
        self.reserved_bytes = self.peak_bytes = 0
        self._limit, self._expands = limit_bytes, settings.expandable_segments
        self._max_split = (settings.max_split_size_mb or math.inf) * MIB
        self._max_rounding = settings.max_non_split_rounding_mb * MIB
        self._large_segment = settings.large_segment_size_mb * MIB
        self._pools = defaultdict[int, _Pool](_Pool), defaultdict[int, _Pool](_Pool)
        self._lowest = 1 << (_ADDRESS_BITS - 1)

    def malloc(self, size: int, stream: int) -> Block | None:
        """`size` is `rounded`. None if the driver has no room for it."""
        is_small = size <= SMALL_BYTES
        pool = self._pools[is_small][stream]
        address = self._best_fit(pool, size)
        if address is None:
            address = (self._map if self._expands else self._new_segment)(pool, size)
            if address is None:
                return None
        spare = pool.take(address) - size
        if spare >= _GRAIN if is_small or self._expands else spare > SMALL_BYTES and size < self._max_split:
            pool.add(address + size, spare)
            return pool, address, size
        return pool, address, size + spare

    @staticmethod
    def free(block: Block) -> None:
        pool, address, size = block
        pool.add(address, size)

    def empty_cache(self) -> None:
        """Only a segment that is wholly free can go back to the driver, or a free page of an expandable one."""
        for pools, page in zip(self._pools, (self._large_segment, _PAGE), strict=True):
            for pool in pools.values():
                for address, size in list(pool.size_at.items()):
                    if self._expands:
                        self._unmap(pool, address, size, page)
                    elif pool.segments.get(address) == size:
                        del pool.segments[address]
                        self.reserved_bytes -= pool.take(address)

    @property
    def cached_bytes(self) -> int:
        return sum(sum(pool.size_at.values()) for pools in self._pools for pool in pools.values())

    def _best_fit(self, pool: _Pool, size: int) -> int | None:
        blocks = pool.by_size
        at = bisect_left(blocks, size << _ADDRESS_BITS)
        if at == len(blocks):
            return None
        # A block that can grow counts with all that it can grow to.
        while self._expands and at + 1 < len(blocks) and _reach(pool, at + 1) < _reach(pool, at):
            at += 1
        too_large = self._max_split if size < self._max_split else size + self._max_rounding
        return None if blocks[at] >> _ADDRESS_BITS >= too_large else blocks[at] & _ADDRESS_MASK

    def _new_segment(self, pool: _Pool, size: int) -> int | None:
        size = self._large_segment if SMALL_BYTES < size < _OWN_SEGMENT_FROM else -(-size // _PAGE) * _PAGE
        if not self._reserve(size):
            return None
        self._lowest -= size + _PAGE  # The driver hands out addresses from the top down.
        pool.segments[self._lowest] = size
        pool.add(self._lowest, size)
        return self._lowest

    def _map(self, pool: _Pool, size: int) -> int | None:
        """Pages at the lowest place where free and unmapped memory together have room."""
        page = _PAGE if size <= SMALL_BYTES else self._large_segment
        for hole in sorted(pool.unmapped):
            start = end = pool.start_before.get(hole, hole)
            pages = []
            while (lacking := start + size - end) > 0 and (end in pool.size_at or end in pool.unmapped):
                if end in pool.unmapped:
                    pages.append((end, min(pool.unmapped[end], -(-lacking // page) * page)))
                end += pool.size_at.get(end) or pages[-1][1]
            if lacking <= 0:
                break
        if not self._reserve(sum(length for _, length in pages)):
            return None
        for address, length in pages:
            if rest := pool.unmapped.pop(address) - length:
                pool.unmapped[address + length] = rest
            pool.add(address, length)
        return start

    def _unmap(self, pool: _Pool, address: int, size: int, page: int) -> None:
        first, end = -(-address // page) * page, (address + size) // page * page
        if first < end:
            pool.take(address)
            for start, stop in ((address, first), (end, address + size)):
                if start < stop:
                    pool.add(start, stop - start)
            pool.unmapped[first] = end - first + pool.unmapped.pop(end, 0)
            self.reserved_bytes -= end - first

    def _reserve(self, size: int) -> bool:
        if self.reserved_bytes + size > self._limit:
            return False
        self.reserved_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.reserved_bytes)
        return True


def _reach(pool: _Pool, at: int) -> int:
    size, address = pool.by_size[at] >> _ADDRESS_BITS, pool.by_size[at] & _ADDRESS_MASK
    return size + pool.unmapped.get(address + size, 0)
