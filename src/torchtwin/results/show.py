"""What `show` and `capture` say of a twin."""

from msgspec import Struct

from torchtwin.results.base import Result


class Share(Struct):
    """The part of a step that falls to one operator, module or phase."""

    name: str
    count: int
    time_ms: float | None
    """Profiled: in kernels where the step ran on a device, and otherwise in operators on the host."""
    flops: int
    moved_bytes: int


class ShowResult(Result, kw_only=True):
    """Unless it says otherwise, a figure is of one step of the rank shown."""

    ranks: int
    """In the input. The job may have had more: see `world_size`."""
    ops: int
    kernels: int
    """In the whole input, copies and memsets aside."""
    collectives: int
    flops: int
    step_ms: float | None
    world_size: int
    rank: int
    rank_classes: list[list[int]]
    """Ranks that do the same work."""
    steps: int
    origin: str
    device: str
    device_name: str | None
    threads: int | None
    torch_version: str | None
    host_ms: float | None
    """The script's own work between operators."""
    moved_bytes: int
    collective_bytes: int
    peak_memory_bytes: int | None
    """Worked out from the lifetimes of the step's tensors."""
    memory_bytes_by_role: dict[str, int]
    """At that peak."""
    by_phase: list[Share]
    by_operator: list[Share]
    by_module: list[Share]
    """Each includes the modules inside it, and its backward pass."""
    by_label: list[Share]


class CaptureResult(ShowResult, kw_only=True):
    output: str | None
    step_rule: str
    """What was taken for a step."""
