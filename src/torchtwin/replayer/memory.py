"""The memory that a replay needs, and the memory that it may have. No torch here."""

import resource
from contextlib import suppress
from pathlib import Path

import psutil

from torchtwin.errors import TorchtwinError
from torchtwin.twin import NONE
from torchtwin.twin.liveness import Lifetimes

_GIB = 2**30
_CONTROL_GROUPS = (
    ("/sys/fs/cgroup", "memory.max", "anon"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
)


def memory_needed(lives: Lifetimes, device: str | None = None) -> int:
    """Of one recorded device, or of all. A replay keeps its inputs, and so can need more than the original."""
    devices = set(lives.device.tolist()) - {"meta"} if device is None else {device}
    dies_early = (lives.born == NONE) & (lives.freed < lives.ops - 1)
    return sum(
        lives.peak_bytes(each) + int(lives.nbytes[dies_early & (lives.device == each)].sum())
        for each in devices
    )


def check_memory(
    needed: int, free: int, device: str, remedy: str = "Replay a part with --only, --ops or --phase."
) -> None:
    if needed > free:
        raise TorchtwinError(
            f"the replay needs {needed / _GIB:,.1f} GiB on {device}, and {free / _GIB:,.1f} GiB is free. {remedy}"
        )


def free_host_bytes() -> int:
    """The least of what the machine, a container or batch job, and `ulimit` leave to this process."""
    used, free = (
        psutil.Process().memory_info(),
        [psutil.virtual_memory().available, *_free_in_control_groups()],
    )
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, getattr(used, "data", 0))):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            free.append(limit - taken)
    return max(int(min(free)), 0)


def hold_to_free_memory() -> None:
    """Make an allocation that a twin did not declare fail, instead of waking the system's out-of-memory killer."""
    if taken := getattr(psutil.Process().memory_info(), "data", None):
        # Threads' stacks count too, though they are barely touched.
        limit = taken + free_host_bytes() + (psutil.cpu_count() or 1) * (32 << 20)
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY or limit < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))


def _free_in_control_groups() -> list[int]:
    """Under this process's own group and each above it. Cached files would be given up, so they do not count."""
    free = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            root, limit, resident = _CONTROL_GROUPS[bool(controllers)]
            own = Path(name.lstrip("/"))
            for group in (Path(root, each) for each in (own, *own.parents)):
                with suppress(OSError, ValueError, KeyError):  # a group with no limit says "max"
                    counts = dict(row.split() for row in (group / "memory.stat").read_text().splitlines())
                    free.append(int((group / limit).read_text()) - int(counts[resident]))
    return free
