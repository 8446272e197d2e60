"""What was measured of one step on one rank. Times are microseconds from the start of the step."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from torchtwin.twin.builder import Interned
from torchtwin.twin.columns import Floats, Ints
from torchtwin.twin.spans import union

ROUNDING_US = 2.0
"""Older traces round both a start and a duration to a microsecond."""
HANDOVER_US = 50.0
"""A stream that waits for another goes on within this of the awaited kernel's end."""


def trimmed_mean(times: Iterable[float]) -> float:
    """Without the highest and lowest tenth. Step times often have two modes, between which a median jumps."""
    ordered = np.sort(list(times))
    dropped = round(len(ordered) / 10 + 0.25)
    return float(ordered[dropped : len(ordered) - dropped].mean())


@dataclass(frozen=True, eq=False)
class HostTimes:
    """One entry for each op that the program runs. NaN where an op was not timed."""

    start_us: Floats
    duration_us: Floats
    """Inside the operator. On a CPU that is its work; on a GPU, its launch."""
    gap_us: Floats
    """The script's own work since the op before, on any thread, with the profiler's overhead taken out."""
    tail_us: float = 0.0
    """The same, after the last op."""


class Loading(Struct, frozen=True, omit_defaults=True):
    """What it takes to prepare a step's batches, on a host with a core for each worker."""

    workers_us: float = 0.0
    """What the workers need for a step's batches, side by side. No step in a long run can be shorter."""
    workers: int = 0
    waited_us: float = 0.0
    """The part of the host's gaps that was spent waiting for them."""
    stalls: tuple[tuple[int, float], ...] = ()
    """Work of the script's own that the host's times lack: the ops that it comes before, and its length."""


class KernelKind(IntEnum):
    COMPUTE = 0
    COMMUNICATION = 1
    COPY = 2
    MEMSET = 3


class Kernel(NamedTuple):
    name: str
    kind: KernelKind
    op: int
    """The op that launched it, or NONE."""
    stream: int
    start_us: float
    duration_us: float


@dataclass(frozen=True, eq=False)
class Kernels:
    """Work on the device, as columns of `Kernel`."""

    names: tuple[str, ...]
    name: Ints
    kind: Ints
    op: Ints
    stream: Ints
    start_us: Floats
    duration_us: Floats
    launches: Floats | None = None
    """Of a trace, three rows: when the call that launched each began and returned, and when an event was
    recorded that some stream was made to wait for just before that call. NaN where there is none."""

    @classmethod
    def of(cls, kernels: Iterable[Kernel] = ()) -> "Kernels":
        names = Interned[str]()
        rows = np.array([(names.number(kernel.name), *kernel[1:]) for kernel in kernels]).reshape(-1, 6)
        name, kind, op, stream = rows[:, :4].astype(np.int64).T
        start_us, duration_us = rows[:, 4:].astype(np.float64).T
        return cls(tuple(names.values), name, kind, op, stream, start_us, duration_us)

    def __len__(self) -> int:
        return len(self.name)

    def __getitem__(self, index: int) -> Kernel:
        return Kernel(
            self.names[self.name[index]],
            KernelKind(self.kind[index]),
            int(self.op[index]),
            int(self.stream[index]),
            float(self.start_us[index]),
            float(self.duration_us[index]),
        )

    @property
    def launched(self) -> int:
        """How many are kernels proper, and not copies or memsets."""
        return int((self.kind <= KernelKind.COMMUNICATION).sum())

    @property
    def end_us(self) -> Floats:
        return self.start_us + self.duration_us

    @property
    def busy_us(self) -> float:
        """While any of them ran. Streams overlap, so this is less than the sum."""
        starts, stops = union(self.start_us, self.end_us)
        return float((stops - starts).sum())

    @property
    def columns(self) -> tuple[np.ndarray, ...]:
        return self.name, self.kind, self.op, self.stream, self.start_us, self.duration_us

    def take(self, rows: Ints) -> "Kernels":
        name, kind, op, stream, start_us, duration_us = (column[rows] for column in self.columns)
        launches = None if self.launches is None else self.launches[:, rows]
        return Kernels(self.names, name, kind, op, stream, start_us, duration_us, launches)


NO_KERNELS = Kernels.of()


class Traced(Struct, frozen=True, omit_defaults=True):
    """What a trace of a device shows of a step, beside its ops and kernels."""

    host_end_us: float
    backlog_us: float = 0.0
    """Until then, the device was busy with work from before the step."""
    lost: tuple[tuple[int, float], ...] = ()
    """The op, or NONE, and the time of each launch whose kernel the profiler lost."""
    holes: tuple[tuple[int, float], ...] = ()
    """Where it lost kernels of a CUDA graph: the kernel that came next, and for how long they ran."""
    devices: tuple[int, ...] = ()
    """If the process used several: the device of each stream, numbered from 0."""

    @property
    def is_complete(self) -> bool:
        return not (self.lost or self.holes)


class UnseenWork(Struct, frozen=True):
    """Host work that the profiler saw and no op stands for. On a device, that is a kernel with no op."""

    name: str
    count: int
    time_us: float
