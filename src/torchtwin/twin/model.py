"""The twin: ranks, each with the steps that it ran."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

import numpy as np
from msgspec import Struct

from torchtwin.errors import Notice, TorchtwinError
from torchtwin.ops import Tf32
from torchtwin.twin.allocator_settings import AllocatorSettings
from torchtwin.twin.autocast import Autocast
from torchtwin.twin.columns import Floats
from torchtwin.twin.job_memory import JobMemory
from torchtwin.twin.program import NONE, Program
from torchtwin.twin.spans import shared_lengths
from torchtwin.twin.timings import NO_KERNELS, HostTimes, KernelKind, Kernels, Loading, Traced, UnseenWork

Origin = Literal["capture", "fake", "execution_trace", "profiler_trace", "linked_traces", "chakra", "op_list"]

_TF32_KERNEL = re.compile(r"tensorop_s1688gemm|xmma_gemm\w*tf32|gemm_tf32")


class GpuAnswer(Struct, frozen=True, omit_defaults=True):
    """Something that the script or its libraries asked of the fake GPU, such as its compute capability."""

    fact: str
    value: str
    askers: tuple[str, ...] = ()
    """Libraries' modules, and the script's own files and lines."""


class FakeGpu(Struct, frozen=True, omit_defaults=True):
    """The GPU that a fake capture's script saw."""

    name: str
    answers: tuple[GpuAnswer, ...] = ()


class Environment(Struct, frozen=True, omit_defaults=True):
    """Where the twin was recorded. None where the source does not say."""

    torch_version: str | None = None
    python_version: str | None = None
    platform: str | None = None
    host: str | None = None
    command: tuple[str, ...] = ()
    cpu: str | None = None
    threads: int | None = None
    device_name: str | None = None
    device_memory_bytes: int | None = None
    switches: dict[str, bool | int | str] = {}
    """PyTorch's global settings that choose kernels, such as TF32."""
    host_unit_us: float | None = None
    """What one unit of `host_work` took here, which turns time between ops into an amount of work."""
    call_us: float | None = None
    """What calling an operator from Python took here. Only earlier releases measured it."""
    own_malloc: bool = False
    """The process had another allocator than glibc's, or had tuned that."""
    fake_gpu: FakeGpu | None = None
    allocator: AllocatorSettings = AllocatorSettings()


class Group(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """A process group. Each of its thousands of members may ask for its hash."""

    ranks: tuple[int, ...]
    """Empty where a trace does not say who belongs to it."""
    name: str = ""
    backend: str | None = None


@dataclass(frozen=True, eq=False)
class Step:
    program: Program
    step_ms: float | None = None
    """Of a capture, the median of steps that nothing was recording. Of a trace, the profiled time, until
    the device is done with the step and less any wait for the steps before."""
    host: HostTimes | None = None
    kernels: Kernels = NO_KERNELS
    unseen: tuple[UnseenWork, ...] = ()
    peak_memory_bytes: int | None = None
    """Measured, of the tensors on the step's device."""
    page_faults: int | None = None
    """Fresh pages that the process took from the system in a step of this run."""
    start_us: float | None = None
    """When it began, on a clock that the ranks of one run share as well as their hosts do."""
    loading: Loading | None = None
    traced: Traced | None = None
    job_memory: JobMemory | None = None
    autocast: Autocast | None = None

    @property
    def devices(self) -> int:
        """How many the one process ran kernels on."""
        return 1 + max(self.traced.devices if self.traced else (), default=0)

    def device_shares(self) -> Floats:
        """For each kernel, the share of its time that is the mean device's. Kernels that compute side by side
        split theirs."""
        kernels, shares = self.kernels, np.full(len(self.kernels), 1 / self.devices)
        device = np.array(self.traced.devices)[kernels.stream] if self.traced and self.traced.devices else 0
        for number in range(self.devices):
            own = (kernels.kind == KernelKind.COMPUTE) & (kernels.duration_us > 0) & (device == number)
            alone = shared_lengths(kernels.start_us[own], kernels.end_us[own]) / kernels.duration_us[own]
            shares[own] *= np.minimum(alone, 1).round(6)
        return shares

    def op_times_us(self) -> Floats | None:
        """The profiled time of each op: that of its kernels if the step ran on a device, else the host's."""
        if len(self.kernels):
            owned = self.kernels.op != NONE
            times = np.bincount(self.kernels.op[owned], self.kernels.duration_us[owned], len(self.program))
            return times.astype(np.float64)
        return None if self.host is None else np.nan_to_num(self.host.duration_us)

    def unseen_work(self) -> list[UnseenWork]:
        """Profiled work that belongs to no op, on the same footing as `op_times_us`."""
        if not len(self.kernels):
            return list(self.unseen)
        orphans = self.kernels.take(np.flatnonzero(self.kernels.op == NONE))
        counts, times = np.bincount(orphans.name), np.bincount(orphans.name, orphans.duration_us)
        return [UnseenWork(orphans.names[n], int(counts[n]), float(times[n])) for n in np.flatnonzero(counts)]


@dataclass(frozen=True, eq=False)
class Rank:
    rank: int
    steps: tuple[Step, ...]
    """At least one."""
    groups: tuple[Group, ...] = ()
    """What the group numbers in its collectives mean. Like ranks share a program and differ here."""
    outside_kernels: Kernels = NO_KERNELS
    """Those in a trace that fall in none of the steps, timed from the start of the first."""

    @property
    def typical_index(self) -> int:
        """The step that stands for the rank: of those with the commonest length, the one of median time."""
        # Where the profiler lost kernels, a whole step is better than a typical one.
        whole = [len(step.kernels) and (not step.traced or step.traced.is_complete) for step in self.steps]
        lengths = [len(step.program) for step in self.steps]
        votes = Counter(lengths)
        common = max(votes, key=lambda length: (length > 0, votes[length], length))
        alike = [index for index, length in enumerate(lengths) if length == common]
        alike = [index for index in alike if whole[index]] or alike
        return sorted(alike, key=lambda index: self.steps[index].step_ms or 0)[(len(alike) - 1) // 2]

    @property
    def typical_step(self) -> Step:
        return self.steps[self.typical_index]


@dataclass(frozen=True, eq=False)
class Twin:
    ranks: tuple[Rank, ...]
    """In ascending order. They may be only some of the job's."""
    origin: Origin
    world_size: int = 1
    environment: Environment = field(default_factory=Environment)
    dataflow_inferred: bool = False
    """The source had no tensor identities, so which op feeds which is a guess from shapes."""
    notes: tuple[Notice, ...] = ()
    """What a user should know about the recording. Every command repeats them as warnings."""

    def rank(self, number: int | None = None) -> Rank:
        """The rank of that number, or else the first."""
        for rank in self.ranks:
            if number in (None, rank.rank):
                return rank
        held = ", ".join(str(rank.rank) for rank in self.ranks[:16]) + (", …" if len(self.ranks) > 16 else "")
        raise TorchtwinError(f"there is no rank {number} in the input, which holds rank {held}.")

    def map_steps(self, change: Callable[[Step], Step]) -> "Twin":
        """Steps that ranks share are changed once, and stay shared."""
        changed = cache(change)
        return replace(
            self, ranks=tuple(replace(rank, steps=tuple(map(changed, rank.steps))) for rank in self.ranks)
        )

    def recorded_ms(self, step: Step) -> float | None:
        """None where the device took longer than the host, and the twin does not say until when: its last kernels
        are lost, or an earlier release kept only the host's time."""
        traced, kernels = step.traced, step.kernels
        if (
            traced
            and traced.lost
            and kernels.launches is not None
            and kernels.end_us.max() > traced.host_end_us
        ):
            return None if traced.lost[-1][1] > np.nanmax(kernels.launches[0], initial=0) else step.step_ms
        is_old = self.origin != "capture" and step.traced is None
        return None if is_old and step.kernels.busy_us > 1001 * (step.step_ms or np.inf) else step.step_ms

    def noting(self, *notes: Notice) -> "Twin":
        return replace(self, notes=tuple(dict.fromkeys((*self.notes, *notes))))

    def tf32(self, step: Step) -> Tf32:
        switches = self.environment.switches
        gemms = (
            switches.get("matmul_precision") in ("high", "medium")
            or switches.get("matmul_fp32_precision") == "tf32"
        )
        if not switches:  # A trace shows it only in the names of its kernels.
            gemms = any(map(_TF32_KERNEL.search, step.kernels.names))
        return Tf32(
            gemms, bool(switches.get("cudnn_tf32", True)) and switches.get("conv_fp32_precision") != "ieee"
        )

    def rank_classes(self) -> list[list[Rank]]:
        """The ranks, grouped by the work that they do."""
        if len(self.ranks) == 1:
            return [list(self.ranks)]
        classes: dict[tuple[bytes, ...], list[Rank]] = {}
        for rank in self.ranks:
            classes.setdefault(tuple(step.program.fingerprint for step in rank.steps), []).append(rank)
        return list(classes.values())


def join_ranks(twins: Sequence[Twin]) -> Twin:
    """One twin from several that each hold different ranks of one run."""
    ranks = sorted((rank for twin in twins for rank in twin.ranks), key=lambda rank: rank.rank)
    for number, count in Counter(rank.rank for rank in ranks).items():
        if count > 1:
            raise TorchtwinError(f"{count} inputs each hold rank {number}. Give the files of one run only.")
    return replace(
        min(twins, key=lambda twin: twin.ranks[0].rank),
        ranks=tuple(ranks),
        world_size=max(ranks[-1].rank + 1, *(twin.world_size for twin in twins)),
        dataflow_inferred=any(twin.dataflow_inferred for twin in twins),
        notes=tuple(dict.fromkeys(note for twin in twins for note in twin.notes)),
    )
