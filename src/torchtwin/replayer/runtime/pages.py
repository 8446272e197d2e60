"""Taking as many fresh pages from the system in each step as the job does on average.

glibc gives freed memory back whenever the top of its heap happens to be empty, and then faults it in again.
That is up to a fifth of a CPU step, and differs from run to run. A benchmark has to be repeatable, so the
allocator is told to keep what it has, and the usual number of faults is brought about on purpose.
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
_PAGES_IN_A_PIECE = 128
_MOST_PAGES_DROPPED = 1 << 18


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
    """Call `before_step` and `after_step`. A step then takes `count` faults, as far as possible in its operators."""

    def __init__(self) -> None:
        self.count = self.unavoidable = self._due = 0
        self._block = mmap.mmap(-1, _MOST_PAGES_AT_ONCE * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_NOHUGEPAGE"):
            self._block.madvise(mmap.MADV_NOHUGEPAGE)
        self._libc = ctypes.CDLL(None)
        self._libc.malloc.restype = ctypes.c_void_p
        self._libc.free.argtypes = [ctypes.c_void_p]
        self._libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

    def before_step(self) -> None:
        """Give the system some pages of the free heap, which the step is about to use."""
        if not self.count:
            return
        self._due, nbytes = page_faults() + self.count, _PAGES_IN_A_PIECE * mmap.PAGESIZE
        wanted = min(self.count - self.unavoidable, _MOST_PAGES_DROPPED) // _PAGES_IN_A_PIECE
        pieces = [piece for _ in range(wanted) if (piece := self._libc.malloc(nbytes + mmap.PAGESIZE))]
        for piece in pieces:
            self._libc.madvise(piece + -piece % mmap.PAGESIZE, nbytes, mmap.MADV_DONTNEED)
        for piece in pieces:
            self._libc.free(piece)

    def after_step(self) -> None:
        """Take the faults that are still due."""
        if self.count:
            self.touch(self._due - page_faults())

    def touch(self, count: int) -> None:
        for done in range(0, count, _MOST_PAGES_AT_ONCE):
            nbytes = min(count - done, _MOST_PAGES_AT_ONCE) * mmap.PAGESIZE
            pages = torch.frombuffer(self._block, dtype=torch.uint8, count=nbytes).view(-1, mmap.PAGESIZE)
            pages[:, :64].fill_(1)  # Through torch, so that its threads share the faults as in an operator.
            self._block.madvise(mmap.MADV_DONTNEED)
