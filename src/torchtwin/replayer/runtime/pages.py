"""Taking as many fresh pages from the system in each step as the recorded step did.

glibc gives freed memory back whenever the top of its heap happens to be empty, and then faults it in again.
That is up to a fifth of a CPU step, and differs from run to run. A benchmark has to be repeatable, so the
allocator is told to keep what it has, and the recorded number of faults is made on purpose.
"""

import ctypes
import mmap
import resource
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_LARGEST_HEAP_BLOCK = 32 << 20
_MOST_PAGES_AT_ONCE = 2048


def page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


@contextmanager
def steady_allocator() -> Iterator[None]:
    library = ctypes.CDLL(None)
    if not hasattr(library, "gnu_get_libc_version"):
        yield
        return
    library.mallopt(_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
    library.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # Where glibc's own sliding thresholds end up in a process that has used large tensors.
        library.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_HEAP_BLOCK)
        library.malloc_trim(0)


class FreshPages:
    def __init__(self, count: int) -> None:
        self.count = count
        self._block = mmap.mmap(-1, _MOST_PAGES_AT_ONCE * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_NOHUGEPAGE"):
            self._block.madvise(mmap.MADV_NOHUGEPAGE)

    def touch(self) -> None:
        for done in range(0, self.count, _MOST_PAGES_AT_ONCE):
            nbytes = min(self.count - done, _MOST_PAGES_AT_ONCE) * mmap.PAGESIZE
            # Through torch, so that its threads share the faults as they do in an operator.
            torch.frombuffer(self._block, dtype=torch.uint8, count=nbytes).fill_(1)
            self._block.madvise(mmap.MADV_DONTNEED)
